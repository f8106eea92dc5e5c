//! Random schemas, patterns and grammars, with random replies under those that are accepted.

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use tailrace_prompt::{Chat, Format, Processor, Rules, ToolChoice};
use tailrace_types::{Constraint, TokenId};

use crate::{
    constrained::{hello, loosely, names_an_internal},
    support::{prepare, seeded, tool, with_format},
};

/// A reply, unless it is refused, fails or does not end soon. Any error must be in a client's terms.
fn reply(processor: &Processor, chat: &Chat, rules: &Rules, picks: &[usize]) -> Option<String> {
    let plainly = |message: String| assert!(!names_an_internal(&message), "{message}");
    let constraint = processor.constraint(&prepare(processor, chat).reply, rules);
    let mut constraint = constraint.map_err(|error| plainly(error.to_string())).ok()??;
    let mut text = Vec::new();
    for pick in picks {
        let mask = constraint.allowed().map_err(plainly).ok()??;
        let all = 0..processor.vocab_size() as TokenId;
        let mut allowed: Vec<_> = all.filter(|&id| mask[id as usize / 32] >> (id % 32) & 1 == 1).collect();
        let closes = |&id: &TokenId| matches!(processor.token_bytes(id), b"\"" | b"]" | b"}" | b"</s>");
        allowed.retain(|&id| processor.token_bytes(id) != b"<think>");
        if pick % 3 == 0 && allowed.iter().any(closes) {
            allowed.retain(closes);
        }
        let token = allowed[pick / 3 % allowed.len()];
        if processor.stop_tokens().contains(&token) {
            return Some(String::from_utf8(text).unwrap());
        }
        constraint.accept(token).map_err(plainly).ok()?;
        text.extend(processor.token_bytes(token));
    }
    None
}

fn formatted(processor: &Processor, format: Format, picks: &[usize]) -> Option<String> {
    reply(processor, &hello(), &Rules { format, ..Rules::default() }, picks)
}

fn picks() -> impl Strategy<Value = Vec<usize>> {
    vec(0..3000usize, 60)
}

/// References go to any of the three definitions, so cycles are common.
fn schema() -> impl Strategy<Value = Value> {
    let number = || select(vec![json!(0), json!(2), json!(-1), json!(0.07), json!(1e300), json!(u64::MAX)]);
    let counted = "minimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems minProperties";
    let leaf = prop_oneof![
        select(vec!["null", "integer", "string", "array", "object"]).prop_map(|name| json!({"type": name})),
        (0..3).prop_map(|index| json!({"$ref": format!("#/$defs/{index}")})),
        (select(counted.split(' ').collect::<Vec<_>>()), number()).prop_map(|(keyword, value)| json!({keyword: value})),
        (1..300).prop_map(|count| json!({"enum": (0..count).collect::<Value>()})),
        pattern().prop_map(|pattern| json!({"pattern": pattern})),
        Just(json!({"required": ["p0"]})),
        any::<bool>().prop_map(Value::from),
    ];
    let nested = leaf.prop_recursive(8, 40, 3, |inner| {
        let lists = select(vec!["allOf", "anyOf", "oneOf", "prefixItems"]);
        let singles = select(vec!["items", "additionalProperties", "not"]);
        prop_oneof![
            (lists, vec(inner.clone(), 1..4)).prop_map(|(keyword, all)| json!({keyword: all})),
            (singles, inner.clone()).prop_map(|(keyword, one)| json!({keyword: one})),
            (inner, select(vec![1, 2, 12])).prop_map(|(one, count)| {
                let properties: Value = (0..count).map(|index| (format!("p{index}"), one.clone())).collect();
                json!({"type": "object", "properties": properties})
            }),
        ]
    });
    vec(nested, 3).prop_map(|all| json!({"$ref": "#/$defs/0", "$defs": {"0": all[0], "1": all[1], "2": all[2]}}))
}

/// Groups, alternatives and repeats, which patterns and both kinds of grammar write alike.
fn expression(atoms: Vec<&'static str>, gap: &'static str) -> impl Strategy<Value = String> {
    select(atoms).prop_map(String::from).prop_recursive(8, 30, 3, move |inner| {
        let repeats = select(vec!["*", "+", "?", "{2}", "{1,3}", "{0,40}"]);
        prop_oneof![
            (vec(inner.clone(), 2..4), select(vec![gap, "|"]))
                .prop_map(|(all, between)| format!("({})", all.join(between))),
            (inner, repeats).prop_map(|(one, repeat)| format!("({one}){repeat}")),
        ]
    })
}

