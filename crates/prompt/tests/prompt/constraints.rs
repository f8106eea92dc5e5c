//! Constraints, driven by a model that picks at random among the tokens that it is allowed.

use serde_json::{Value, json};
use tailrace_prompt::{Chat, Format, Processor, ReasoningEffort, Rules, Tool, ToolChoice};
use tailrace_types::{Constraint, TokenId};

use crate::{
    constrained::{Case, FORMATS, hello, strictly},
    support::{TEMPLATE, encode, prepare, tool, with_format, with_template},
};

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "unit": {"enum": ["c", "1"]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        },
        "required": ["unit", "code"],
        "additionalProperties": false,
        "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
    })
}

fn fits_schema(value: &Value) -> bool {
    let is_day = |day: &Value| matches!(day.as_u64(), Some(1..=7));
    (value["unit"] == "c" || value["unit"] == "1")
        && value["code"].as_str().is_some_and(|code| code.len() == 2 && code.parse::<u8>().is_ok())
        && value
            .get("days")
            .is_none_or(|days| days.as_array().is_some_and(|days| days.len() <= 2 && days.iter().all(is_day)))
}

fn with_tools(strict: bool) -> Chat {
    Chat {
        tools: vec![Tool { strict, ..tool("f", schema()) }, Tool { name: "g".into(), ..Tool::default() }],
        ..hello()
    }
}

fn choosing(tool_choice: ToolChoice) -> Rules {
    Rules { tool_choice, thinking_budget: Some(2), ..Rules::default() }
}

