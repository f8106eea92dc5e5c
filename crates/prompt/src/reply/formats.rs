//! How each family writes tool calls, and how its templates are recognised.

use std::str::FromStr;

use super::syntax::{Arguments, Channels, Elements, Spelling, Syntax};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ToolFormat {
    #[default]
    Hermes,
    QwenXml,
    Llama3,
    Mistral,
    DeepSeek,
    Granite,
    Gemma4,
    Harmony,
    Glm,
    Pythonic,
    Invoke,
    MiniCpm,
    Kimi,
    Phi4,
    Jamba,
}

const NAMES: [(ToolFormat, &str); 15] = [
    (ToolFormat::Hermes, "hermes"),
    (ToolFormat::QwenXml, "qwen-xml"),
    (ToolFormat::Llama3, "llama3"),
    (ToolFormat::Mistral, "mistral"),
    (ToolFormat::DeepSeek, "deepseek"),
    (ToolFormat::Granite, "granite"),
    (ToolFormat::Gemma4, "gemma4"),
    (ToolFormat::Harmony, "harmony"),
    (ToolFormat::Glm, "glm"),
    (ToolFormat::Pythonic, "pythonic"),
    (ToolFormat::Invoke, "invoke"),
    (ToolFormat::MiniCpm, "minicpm"),
    (ToolFormat::Kimi, "kimi"),
    (ToolFormat::Phi4, "phi4"),
    (ToolFormat::Jamba, "jamba"),
];

/// Text that gives a format's templates away. The first match wins.
const SIGNS: [(ToolFormat, &[&str]); 19] = [
    (ToolFormat::QwenXml, &["<function=", "<parameter="]),
    (ToolFormat::Glm, &["<arg_key>"]),
    (ToolFormat::Invoke, &["invoke name=", "parameter name="]),
    (ToolFormat::MiniCpm, &["<function name=", "<param name="]),
    (ToolFormat::Gemma4, &["<|tool_call>"]),
    (ToolFormat::Harmony, &["<|channel|>", "<|message|>"]),
    (ToolFormat::Kimi, &["<|tool_calls_section_begin|>"]),
    (ToolFormat::DeepSeek, &["<｜tool▁calls▁begin｜>"]),
    (ToolFormat::Mistral, &["[TOOL_CALLS]"]),
    (ToolFormat::Granite, &["<|tool_call|>", "<|start_of_role|>"]),
    (ToolFormat::Hermes, &["<tool_call>"]),
    (ToolFormat::Llama3, &["<|start_header_id|>", "ipython"]),
    (ToolFormat::Pythonic, &["<|tool_call_start|>"]),
    (ToolFormat::Pythonic, &["<|tool_list_start|>"]),
    (ToolFormat::Pythonic, &["<|im_start|>", "List of tools: ["]),
    (ToolFormat::Pythonic, &["<function_calls>"]),
    (ToolFormat::Pythonic, &["<|header_start|>", "ipython"]),
    (ToolFormat::Phi4, &["<|/tool|>"]),
    (ToolFormat::Jamba, &["<tool_calls>"]),
];

impl FromStr for ToolFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        NAMES.iter().find(|format| format.1 == name).map(|format| format.0).ok_or_else(|| {
            format!("unknown tool format `{name}`; the formats are {}", NAMES.map(|format| format.1).join(", "))
        })
    }
}

impl ToolFormat {
    pub(crate) fn detect(template: &str) -> Option<Self> {
        SIGNS.iter().find(|format| format.1.iter().all(|sign| template.contains(sign))).map(|format| format.0)
    }