fn pattern() -> impl Strategy<Value = String> {
    expression(vec!["a", "é", "[a-c]", "[^a]", "[0-9]", "/", r"\.", "()"], "")
}

/// Up to 4,095 and mostly far fewer, so that every order of size is tried.
fn size() -> impl Strategy<Value = usize> {
    (0..12).prop_flat_map(|bits| 1usize << bits..2usize << bits)
}

/// A chain of definitions that is long, wide or both, and whose end may lead back into it.
fn large_schema() -> impl Strategy<Value = Value> {
    let links = vec(select(vec!["properties", "anyOf", "oneOf", "allOf", "prefixItems", "items"]), 1..4);
    (size(), size(), links, any::<bool>()).prop_map(|(length, width, links, is_cyclic)| {
        let width = width.min(4096 / length);
        let reference = |index: usize| json!({"$ref": format!("#/$defs/{index}")});
        let link = |index: usize| {
            let keyword = links[index % links.len()];
            let members = (0..width).map(|member| (format!("p{member}"), reference(index + 1)));
            let inner = match keyword {
                "properties" => members.collect(),
                "items" => reference(index + 1),
                _ => members.map(|(_, member)| member).collect(),
            };
            json!({keyword: inner})
        };
        let end = if is_cyclic { reference(length / 2) } else { json!({"type": "null"}) };
        let definitions = (0..length).map(link).chain([end]).enumerate();
        let definitions: Value = definitions.map(|(index, schema)| (index.to_string(), schema)).collect();
        json!({"$ref": "#/$defs/0", "$defs": definitions})
    })
}

/// Deep in groups, or wide in a row or in alternatives.
fn large_pattern() -> impl Strategy<Value = String> {
    (pattern(), size(), select(vec!["", "|"]), 0..120usize, select(vec![")", ")?", ")*", "b)", "|b)"])).prop_map(
        |(item, width, between, depth, close)| {
            let items: Vec<_> = (0..width.min(8192 / item.len())).map(|index| format!("{item}{index}?")).collect();
            "(".repeat(depth) + &items.join(between) + &close.repeat(depth)
        },
    )
}

fn check_schema(processor: &Processor, schema: Value, picks: &[usize]) {
    if let Some(text) = formatted(processor, loosely(schema.clone()), picks) {
        // A number's exponent may be too large for a `Value`.
        let error = text.parse::<Value>().err();
        assert!(error.is_none_or(|error| error.to_string().contains("out of range")), "{text}");
    }
    let chat = Chat { tools: vec![tool("f", schema)], hide_tools: true, ..hello() };
    let call = reply(processor, &chat, &Rules { tool_choice: ToolChoice::Required, ..Rules::default() }, picks);
    assert!(call.as_ref().is_none_or(|call| call.contains("<function=f>")), "{call:?}");
}

fn check_pattern(processor: &Processor, pattern: String, picks: &[usize]) {
    if let Some(text) = formatted(processor, Format::Regex(pattern.clone()), picks)
        && let Ok(reference) = regex::Regex::new(&format!("^(?:{pattern})$"))
    {
        assert!(reference.is_match(&text), "{text}");
    }
}

#[test]
fn schemas_give_json_or_a_plain_refusal() {
    let processor = with_format("qwen-xml", "");
    proptest!(seeded(60), |(schema in schema(), picks in picks())| check_schema(&processor, schema, &picks));
    proptest!(seeded(12), |(schema in large_schema(), picks in picks())| check_schema(&processor, schema, &picks));
}

#[test]
fn replies_match_their_pattern() {
    let processor = with_format("hermes", "");
    proptest!(seeded(100), |(pattern in pattern(), picks in picks())| check_pattern(&processor, pattern, &picks));
    proptest!(seeded(16), |(pattern in large_pattern(), picks in picks())| check_pattern(&processor, pattern, &picks));
}

#[test]
fn recursive_grammars_keep_their_brackets_balanced() {
    let processor = with_format("hermes", "");
    let body = || expression(vec!["\"a\"", "\"\"", "x", "y", r#"("[" x "]")"#], " ");
    proptest!(seeded(50), |(x in body(), y in body(), picks in picks())| {
        for grammar in [format!("root ::= x\nx ::= {x}\ny ::= {y}"), format!("start: x\nx: {x}\ny: {y}")] {
            let text = formatted(&processor, Format::Grammar(grammar), &picks[..12]).unwrap_or_default();
            prop_assert_eq!(text.matches('[').count(), text.matches(']').count(), "{}", text);
        }
    });
}
