//! Each family's calls and reasoning: read, forced, and written back into the prompt.

use proptest::prelude::*;
use serde_json::{Value, json};
use tailrace_prompt::{
    Chat, Delta, Format, Message, Options, ReasoningEffort, Role, Rules, Tool, ToolCall, ToolChoice,
};

use crate::{
    constrained::{Case, hello},
    families::{DEEPSEEK_V3_2, FAMILIES, Family, GEMMA4, HARMONY, LFM2, LLAMA4, arguments, asking, read, tools},
    support::{Reply, encode, prepare, seeded, split, tool, with_template},
    turns::history,
};

fn choosing(tool_choice: ToolChoice) -> Rules {
    Rules { tool_choice, ..Rules::default() }
}

#[test]
fn every_family_is_detected_and_read() {
    for family in FAMILIES {
        let named = Options { tool_format: Some(family.format.parse().unwrap()), ..Options::default() };
        for processor in family.processors().into_iter().chain([family.load(family.markers, "", &named)]) {
            let reply = read(&processor, &family.whole_reply());
            assert_eq!(reply.parsed_calls(), family.expected_calls(), "{}", family.calls);
            let content = if family.content.is_empty() { "" } else { "So." };
            assert_eq!((&*reply.reasoning, &*reply.content), ("Hm.", content), "{}", family.calls);
        }
    }
}

#[test]
fn no_familys_result_depends_on_how_the_text_is_split() {
    let long: &str = "x".repeat(250).leak();
    for family in FAMILIES {
        let processor = family.processor();
        let shape = prepare(&processor, &asking(tools())).reply;
        let parser = processor.chat_parser(&shape, &Rules::default(), &Default::default());
        let noise = ["'", "\"", "\\", "{", "]", ")", ",", " ", "<", long].into_iter();
        let noise = prop::sample::select(noise.chain(family.markers.split(' ').take(1)).collect::<Vec<_>>());
        let edits = prop::collection::vec((0..999usize, noise), 0..3);
        let cuts = prop::collection::vec(0..999usize, 0..60);
        proptest!(seeded(30), |(edits in edits, keep in 0..700usize, cuts in cuts)| {
            let mut text = family.whole_reply();
            text.truncate(text.floor_char_boundary(keep));
            for (at, noise) in edits {
                text.insert_str(text.floor_char_boundary(at % (text.len() + 1)), noise);
            }
            let whole = Reply::read(&mut parser.clone(), &encode(&processor, &text));
            prop_assert_eq!(whole, Reply::read(&mut parser.clone(), &split(&processor, &text, &cuts)));
        });
    }
}

#[test]
fn every_family_streams_long_arguments() {
    for family in FAMILIES {
        let processor = family.processor();
        let shape = prepare(&processor, &asking(tools())).reply;
        let mut parser = processor.chat_parser(&shape, &Rules::default(), &Default::default());
        let text = format!("{}{}", family.calls.split_once('é').unwrap().0, "x".repeat(400));
        let deltas: Vec<_> = encode(&processor, &text).into_iter().flat_map(|token| parser.push(token)).collect();
        assert_eq!(deltas[0], Delta::ToolCall { index: 0, name: "f".into() });
        assert!(deltas.len() > 400, "{}", family.calls);
    }
}

#[test]
fn a_grammar_allows_each_family_its_own_spelling() {
    for family in FAMILIES {
        let strict: Vec<_> = tools().into_iter().map(|tool| Tool { strict: true, ..tool }).collect();
        let loose_beside_strict = [tools(), vec![Tool { name: "h".into(), ..strict[0].clone() }]].concat();
        let mistyped = family.calls.replacen('1', "1.5", 1);
        for processor in family.processors() {
            let case = Case::new(processor, &asking(tools()), choosing(ToolChoice::Required));
            case.check(&[family.calls], &[&mistyped, "So."]);
        }
        let forced = Case::new(family.processor(), &asking(tools()), choosing(ToolChoice::Required));
        forced.check(&[&[family.reasoning, family.calls].concat()], &[family.reasoning]);
        let text = if family.content.contains("<|") { "" } else { family.content };
        let after = |calls: &str| [text, calls].concat();
        let auto = Case::new(family.processor(), &asking(strict), Rules::default());
        auto.check(&[&after(family.calls)], &[&after(&mistyped)]);
        Case::new(family.processor(), &asking(loose_beside_strict), Rules::default()).check(&[&after(&mistyped)], &[]);
        Case::new(family.processor(), &asking(tools()), choosing(ToolChoice::None)).check(&[], &[family.calls]);
    }
}

