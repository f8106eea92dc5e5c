//! A reply in each family's spelling, and a checkpoint that has the family's markers.

use serde_json::{Value, json};
use tailrace_prompt::{Chat, Options, Processor, Role, Rules, Tool};
use tokenizers::AddedToken;

use crate::support::{Reply, chat, encode, prepare, tokenizer, tool, write};

pub struct Family {
    pub format: &'static str,
    /// Special tokens, with spaces between.
    pub markers: &'static str,
    /// What its templates mention, besides `calls`.
    pub sign: &'static str,
    /// The reasoning "Hm.".
    pub reasoning: &'static str,
    /// The content "So.".
    pub content: &'static str,
    /// `f` with [`arguments`], and then `g()` if the family makes two calls.
    pub calls: &'static str,
}

pub fn arguments() -> Value {
    json!({"a": "é \"x\"\n<b>", "list": ["p", {"k": null}], "n": 1, "ok": true})
}

pub fn tools() -> Vec<Tool> {
    let properties = json!({"a": {"type": "string"}, "list": {"type": "array"}, "n": {"type": "integer"}, "ok": {"type": "boolean"}});
    vec![tool("f", json!({"properties": properties})), Tool { name: "g".into(), ..Tool::default() }]
}

const THINKER: Family =
    Family { format: "", markers: "", sign: "", reasoning: "<think>Hm.</think>", content: "So.", calls: "" };

pub const GEMMA4: Family = Family {
    format: "gemma4",
    markers: "<|tool_call> <tool_call|> <|\"|> <|channel> <channel|> <|tool_response>",
    sign: "<channel|>",
    reasoning: "<|channel>thought\nHm.\n<channel|>",
    calls: "<|tool_call>call:f{a:<|\"|>é \"x\"\n<b><|\"|>,list:[<|\"|>p<|\"|>,{k:null}],n:1,ok:true}<tool_call|>\
        <|tool_call>call:g{}<tool_call|>",
    ..THINKER
};

pub const HARMONY: Family = Family {
    format: "harmony",
    markers: "<|channel|> <|message|> <|constrain|> <|return|> <|call|>",
    sign: "",
    reasoning: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    content: "<|channel|>commentary<|message|>So.<|end|><|start|>assistant",
    calls: r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "é \"x\"\n<b>", "list": ["p", {"k": null}], "n": 1, "ok": true}"#,
};

pub const LFM2: Family = Family {
    format: "pythonic",
    markers: "<|tool_call_start|> <|tool_call_end|>",
    calls: r#"<|tool_call_start|>[f(a='é "x"\n<b>', list=["p", {"k": null}], n=1, ok=True), g()]<|tool_call_end|>"#,
    ..THINKER
};

pub const LLAMA4: Family = Family {
    format: "pythonic",
    markers: "<|python_start|> <|python_end|>",
    sign: "<|header_start|>ipython",
    content: "",
    calls: r#"[f(a="é \"x\"\n<b>", list=["p", {"k": null}], n=1, ok=True), g()]"#,
    ..THINKER
};

pub const DEEPSEEK_V3_2: Family = Family {
    format: "invoke",
    markers: "｜DSML｜",
    calls: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n\
        <｜DSML｜parameter name=\"a\" string=\"true\">é \"x\"\n<b></｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"list\" string=\"false\">[\"p\", {\"k\": null}]</｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"n\" string=\"false\">1</｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"ok\" string=\"false\">true</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
        <｜DSML｜invoke name=\"g\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ..THINKER
};

