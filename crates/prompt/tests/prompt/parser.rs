//! Reading replies: characters, stop strings, reasoning and tool calls.

use proptest::prelude::*;
use serde_json::{Value, json};
use tailrace_prompt::{
    Chat, Delta, Ending, OutputParser, Processor, ReasoningEffort, Role, Rules, TextOptions, ToolChoice,
};

use crate::support::{Reply, TEMPLATE, chat, encode, load, prepare, seeded, split, tool, with_format, with_template};

/// Each is some text, then `f(a="é", n=1)` and `g()`.
const SAMPLES: [(&str, &str); 11] = [
    (
        "hermes",
        "So.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"é\", \"n\": 1}}\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        "hermes",
        r#"So.<tool_call>{"arguments": "{\"a\":\"é\",\"n\":1}", "name": "f"}</tool_call><tool_call>{"name":"g"}"#,
    ),
    (
        "hermes",
        r#"So.<tool_call>{"name":"f","arguments":{"a":"é","n":1}</tool_call> <tool_call>{"name":"g","arguments":{}"#,
    ),
    ("granite", r#"So. <tool_call>[{"name": "f", "arguments": {"a": "é", "n": 1}}, {"name": "g", "arguments": {}}]"#),
    ("granite", r#"So.<|tool_call|>[{"arguments": {"a": "é", "n": 1}, "name": "f"},{"arguments": {}, "name": "g"}]"#),
    (
        "llama3",
        r#"So.<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": "é", "n": 1}}; {"name": "g", "parameters": {}}"#,
    ),
    (
        "mistral",
        r#"So.[TOOL_CALLS] [{"name": "f", "arguments": {"a": "é", "n": 1}, "id": "a<}"}, {"name": "g", "arguments": {}}]"#,
    ),
    ("mistral", r#"So.[TOOL_CALLS]f[ARGS]{"a": "é", "n": 1}[TOOL_CALLS]g[CALL_ID]abc123456[ARGS]{}"#),
    (
        "deepseek",
        "So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"a\": \"é\", \"n\": 1}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek",
        "So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"a\": \"é\", \"n\": 1}<｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "qwen-xml",
        "So.\n\n<tool_call>\n<function=f>\n<parameter=a>\né\n</parameter>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
];

fn tool_reader(processor: &Processor, rules: &Rules) -> OutputParser {
    let properties = json!({"a": {"type": "string"}, "n": {"type": "integer"}, "maybe": {"type": ["string", "null"]}});
    let tools = vec![tool("f", json!({"properties": properties})), tool("g", json!({}))];
    processor.chat_parser(
        &prepare(processor, &Chat { tools, ..chat(&[(Role::User, "hello")]) }).reply,
        rules,
        &Default::default(),
    )
}

fn read(format: &str, text: &str) -> Reply {
    let processor = with_format(format, "");
    Reply::read(&mut tool_reader(&processor, &Rules::default()), &encode(&processor, text))
}

#[test]
fn every_format_is_read() {
    for (format, text) in SAMPLES {
        let reply = read(format, &format!("<think>\nHm,\n\nyes.\n</think>\n\n{text}\n<|end|>"));
        assert_eq!(reply.parsed_calls(), [("f", json!({"a": "é", "n": 1})), ("g", json!({}))], "{text}");
        assert_eq!((&*reply.reasoning, &*reply.content), ("Hm,\n\nyes.", "So."), "{text}");
    }
}

#[test]
fn the_format_is_detected_from_the_template() {
    let signs = ["<tool_call>", "<|start_of_role|><|tool_call|>", "<|start_header_id|>ipython", "[TOOL_CALLS]"];
    let signs = signs.into_iter().chain(["<｜tool▁calls▁begin｜>", "<tool_call><function=<parameter="]);
    for (sign, sample) in signs.zip([0, 4, 5, 7, 8, 10]) {
        let processor = with_template(sign);
        let reply =
            Reply::read(&mut tool_reader(&processor, &Rules::default()), &encode(&processor, SAMPLES[sample].1));
        assert_eq!(reply.calls.len(), 2, "{sign}");
    }
}

#[test]
fn what_does_not_parse_is_content() {
    for (format, text) in [
        ("hermes", " Use <tool_call> tags, or <think>. <tool_ "),
        ("hermes", r#"a <tool_call>{"name": "f", "arguments": {"a": oops}}</tool_call> b"#),
        ("hermes", r#"<tool_call>{"name": "f", "arguments": {"a": "unclosed"#),
        ("hermes", r#"<tool_call>{"name": 1}</tool_call>"#),
        ("llama3", r#"{"name": "Ada", "parameters": {}}"#),
        ("llama3", r#"{"name": "f", "age": 3}"#),
        ("qwen-xml", "<tool_call>\n<function=f>\nno\n</function>"),
    ] {
        assert_eq!(read(format, &format!("{text}<|end|>")), Reply { content: text.into(), ..Reply::default() });
    }
    let reply = read("hermes", r#"<tool_call> no <tool_call>{"name": "g"}</tool_call> Done."#);
    assert_eq!((&*reply.content, reply.calls.len()), ("<tool_call> no Done.", 1));
    assert_eq!(read("llama3", r#" {"name": "g", "parameters": {}}"#).parsed_calls(), [("g", json!({}))]);
}

#[test]
fn a_call_that_is_cut_short_stays_a_call() {
    for arguments in [r#"{"a": "é"#, r#"{"n": -"#, r#"{"n": 1."#, r#"{"a": "\u00"#, r#"{"maybe": nu"#] {
        let reply = read("hermes", &format!(r#"<tool_call>{{"name": "f", "arguments": {arguments}"#));
        assert_eq!(reply, Reply { calls: vec![("f".into(), arguments.into())], ..Reply::default() });
    }
}

#[test]
fn no_markup_is_left_in_the_content_wherever_a_call_is_cut() {
    for (format, text) in SAMPLES {
        let processor = with_format(format, "");
        let tokens = encode(&processor, text);
        let parser = tool_reader(&processor, &Rules::default());
        for cut in 3..tokens.len() {
            let reply = Reply::read(&mut parser.clone(), &tokens[..cut]);
            assert_eq!(reply.content.trim_end(), "So.", "{:?}", processor.decode(&tokens[..cut], false));
        }
    }
    assert_eq!(read("hermes", "<tool_call>{oops").content, "<tool_call>{oops");
    assert_eq!(read("llama3", r#"{"age": 3"#).content, r#"{"age": 3"#);
}

#[test]
fn long_arguments_arrive_before_the_call_ends() {
    let long = "\"x\"\n".repeat(100);
    for (format, text) in [
        ("hermes", format!(r#"<tool_call>{{"name": "f", "arguments": {{"a": {}"#, Value::from(&*long))),
        ("qwen-xml", format!("<tool_call><function=f><parameter=a>\n{long}")),
    ] {
        let processor = with_format(format, "");
        let mut parser = tool_reader(&processor, &Rules::default());
        let deltas: Vec<_> = encode(&processor, &text).into_iter().flat_map(|token| parser.push(token)).collect();
        assert_eq!(deltas[0], Delta::ToolCall { index: 0, name: "f".into() });
        assert!(deltas.len() > 300, "{format}");
    }
}

#[test]
fn xml_values_take_the_types_of_the_schema() {
    for (name, text, value) in [
        ("a", "12", json!("12")),
        ("a", "\n \"x\" \n", json!("\n \"x\" \n")),
        ("a", "", json!("")),
        ("n", "many", json!("many")),
        ("maybe", "12", json!("12")),
        ("maybe", "None", json!(null)),
        ("unlisted", "[true]", json!([true])),
        ("unlisted", "['a', {'b': None}]", json!(["a", {"b": null}])),
    ] {
        let reply =
            read("qwen-xml", &format!("<tool_call><function=f><parameter={name}>\n{text}\n</parameter></function>"));
        assert_eq!(reply.parsed_calls(), [("f", json!({name: value}))]);
    }
}

#[test]
fn rules_limit_the_calls_that_are_read() {
    let processor = with_template(TEMPLATE);
    let read = |rules| Reply::read(&mut tool_reader(&processor, &rules), &encode(&processor, SAMPLES[0].1));
    assert_eq!(read(Rules { single_tool_call: true, ..Rules::default() }).calls.len(), 1);
    assert_eq!(read(Rules { tool_choice: ToolChoice::None, ..Rules::default() }).content, SAMPLES[0].1);
}

#[test]
fn reasoning_may_have_begun_in_the_prompt() {
    let hello = || chat(&[(Role::User, "<think>")]);
    let continued = |text| Chat { ending: Ending::Continue, ..chat(&[(Role::Assistant, text)]) };
    for (hint, chat, text, expected) in [
        ("", Chat { reasoning_effort: Some(ReasoningEffort::Low), ..hello() }, "ab</think>\n\nc", ("ab", "c", 3)),
        ("", continued("<think>a"), " b</think> c", (" b", "c", 3)),
        ("", continued("<think>a</think>b"), " c", ("", " c", 0)),
        ("", hello(), "<think>ab</th", ("ab</th", "", 7)),
        ("", hello(), " ab", ("", " ab", 0)),
        ("[THINK]", hello(), "[THINK]a[/THINK]b<image>", ("a", "b", 3)),
    ] {
        let processor = with_format("hermes", hint);
        let mut parser =
            processor.chat_parser(&prepare(&processor, &chat).reply, &Rules::default(), &Default::default());
        let reply = Reply::read(&mut parser, &encode(&processor, text));
        assert_eq!((&*reply.reasoning, &*reply.content, parser.reasoning_tokens()), expected);
    }
}

#[test]
fn the_result_never_depends_on_how_the_text_is_split() {
    let long: &str = "x".repeat(250).leak();
    for (format, sample) in SAMPLES {
        let processor = with_format(format, "");
        let parser = tool_reader(&processor, &Rules::default());
        let noise =
            prop::sample::select(vec!["", "<think>", "</think>", " ", "\"", "{", "}", "<tool_call>", "[", "\\", long]);
        let edits = prop::collection::vec((0..400usize, noise.prop_map(str::to_owned)), 0..3);
        proptest!(seeded(60), |(edits in edits, keep in 0..400usize, cuts in prop::collection::vec(0..999usize, 0..60))| {
            let mut text = sample[..sample.floor_char_boundary(keep)].to_owned();
            for (at, noise) in edits {
                text.insert_str(text.floor_char_boundary(at % (text.len() + 1)), &noise);
            }
            let whole = Reply::read(&mut parser.clone(), &encode(&processor, &text));
            prop_assert_eq!(&whole, &Reply::read(&mut parser.clone(), &split(&processor, &text, &cuts)));
            let ended = Reply::read(&mut parser.clone(), &encode(&processor, &format!("{text}<|end|>")));
            if ended.calls.is_empty() && !text.trim_start().starts_with("<think>") {
                prop_assert_eq!(ended.content, text);
            }
        });
    }
}

#[test]
fn text_ends_before_the_first_stop_string() {
    let processor = load(&[]);
    let stops = prop::collection::vec("[hel😀é]{0,3}", 0..3);
    proptest!(seeded(400), |(text in "(hell|[hel 😀é]){0,12}", stops in stops, cuts in prop::collection::vec(0..99usize, 0..5))| {
        let hits = stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at)));
        let first = hits.min();
        let mut parser = processor.text_parser(&TextOptions { stop: stops.clone(), ..TextOptions::default() });
        let reply = Reply::read(&mut parser, &split(&processor, &text, &cuts));
        prop_assert_eq!(reply.content, &text[..first.map_or(text.len(), |(_, at)| at)]);
        prop_assert_eq!(parser.stopped_by(), first.map(|(end, at)| &text[at..end]));
    });
}

#[test]
fn any_bytes_decode_as_the_whole_does() {
    let processor = load(&[]);
    let dot = encode(&processor, ".");
    proptest!(seeded(300), |(tokens in prop::collection::vec(0..264u32, 0..12))| {
        let tokens = [tokens, dot.clone()].concat();
        let expected = crate::support::tokenizer().decode(&tokens, true).unwrap();
        prop_assert_eq!(Reply::read(&mut processor.text_parser(&Default::default()), &tokens).content, expected);
    });
    let half_an_emoji = &encode(&processor, "a😀")[..3];
    assert_eq!(Reply::read(&mut processor.text_parser(&Default::default()), half_an_emoji).content, "a");
}

#[test]
fn a_special_token_can_be_a_stop_string() {
    let processor = load(&[]);
    let mut parser = processor.text_parser(&TextOptions { stop: vec!["<|start|>".into()], ..TextOptions::default() });
    assert_eq!(Reply::read(&mut parser, &encode(&processor, "a<s>b<|start|>c")).content, "ab");
}