#[test]
fn output_always_fits_its_format() {
    Case::format(strictly(schema())).check_random_replies(|reply| fits_schema(&reply.content.parse().unwrap()));
    let is_path = |text: &str| text.strip_prefix("a/\"").is_some_and(|n| n.len() == 2 && n.parse::<u8>().is_ok());
    Case::format(Format::Regex(r#"^a/"\d{2}$"#.into())).check_random_replies(|reply| is_path(&reply.content));
    let choices = ["yes", "yes, \"é\"\n", "a|b", ""].map(String::from);
    Case::format(Format::Choice(choices.to_vec())).check_random_replies(|reply| choices.contains(&reply.content));

    let object = Case::format(Format::JsonObject);
    assert!(object.permits("{\n  \"a\": [1, {}]\n}<|end|>") && object.permits("{}</s>"));
    assert!(!object.permits("[") && !object.permits("{<|end|>") && !object.permits("{} "));
}

#[test]
fn a_model_that_loves_whitespace_still_closes_the_object() {
    let case = Case::format(strictly(schema()));
    let blank = |token: &&TokenId| case.processor.token_bytes(**token).trim_ascii().is_empty();
    let reply = case.generate(|allowed| *allowed.iter().find(blank).unwrap_or(&allowed[0]));
    assert!(fits_schema(&reply.content.parse().unwrap()), "{reply:?}");
}

#[test]
fn forced_calls_are_read_back_in_every_format() {
    for (format, hint) in FORMATS {
        let case = |rules| Case::new(with_format(format, hint), &with_tools(false), rules);
        case(choosing(ToolChoice::Required)).check_random_replies(|reply| {
            let fits = |(name, arguments): &(&str, Value)| {
                if *name == "f" { fits_schema(arguments) } else { *arguments == json!({}) }
            };
            reply.content.is_empty() && !reply.calls.is_empty() && reply.parsed_calls().iter().all(fits)
        });
        case(choosing(ToolChoice::Named("f".into()))).check_random_replies(
            |reply| matches!(&reply.parsed_calls()[..], [("f", arguments)] if fits_schema(arguments)),
        );
    }
}

#[test]
fn strict_tools_leave_text_free_until_a_call_opens() {
    let case = |format| Case::new(with_format(format, ""), &with_tools(true), Rules::default());
    let hermes = case("hermes");
    let granite = case("granite");
    let llama = case("llama3");
    let call = r#"{"name": "f", "arguments": {"unit": "c", "code": "12"}}"#;
    assert!(hermes.permits("<|end|>") && hermes.permits("Any {text} <b>.<|end|>"));
    assert!(hermes.permits(&format!("<tool_call>\n{call}\n</tool_call><|end|>")));
    assert!(hermes.permits("<think>a</think>\n\nSo.\n<tool_call>\n{\"name\": \"g\", \"arguments\": {\"any\": 1}}"));
    assert!(!hermes.permits(&format!("So.<tool_call>\n{}", call.replace("12", "1"))));
    assert!(granite.permits(&format!("So.<|tool_call|>[{call}, {call}]<|end|>")));
    assert!(granite.permits(&format!("<tool_call>[{}]<|end|>", call.replace(' ', ""))));
    assert!(llama.permits("Text {.<|end|>") && !llama.permits(r#"{"name": "h"#));
    assert!(llama.permits(&format!("{}<|end|>", call.replace("arguments", "parameters"))));

    let mut constraint = hermes.constraint.clone();
    ["So <tool", "_call>"]
        .iter()
        .flat_map(|text| encode(&hermes.processor, text))
        .for_each(|token| constraint.accept(token).unwrap());
    assert_eq!(hermes.allowed(&mut constraint), encode(&hermes.processor, "\n"));
}

#[test]
fn no_call_can_open_when_tools_are_barred() {
    let case = |format| Case::new(with_format(format, ""), &with_tools(false), choosing(ToolChoice::None));
    let granite = case("granite");
    let llama = case("llama3");
    assert!(granite.permits("<|end|>") && granite.permits("<think>a</think>Any <b>tool</b>, é, {}.<|end|>"));
    assert!(!granite.permits("So.<|tool_call|>") && !granite.permits("<tool_call>") && !granite.permits("So <tool_"));
    assert!(llama.permits(r#"{"name": "Ada"}<|end|>"#) && !llama.permits(r#" {"name": "f""#));
    assert!(!llama.permits("<|python_tag|>") && !case("mistral").permits("[TOOL_CALLS]"));
    assert!(!case("deepseek").permits("<｜tool▁calls▁begin｜>"));
}

#[test]
fn xml_text_parameters_are_free() {
    let tools = vec![tool("f", json!({"properties": {"a": {"type": "string"}}, "required": ["a"]}))];
    let case = Case::new(with_format("qwen-xml", ""), &Chat { tools, ..hello() }, choosing(ToolChoice::Required));
    assert!(
        case.permits(
            "<tool_call>\n<function=f>\n<parameter=a>\n<b>\"\n\n</parameter>\n</function>\n</tool_call><|end|>"
        )
    );
    assert!(!case.permits("<tool_call>\n<function=f>\n</f"));
}

#[test]
fn the_grammar_starts_after_the_reasoning() {
    let thinking = Chat { reasoning_effort: Some(ReasoningEffort::High), ..hello() };
    let case = Case::new(with_template(TEMPLATE), &thinking, Rules { format: Format::JsonObject, ..Rules::default() });
    assert!(case.permits("Any [text</think>\n\n{}<|end|>"));
    assert!(!case.permits("Hm<|end|>") && !case.permits("Hm</think>No") && !case.permits("Hm</think>\n\n\n"));
}

#[test]
fn a_thinking_budget_closes_the_block() {
    let case = Case::new(with_template(TEMPLATE), &hello(), Rules { thinking_budget: Some(3), ..Rules::default() });
    assert!(case.permits("\n<think>abc</think>more than three<|end|>") && case.permits("no thought at all"));
    assert!(!case.permits("\n<think>abcd"));
}

#[test]
fn no_effort_closes_a_block_that_the_template_always_opens() {
    let chat = Chat { reasoning_effort: Some(ReasoningEffort::None), ..hello() };
    let case = Case::new(with_template("<think>\n"), &chat, Rules::default());
    assert!(case.permits("</think>Hi") && !case.permits("Hm"));
}

#[test]
fn a_model_that_never_reasons_is_not_offered_the_marker() {
    let case = Case::new(with_template("plain"), &hello(), Rules { format: Format::JsonObject, ..Rules::default() });
    assert!(case.permits("{}") && !case.permits("<think>"));
}

#[test]
fn what_cannot_be_enforced_is_named() {
    let processor = with_template(TEMPLATE);
    let refusal = |processor: &Processor, chat: &Chat, rules: Rules| {
        processor.constraint(&prepare(processor, chat).reply, &rules).unwrap_err().to_string()
    };
    for (format, named) in [
        (strictly(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (strictly(json!({"properties": {"a": {"not": {"const": 1}}}})), "not"),
        (strictly(json!({"$ref": "#/$defs/absent"})), "absent"),
        (strictly(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (strictly(json!("object")), "must be an object"),
        (Format::Regex("a(?=b)".into()), "look-around"),
        (Format::Choice(Vec::new()), "empty"),
    ] {
        let message = refusal(&processor, &hello(), Rules { format, ..Rules::default() });
        assert!(message.contains(named) && !message.contains("x-guidance"), "{message}");
    }
    assert!(refusal(&processor, &with_tools(false), choosing(ToolChoice::Named("h".into()))).contains("`h`"));
    let odd = Chat { tools: vec![tool("a\"b", json!({}))], ..hello() };
    assert!(refusal(&processor, &odd, choosing(ToolChoice::Required)).contains("tool name"));
    assert!(refusal(&processor, &hello(), choosing(ToolChoice::Required)).contains("needs `tools`"));
    assert!(refusal(&with_template("plain"), &with_tools(false), Rules::default()).contains("no place for `tools`"));
    assert!(processor.constraint(&prepare(&processor, &with_tools(false)).reply, &Rules::default()).unwrap().is_none());
}