pub const FAMILIES: [Family; 15] = [
    GEMMA4,
    HARMONY,
    LFM2,
    LLAMA4,
    DEEPSEEK_V3_2,
    Family {
        format: "pythonic",
        markers: "<function_calls> </function_calls>",
        calls: "<function_calls>f(a=\"é \\\"x\\\"\\n<b>\", list=[\"p\", {\"k\": null}], n=1, ok=true)\ng()</function_calls>",
        ..THINKER
    },
    Family {
        format: "glm",
        markers: "<arg_key> </arg_key> <arg_value> </arg_value>",
        calls: "<tool_call>f<arg_key>a</arg_key><arg_value>é \"x\"\n<b></arg_value>\
            <arg_key>list</arg_key><arg_value>[\"p\", {\"k\": null}]</arg_value><arg_key>n</arg_key><arg_value>1</arg_value>\
            <arg_key>ok</arg_key><arg_value>true</arg_value></tool_call><tool_call>g</tool_call>",
        ..THINKER
    },
    Family {
        format: "glm",
        markers: "<arg_key> </arg_key> <arg_value> </arg_value>",
        calls: "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>é \"x\"\n<b></arg_value>\n\
            <arg_key>list</arg_key>\n<arg_value>[\"p\", {\"k\": null}]</arg_value>\n\
            <arg_key>n</arg_key>\n<arg_value>1</arg_value>\n<arg_key>ok</arg_key>\n<arg_value>true</arg_value>\n\
            </tool_call>\n<tool_call>g\n</tool_call>",
        ..THINKER
    },
    Family {
        format: "invoke",
        markers: "<minimax:tool_call> </minimax:tool_call>",
        calls: "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"a\">é \"x\"\n<b></parameter>\n\
            <parameter name=\"list\">[\"p\", {\"k\": null}]</parameter>\n<parameter name=\"n\">1</parameter>\n\
            <parameter name=\"ok\">true</parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
        ..THINKER
    },
    Family {
        format: "invoke",
        markers: "<|message|> <|eom|> <|eot|>",
        sign: "",
        reasoning: " to=self<|message|>Hm.<|eom|><|start|>assistant",
        content: " to=commentary<|message|>So.<|eom|><|start|>assistant",
        calls: " to=f<|message|><atem:function_calls>\n<atem:invoke name=\"f\">\n\
            <atem:parameter name=\"a\">é \"x\"\n<b></atem:parameter>\n\
            <atem:parameter name=\"list\">[\"p\", {\"k\": null}]</atem:parameter>\n\
            <atem:parameter name=\"n\">1</atem:parameter>\n<atem:parameter name=\"ok\">true</atem:parameter>\n\
            </atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant to=g<|message|><atem:function_calls>\n\
            <atem:invoke name=\"g\">\n</atem:invoke>\n</atem:function_calls>",
    },
    Family {
        format: "minicpm",
        markers: "<function </function> <param </param>",
        calls: "<function name=\"f\"><param name=\"a\"><![CDATA[é \"x\"\n<b>]]></param>\
            <param name=\"list\">[\"p\", {\"k\": null}]</param><param name=\"n\">1</param>\
            <param name=\"ok\">true</param></function>\n<function name=\"g\"></function>",
        ..THINKER
    },
    Family {
        format: "kimi",
        markers: "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|> \
            <|tool_call_argument_begin|>",
        calls: r#"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:7<|tool_call_argument_begin|>{"a": "é \"x\"\n<b>", "list": ["p", {"k": null}], "n": 1, "ok": true}<|tool_call_end|><|tool_call_begin|>functions.g:8<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"#,
        ..THINKER
    },
    Family {
        format: "qwen-xml",
        markers: "<seed:tool_call> </seed:tool_call> <seed:think> </seed:think>",
        sign: "</seed:think>",
        reasoning: "<seed:think>Hm.</seed:think>",
        calls: "<seed:tool_call>\n<function=f>\n<parameter=a>é \"x\"\n<b></parameter>\n\
            <parameter=list>[\"p\", {\"k\": null}]</parameter>\n<parameter=n>1</parameter>\n\
            <parameter=ok>true</parameter>\n</function>\n</seed:tool_call>\n\
            <seed:tool_call>\n<function=g>\n</function>\n</seed:tool_call>",
        ..THINKER
    },
    Family {
        format: "phi4",
        markers: "<|/tool_call|>",
        sign: "<|/tool|>",
        calls: r#"<|tool_call|>[{"name": "f", "arguments": {"a": "é \"x\"\n<b>", "list": ["p", {"k": null}], "n": 1, "ok": true}}, {"name": "g", "arguments": {}}]<|/tool_call|>"#,
        ..THINKER
    },
    Family {
        format: "jamba",
        markers: "<tool_calls> </tool_calls>",
        calls: "<tool_calls>[\n    {\"name\": \"f\", \"arguments\": {\"a\": \"é \\\"x\\\"\\n<b>\", \
            \"list\": [\"p\", {\"k\": null}], \"n\": 1, \"ok\": true}},\n    \
            {\"name\": \"g\", \"arguments\": {}}\n]</tool_calls>",
        ..THINKER
    },
];

/// It leaves out tools and calls.
const PLAIN: &str = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}";

impl Family {
    /// With the markers as special tokens, and as plain text.
    pub fn processors(&self) -> [Processor; 2] {
        [self.markers, ""].map(|markers| self.load(markers, PLAIN, &Options::default()))
    }

    pub fn load(&self, markers: &str, template: &str, options: &Options) -> Processor {
        let folder = tempfile::tempdir().unwrap();
        let template = format!("{{# </think> {} {} #}}{template}", self.sign, self.calls);
        write(folder.path(), &[("chat_template.jinja", template.into())]);
        let mut tokenizer = tokenizer();
        tokenizer.add_special_tokens(markers.split_whitespace().map(|text| AddedToken::from(text, true))).unwrap();
        tokenizer.save(folder.path().join("tokenizer.json"), false).unwrap();
        Processor::load(folder.path(), options).unwrap()
    }

    pub fn processor(&self) -> Processor {
        self.load(self.markers, PLAIN, &Options::default())
    }

    pub fn whole_reply(&self) -> String {
        [self.reasoning, self.content, self.calls].concat()
    }

    pub fn expected_calls(&self) -> Vec<(&'static str, Value)> {
        let calls = [("f", arguments()), ("g", json!({}))];
        calls[..if self.format == "harmony" { 1 } else { 2 }].to_vec()
    }
}

pub fn asking(tools: Vec<Tool>) -> Chat {
    Chat { tools, ..chat(&[(Role::User, "hello")]) }
}

/// `text` as a whole reply to a chat that has [`tools`].
pub fn read(processor: &Processor, text: &str) -> Reply {
    let reply = prepare(processor, &asking(tools())).reply;
    let mut parser = processor.chat_parser(&reply, &Rules::default(), &Default::default());
    Reply::read(&mut parser, &encode(processor, &format!("{text}</s>")))
}