    /// Some formats are spelled differently from one family or release to the next. The template tells which way.
    pub(crate) fn syntax(self, template: &str) -> &'static Syntax {
        let has = |sign: &str| template.contains(sign);
        match self {
            Self::Hermes => &HERMES,
            Self::QwenXml if has("<seed:tool_call>") => &SEED,
            Self::QwenXml => &QWEN_XML,
            Self::Llama3 => &LLAMA3,
            Self::Mistral if has("[ARGS]") => &MISTRAL,
            Self::Mistral => &MISTRAL_LIST,
            Self::DeepSeek if has("```json") => &DEEPSEEK_FENCED,
            Self::DeepSeek => &DEEPSEEK,
            Self::Granite => &GRANITE,
            Self::Gemma4 => &GEMMA4,
            Self::Harmony => &HARMONY,
            Self::Glm if has("</arg_key><arg_value>") => &GLM,
            Self::Glm => &GLM_LINES,
            Self::Pythonic if has("<function_calls>") => &OLMO3,
            Self::Pythonic if has("<|header_start|>") => &LLAMA4,
            Self::Pythonic => &LFM2,
            Self::Invoke if has("<atem:invoke") => &MUSE,
            Self::Invoke if has("<｜DSML｜ calls>") => &DEEPSEEK_V4_1,
            Self::Invoke if has("<｜DSML｜tool_calls>") => &DEEPSEEK_V4,
            Self::Invoke if has("｜DSML｜") => &DEEPSEEK_V3_2,
            Self::Invoke => &MINIMAX,
            Self::MiniCpm => &MINICPM,
            Self::Kimi => &KIMI,
            Self::Phi4 => &PHI4,
            Self::Jamba => &JAMBA,
        }
    }
}

