//! Deep, wide and cyclic input inside the size limit gets a grammar, or a refusal that says what to cut.

use serde_json::{Map, Value, json};
use tailrace_prompt::{Chat, Format, Rules, ToolChoice};
use tailrace_types::Constraint;

use crate::{
    constrained::{Case, hello, loosely, refusal},
    support::{encode, tool, with_format},
};

/// Each definition is `link` around a reference to the next. The last is null.
fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let reference = |index| json!({"$ref": format!("#/$defs/{index}")});
    let mut definitions: Map<_, _> = (0..length).map(|at| (at.to_string(), link(reference(at + 1)))).collect();
    definitions.insert(length.to_string(), json!({"type": "null"}));
    json!({"$ref": "#/$defs/0", "$defs": definitions})
}

fn optional_properties(count: usize) -> Value {
    let properties: Value = (0..count).map(|index| (format!("p{index}"), json!({"type": "integer"}))).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

#[test]
fn long_chains_of_references_are_enforced() {
    let holding = |next| json!({"type": "object", "properties": {"a": next}, "required": ["a"]});
    let nested = |depth| format!("{}null{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
    Case::try_format(loosely(chain(250, holding))).unwrap().check(&[&nested(250)], &[&nested(249)]);
    assert!(Case::forcing("qwen-xml", tool("f", chain(2000, holding))).unwrap().permits("<tool_call>\n<function=f>"));
    Case::try_format(loosely(chain(8000, |next| next))).unwrap().check(&["null"], &["1"]);
    Case::try_format(loosely(chain(100, |next| json!({"allOf": [next, next]})))).unwrap().check(&["null"], &["1"]);
}

#[test]
fn a_cycle_with_no_way_out_is_refused_or_avoided() {
    let endless = json!({"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]});
    assert!(refusal(loosely(json!({"$ref": "#"}))).contains("no way to end"));
    assert!(refusal(loosely(json!({"$ref": "#/$defs/a", "$defs": {"a": endless}}))).contains("no way to end"));
    let optional = json!({"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": endless}});
    let case = Case::try_format(loosely(optional)).unwrap();
    assert!(case.completes("[]") && !case.permits("[{"));
}

#[test]
fn wide_lists_and_objects_are_enforced() {
    for count in [2000, 25_000] {
        let labels = (0..count).map(|index| format!("l {index}\x7f")).collect();
        Case::try_format(Format::Choice(labels)).unwrap().check(&["l 1999\x7f", "l 0\x7f"], &["l 25000\x7f", "l 1"]);
    }
    let case = Case::try_format(loosely(optional_properties(600))).unwrap();
    case.check(&[r#"{"p0":1,"p1":1,"p599":2}"#, "{}"], &[r#"{"p600":1}"#, r#"{"p1":1,"p1":1}"#]);
    let message = refusal(loosely(optional_properties(2001)));
    assert!(message.contains("2001 optional properties") && message.contains("limit is 2000"), "{message}");
}

#[test]
fn explosive_input_is_refused_with_what_to_cut() {
    let either = |index| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": [format!("b{index}")]}]});
    let doubling: String = (0..17).map(|index| format!("R{index}: R{0} R{0}\n", index + 1)).collect();
    for format in [
        loosely(json!({"allOf": (0..40).map(either).collect::<Value>()})),
        loosely(chain(60, |next| json!({"anyOf": [next, next]}))),
        Format::Regex("a?".repeat(20_000)),
        Format::Regex(r"\pL".repeat(20_000)),
        Format::Regex(format!("(?i){}", "[\0-\u{10ffff}]".repeat(1000))),
        Format::Grammar(format!("start: R0\n{doubling}R17: \"a\"?")),
    ] {
        let message = refusal(format);
        assert!(message.contains("too complex; use fewer"), "{message}");
    }
    assert!(refusal(Format::Regex("(".repeat(1000) + &")".repeat(1000))).contains("nested"));
    assert!(refusal(Format::Grammar(format!("root ::= \"a\"{}", "*".repeat(9000)))).contains("limit is 5000"));
    let pattern = json!({"type": "string", "pattern": "a?".repeat(20_000), "minLength": 1});
    assert_eq!(Case::try_format(loosely(pattern)).unwrap().unenforced(), "#/pattern");
}

#[test]
fn tools_share_one_budget() {
    let large = json!({"properties": {"a": {"enum": ["x".repeat(200_000)]}}});
    let chat = Chat { tools: (0..30).map(|index| tool(&format!("f{index}"), large.clone())).collect(), ..hello() };
    let processor = with_format("hermes", "");
    let chat = Chat { hide_tools: true, ..chat };
    let message =
        Case::try_new(processor, &chat, Rules { tool_choice: ToolChoice::Required, ..Rules::default() }).err();
    assert!(message.unwrap().contains("use fewer tools"));
}

#[test]
fn a_grammar_that_slows_down_ends_its_own_reply() {
    let case = Case::try_format(Format::Grammar("start: e\ne: e e | e e e | \"a\"".into())).unwrap();
    let token = encode(&case.processor, "a")[0];
    let mut constraint = case.constraint.clone();
    let failure = (0..5000).find_map(|_| constraint.allowed().and_then(|_| constraint.accept(token)).err());
    assert!(failure.as_ref().is_some_and(|message| message.contains("less ambiguous")), "{failure:?}");
}