#[test]
fn forced_calls_fit_their_schema_in_every_family() {
    let point = json!({
        "type": "object",
        "properties": {"y": {"type": "boolean"}, "x": {"enum": [null, "a'b", 2]}},
        "required": ["y"],
        "additionalProperties": false,
    });
    let properties = json!({
        "unit": {"enum": ["c", "1"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "points": {"type": "array", "items": point, "minItems": 1, "maxItems": 2},
    });
    let tools = vec![tool("f", json!({"properties": properties, "required": ["code", "points"]}))];
    let is_point =
        |point: &Value| point["y"].is_boolean() && [json!(null), json!("a'b"), json!(2)].contains(&point["x"]);
    let fits = |(name, value): &(&str, Value)| {
        *name == "f"
            && value.get("unit").is_none_or(|unit| unit == "c" || unit == "1")
            && value["code"].as_str().is_some_and(|code| code.len() == 2 && code.parse::<u8>().is_ok())
            && value["points"].as_array().is_some_and(|all| matches!(all.len(), 1 | 2) && all.iter().all(is_point))
    };
    for family in FAMILIES {
        let rules = Rules { thinking_budget: Some(2), ..choosing(ToolChoice::Required) };
        Case::new(family.processor(), &asking(tools.clone()), rules)
            .check_random_replies(|reply| !reply.calls.is_empty() && reply.parsed_calls().iter().all(fits));
    }
}

#[test]
fn gemmas_grammar_sorts_keys_and_follows_references() {
    let tree = json!({"properties": {"z": {"type": "integer"}, "kids": {"type": "array", "items": {"$ref": "#"}}}});
    let case = Case::new(GEMMA4.processor(), &asking(vec![tool("f", tree)]), choosing(ToolChoice::Required));
    let call = |arguments: &str| format!("<|tool_call>call:f{arguments}<tool_call|>");
    case.check(
        &[&call("{}"), &call("{z:1}"), &call("{kids:[{kids:[]},{z:2}],z:1}")],
        &[&call("{z:1,kids:[]}"), &call("{,z:1}"), &call("{kids:[{z:true}]}")],
    );
}

#[test]
fn python_values_are_read_as_python_reads_them() {
    let processor = LFM2.processor();
    for (source, expected) in [
        (r"a='\x41\u00e9\U0001F600\d\'\\'", json!({"a": "Aé😀\\d'\\"})),
        (
            r#"a="""one "two"
three""", n = -2,"#,
            json!({"a": "one \"two\"\nthree", "n": -2}),
        ),
        (
            "a='', list=[(1, .5), {'k': None, 'j': [False,]}]",
            json!({"a": "", "list": [[1, 0.5], {"k": null, "j": [false]}]}),
        ),
        // As templates that escape nothing write them.
        ("a='it's 'so' here'", json!({"a": "it's 'so' here"})),
        ("a='say 'so''", json!({"a": "say 'so'"})),
        // By the schema.
        ("a=12, n='3', ok='True', list='[1]'", json!({"a": "12", "n": 3, "ok": true, "list": [1]})),
        ("a=None, n='many'", json!({"a": null, "n": "many"})),
    ] {
        let reply = read(&processor, &format!("<|tool_call_start|>[f({source})]<|tool_call_end|>See(x=1)"));
        assert_eq!((reply.parsed_calls(), &*reply.content), (vec![("f", expected)], "See(x=1)"), "{source}");
    }
}

#[test]
fn a_tag_that_says_the_type_wins_over_the_schema() {
    let text = DEEPSEEK_V3_2.calls.replace("\"n\" string=\"false\"", "\"n\" string=\"true\"");
    assert_eq!(read(&DEEPSEEK_V3_2.processor(), &text).parsed_calls()[0].1["n"], "1");
}

#[test]
fn what_is_no_call_in_a_familys_format_is_content() {
    for (family, text) in [
        (LFM2, "<|tool_call_start|>[f(1)]<|tool_call_end|>"),
        (LFM2, "<|tool_call_start|>[f(a=b)]"),
        (LLAMA4, "[1] and [see(a=1)]"),
        (LLAMA4, "[see(a=1)]"),
        (GEMMA4, "<|tool_call>call:f{a:<|\"|>unclosed"),
        (HARMONY, "No header."),
    ] {
        assert_eq!(read(&family.processor(), text), Reply { content: text.into(), ..Reply::default() });
    }
}

#[test]
fn harmony_is_split_by_channel_and_recipient() {
    let processor = HARMONY.processor();
    let next = "<|end|><|start|>assistant";
    let text = format!("{}{}<|channel|>analysis<|message|>Ah.{next}", HARMONY.reasoning, HARMONY.content);
    let reply = read(&processor, &format!("{text}<|channel|>final<|message|>Yes."));
    assert_eq!((&*reply.reasoning, &*reply.content), ("Hm.\n\nAh.", "So.\n\nYes."));
    for header in [" to=functions.g<|channel|>commentary json", "<|channel|>analysis to=g<|constrain|>json"] {
        assert_eq!(read(&processor, &format!("{header}<|message|>{{}}")).parsed_calls(), [("g", json!({}))]);
    }
    assert_eq!(read(&processor, "<|channel|>analysis to=python<|message|>1+1").reasoning, "1+1");
}

#[test]
fn a_turn_ends_at_a_familys_own_tokens() {
    let ends_messages = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}";
    let harmony = HARMONY.load(HARMONY.markers, ends_messages, &Options::default());
    assert_eq!(harmony.stop_tokens(), encode(&harmony, "</s><|return|><|call|>"));
    let gemma = GEMMA4.processor();
    assert_eq!(gemma.stop_tokens(), encode(&gemma, "</s><|tool_response>"));
}

#[test]
fn harmonys_grammar_starts_in_the_final_channel() {
    let answer = |text: &str| format!("<|channel|>final<|message|>{text}");
    let reasoned = |text: &str| format!("{}{text}", HARMONY.reasoning);
    let object = Case::new(HARMONY.processor(), &hello(), Rules { format: Format::JsonObject, ..Rules::default() });
    object.check(&[&answer("{}"), &reasoned(&answer("{}"))], &["{}", &answer("no"), &reasoned("{}")]);

    let brief = Case::new(HARMONY.processor(), &hello(), Rules { thinking_budget: Some(3), ..Rules::default() });
    brief.check(&[&reasoned(&answer("Any text."))], &[&reasoned(&reasoned(&answer("")))]);
    assert!(!brief.permits("<|channel|>analysis<|message|>Hmmm"));
}

#[test]
fn harmony_gets_an_effort_that_it_knows() {
    let processor = HARMONY.load("", "{{ reasoning_effort }}", &Options::default());
    let chat = Chat { reasoning_effort: Some(ReasoningEffort::None), ..hello() };
    assert_eq!(processor.render(&chat).unwrap(), "low");
    let case = Case::new(processor, &chat, Rules::default());
    assert!(case.permits("<|channel|>final<|message|>") && !case.permits("<|channel|>analysis<|message|>H"));
}

#[test]
fn calls_that_a_template_leaves_out_are_written_as_the_family_reads_them() {
    let past = |family: &Family| {
        let call = |(name, arguments): (&str, Value)| ToolCall {
            id: name.into(),
            name: name.into(),
            arguments: arguments.to_string(),
        };
        let tool_calls = family.expected_calls().into_iter().map(call).collect();
        Message { role: Role::Assistant, tool_calls, ..Message::default() }
    };
    for family in FAMILIES {
        let processor = family.processor();
        let messages = [hello().messages, vec![past(&family)]].concat();
        let rendered = processor.render(&Chat { messages, ..Chat::default() }).unwrap();
        let calls = rendered.strip_prefix("user=hello;assistant=").unwrap().trim_end_matches(';');
        assert_eq!(read(&processor, calls).parsed_calls()[0], ("f", arguments()), "{calls}");
    }
}

#[test]
fn a_template_that_takes_one_call_gets_each_with_its_result() {
    let processor = with_template(
        "{% for m in messages %}{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}\
        {{ m.role }}={{ m.thinking }}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }};{% endfor %}",
    );
    let mut chat = history("uprr");
    chat.messages[1].reasoning = Some("Hm.".into());
    chat.messages[1].content = Message::text(Role::Assistant, "So.").content;
    chat.messages[2].tool_call_id = Some("2".into());
    assert_eq!(processor.render(&chat).unwrap(), "user=#0#;assistant=Hm.\n\nSo.f;tool=#2#;assistant=f;tool=#3#;");
}

#[test]
fn a_template_that_shows_only_ids_gets_names_in_them() {
    let processor = with_template(
        "{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}{{ c.id }}{% endfor %};\
        {% endfor %}",
    );
    let expected = "#0#;functions.f:0;functions.f:0#2#;functions.f:1;functions.f:1#4#;";
    assert_eq!(processor.render(&history("ucrcr")).unwrap(), expected);
}

#[test]
fn tools_go_on_the_system_message_where_a_template_looks_for_them() {
    let processor = with_template("{% for m in messages %}{{ m.role }}={{ m.content + (m.tools or '') }};{% endfor %}");
    let rendered = processor.render(&asking(vec![tool("f", json!({}))])).unwrap();
    assert_eq!(rendered, r#"system=[{"name": "f", "description": "", "parameters": {}}];user=hello;"#);
}