const JSON_LIST: Spelling =
    Spelling { first: "[", head: r#"{"name": "NAME", "arguments": "#, tail: "}", between: Some(", "), last: "]" };

const HERMES: Syntax = Syntax {
    openers: &["<tool_call>"],
    bare: "",
    leads: &["["],
    heads: &[],
    closers: &["</tool_call>", "]", ","],
    end: None,
    stops: &[],
    arguments: Arguments::Json,
    channels: None,
    spelling: Spelling {
        first: "\n",
        between: Some("\n</tool_call>\n<tool_call>\n"),
        last: "\n</tool_call>",
        ..JSON_LIST
    },
};

/// Granite 3.1 writes the second marker, though its template asks for the first.
const GRANITE: Syntax = Syntax { openers: &["<|tool_call|>", "<tool_call>"], spelling: JSON_LIST, ..HERMES };

const PHI4: Syntax = Syntax {
    openers: &["<|tool_call|>"],
    closers: &["<|/tool_call|>", "]", ","],
    spelling: Spelling { last: "]<|/tool_call|>", ..JSON_LIST },
    ..HERMES
};

const JAMBA: Syntax = Syntax {
    openers: &["<tool_calls>"],
    closers: &["</tool_calls>", "]", ","],
    spelling: Spelling { first: "[\n    ", between: Some(",\n    "), last: "\n]</tool_calls>", ..JSON_LIST },
    ..HERMES
};

const LLAMA3: Syntax = Syntax {
    openers: &["<|python_tag|>"],
    bare: "{",
    closers: &[";", ",", "]"],
    spelling: Spelling { first: "", head: r#"{"name": "NAME", "parameters": "#, tail: "}", between: None, last: "" },
    ..HERMES
};

const MISTRAL_LIST: Syntax = Syntax {
    openers: &["[TOOL_CALLS]"],
    heads: &["NAME [ARGS]", "NAME [CALL_ID] NAME [ARGS]"],
    closers: &["]", ","],
    spelling: JSON_LIST,
    ..HERMES
};

const MISTRAL: Syntax = Syntax {
    spelling: Spelling { first: "", head: "NAME[ARGS]", tail: "", between: Some("[TOOL_CALLS]"), last: "" },
    ..MISTRAL_LIST
};

const DEEPSEEK: Syntax = Syntax {
    openers: &["<｜tool▁calls▁begin｜>"],
    leads: &["<｜tool▁call▁begin｜>"],
    heads: &["function <｜tool▁sep｜> NAME ```json", "NAME <｜tool▁sep｜>"],
    closers: &["```", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    spelling: Spelling {
        first: "",
        head: "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
        tail: "<｜tool▁call▁end｜>",
        between: Some(""),
        last: "<｜tool▁calls▁end｜>",
    },
    ..HERMES
};

const DEEPSEEK_FENCED: Syntax = Syntax {
    spelling: Spelling {
        head: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        tail: "\n```<｜tool▁call▁end｜>",
        between: Some("\n"),
        ..DEEPSEEK.spelling
    },
    ..DEEPSEEK
};

const KIMI: Syntax = Syntax {
    openers: &["<|tool_calls_section_begin|>"],
    leads: &["<|tool_call_begin|>", "functions."],
    heads: &["NAME : NAME <|tool_call_argument_begin|>"],
    closers: &["<|tool_call_end|>"],
    end: Some("<|tool_calls_section_end|>"),
    spelling: Spelling {
        first: "",
        head: "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
        tail: "<|tool_call_end|>",
        between: Some(""),
        last: "<|tool_calls_section_end|>",
    },
    ..HERMES
};

const HARMONY: Syntax = Syntax {
    openers: &[],
    leads: &[],
    closers: &[],
    stops: &["<|return|>", "<|call|>"],
    channels: Some(&Channels {
        reasoning: "<|channel|>analysis<|message|>",
        answer: "<|channel|>final<|message|>",
        end: "<|end|>",
        addresses_calls: true,
        efforts: Some(&["low", "medium", "high"]),
    }),
    spelling: Spelling {
        first: "",
        head: "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
        tail: "",
        between: None,
        last: "",
    },
    ..HERMES
};

const GEMMA4: Syntax = Syntax {
    openers: &["<|tool_call>"],
    leads: &[],
    heads: &["call: NAME {"],
    closers: &[],
    end: Some("<tool_call|>"),
    stops: &["<|tool_response>"],
    arguments: Arguments::Gemma,
    spelling: Spelling { first: "", head: "call:NAME", tail: "<tool_call|>", between: Some("<|tool_call>"), last: "" },
    ..HERMES
};

const PYTHON_LIST: Spelling = Spelling { head: "NAME(", tail: ")", ..JSON_LIST };

const LFM2: Syntax = Syntax {
    openers: &["<|tool_call_start|>"],
    heads: &["NAME ("],
    closers: &["]", ","],
    end: Some("<|tool_call_end|>"),
    arguments: Arguments::Python,
    spelling: Spelling { last: "]<|tool_call_end|>", ..PYTHON_LIST },
    ..HERMES
};

const OLMO3: Syntax = Syntax {
    openers: &["<function_calls>"],
    end: Some("</function_calls>"),
    spelling: Spelling { first: "", between: Some("\n"), last: "</function_calls>", ..PYTHON_LIST },
    ..LFM2
};

/// Its first templates write an empty pair of markers, and then JSON.
const LLAMA4: Syntax = Syntax {
    openers: &["<|python_start|>"],
    bare: "[{",
    leads: &["[", "<|python_end|>"],
    end: Some("<|python_end|>"),
    spelling: PYTHON_LIST,
    ..LFM2
};

const QWEN_ELEMENTS: Elements = Elements {
    tag: ("<parameter= NAME >", "<parameter=NAME>\n"),
    json_tag: None,
    padding: ("\n", "\n"),
    close: "</parameter>",
    around_close: ("\n", "\n"),
    end: "</function>",
};

const QWEN_XML: Syntax = Syntax {
    heads: &["<function= NAME >"],
    arguments: Arguments::Xml(&QWEN_ELEMENTS),
    spelling: Spelling { head: "<function=NAME>\n", tail: "</function>", ..HERMES.spelling },
    ..HERMES
};

const SEED: Syntax = Syntax {
    openers: &["<seed:tool_call>"],
    closers: &["</seed:tool_call>"],
    arguments: Arguments::Xml(&Elements {
        tag: ("<parameter= NAME >", "<parameter=NAME>"),
        around_close: ("", "\n"),
        ..QWEN_ELEMENTS
    }),
    spelling: Spelling {
        between: Some("\n</seed:tool_call>\n<seed:tool_call>\n"),
        last: "\n</seed:tool_call>",
        ..QWEN_XML.spelling
    },
    ..QWEN_XML
};

const GLM_ELEMENTS: Elements = Elements {
    tag: ("<arg_key> NAME </arg_key> <arg_value>", "<arg_key>NAME</arg_key><arg_value>"),
    json_tag: None,
    padding: ("", ""),
    close: "</arg_value>",
    around_close: ("", ""),
    end: "</tool_call>",
};

/// Nothing ends the name but the next tag.
const GLM: Syntax = Syntax {
    leads: &[],
    heads: &["NAME <"],
    closers: &["</tool_call>"],
    stops: &["<|observation|>"],
    arguments: Arguments::Xml(&GLM_ELEMENTS),
    spelling: Spelling { first: "", head: "NAME", tail: "</tool_call>", between: Some("<tool_call>"), last: "" },
    ..HERMES
};

const GLM_LINES: Syntax = Syntax {
    arguments: Arguments::Xml(&Elements {
        tag: (GLM_ELEMENTS.tag.0, "<arg_key>NAME</arg_key>\n<arg_value>"),
        around_close: ("", "\n"),
        ..GLM_ELEMENTS
    }),
    spelling: Spelling { head: "NAME\n", between: Some("\n<tool_call>"), ..GLM.spelling },
    ..GLM
};

const MINICPM: Syntax = Syntax {
    openers: &["<function name=\""],
    leads: &[],
    heads: &["NAME \">"],
    closers: &[],
    arguments: Arguments::Xml(&Elements {
        tag: ("<param name=\" NAME \">", "<param name=\"NAME\">"),
        padding: ("<![CDATA[", "]]>"),
        close: "</param>",
        end: "</function>",
        ..GLM_ELEMENTS
    }),
    spelling: Spelling {
        first: "",
        head: "NAME\">",
        tail: "</function>",
        between: Some("\n<function name=\""),
        last: "",
    },
    ..HERMES
};

/// `<invoke>` elements in a `$block` element. `$prefix` begins the inner tags' names, and `$text` and `$json` are the
/// attributes that tell the two kinds of value apart.
macro_rules! invoke {
    ($block:literal, $prefix:literal) => {
        invoke!($block, $prefix, "", None)
    };
    ($block:literal, $prefix:literal, $text:literal, $json:literal) => {
        invoke!($block, $prefix, $text, Some(invoke!(@tag $prefix, $json)))
    };
    (@tag $prefix:literal, $attribute:literal) => {
        (
            concat!("<", $prefix, "parameter name=\" NAME \"", $attribute, ">"),
            concat!("<", $prefix, "parameter name=\"NAME\"", $attribute, ">"),
        )
    };
    ($block:literal, $prefix:literal, $text:literal, $json_tag:expr) => {
        Syntax {
            openers: &[concat!("<", $block, ">")],
            leads: &[],
            heads: &[concat!("<", $prefix, "invoke name=\" NAME \">")],
            closers: &[concat!("</", $block, ">")],
            arguments: Arguments::Xml(&Elements {
                tag: invoke!(@tag $prefix, $text),
                json_tag: $json_tag,
                padding: ("", ""),
                close: concat!("</", $prefix, "parameter>"),
                around_close: ("", "\n"),
                end: concat!("</", $prefix, "invoke>"),
            }),
            spelling: Spelling {
                first: "\n",
                head: concat!("<", $prefix, "invoke name=\"NAME\">\n"),
                tail: concat!("</", $prefix, "invoke>\n"),
                between: Some(""),
                last: concat!("</", $block, ">"),
            },
            ..HERMES
        }
    };
}

const MINIMAX: Syntax = invoke!("minimax:tool_call", "");
const DEEPSEEK_V3_2: Syntax = invoke!("｜DSML｜function_calls", "｜DSML｜", " string=\"true\"", " string=\"false\"");
const DEEPSEEK_V4: Syntax = invoke!("｜DSML｜tool_calls", "｜DSML｜", " string=\"true\"", " string=\"false\"");
const DEEPSEEK_V4_1: Syntax = invoke!("｜DSML｜ calls", "｜DSML｜ ", " string=\"true\"", " string=\"false\"");

const MUSE: Syntax = Syntax {
    stops: &["<|eot|>"],
    channels: Some(&Channels {
        reasoning: " to=self<|message|>",
        answer: " to=user<|message|>",
        end: "<|eom|>",
        addresses_calls: false,
        efforts: None,
    }),
    spelling: Spelling {
        first: "",
        head: " to=NAME<|message|><atem:function_calls>\n<atem:invoke name=\"NAME\">\n",
        tail: "</atem:invoke>\n</atem:function_calls>",
        between: Some("<|eom|><|start|>assistant"),
        last: "",
    },
    ..invoke!("atem:function_calls", "atem:")
};
