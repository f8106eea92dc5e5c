//! What each keyword of a schema allows, and what is reported or refused.

use serde_json::{Value, json};
use tailrace_prompt::Tool;

use crate::{
    constrained::{Case, FORMATS, loosely, refusal, strictly},
    support::tool,
};

fn enforces(schema: Value, fitting: &[&str], unfitting: &[&str]) {
    Case::try_format(strictly(schema)).unwrap().check(fitting, unfitting);
}

#[test]
fn keywords_that_change_nothing_are_ignored_even_when_strict() {
    enforces(json!({"type": "string", "format": "path", "uniqueItems": true, "x-a": {"not": 1}}), &[r#""a""#], &["1"]);
    enforces(json!({"type": "object", "propertyNames": {"type": "string"}, "dependencies": {}}), &["{}"], &["[]"]);
    enforces(json!({"type": "array", "uniqueItems": false, "if": {"minItems": 1}}), &["[1,1]"], &["1"]);
    enforces(json!({"type": "null", "deprecated": true, "$defs": {"a": {"contains": {}}}}), &["null"], &["1"]);
    let options = json!({"whitespace_pattern": "x*", "lenient": true});
    enforces(json!({"type": "array", "x-guidance": options}), &["[ ]"], &["[x]"]);
}

#[test]
fn names_and_constants_are_not_keywords() {
    let properties = json!({"not": {"type": "null"}, "$ref": {"const": {"uniqueItems": true}}});
    let fitting = r#"{"not":null,"$ref":{"uniqueItems":true}}"#;
    enforces(json!({"properties": properties}), &[fitting], &[r#"{"not":1}"#, r#"{"$ref":{}}"#]);
}

#[test]
fn old_drafts_work() {
    let positive = json!({"type": "integer", "minimum": 0, "exclusiveMinimum": true});
    enforces(json!({"$ref": "#/definitions/a%20b", "definitions": {"a b": positive}}), &["1"], &["0"]);
    enforces(json!({"properties": {"a": {"type": "null", "required": true}}}), &[r#"{"a":null}"#], &["{}"]);
    let pair = json!({"items": [{"type": "null"}, {"type": "boolean"}], "additionalItems": false});
    enforces(pair, &["[null,true]"], &["[true]", "[null,true,1]"]);
    enforces(json!({"type": "integer", "nullable": true}), &["1", "null"], &["true"]);
    enforces(json!({"allOf": [{"type": "integer"}], "nullable": true}), &["1", "null"], &["true"]);
    let definitions = json!({"a": {"$anchor": "a", "const": 1}, "b": {"$id": "b.json", "const": 2}});
    enforces(json!({"anyOf": [{"$ref": "#a"}, {"$ref": "b.json"}], "$defs": definitions}), &["1", "2"], &["3"]);
}

#[test]
fn combinations_are_multiplied_out() {
    let parts =
        json!([{"properties": {"a": {"minimum": 2}}}, {"properties": {"a": {"maximum": 3}}, "required": ["a"]}]);
    enforces(json!({"allOf": parts}), &[r#"{"a":3}"#], &["{}", r#"{"a":1}"#, r#"{"a":4}"#]);
    let list = json!({"type": "object", "properties": {"a": {"$ref": "#", "required": ["b"]}, "b": {}}});
    enforces(list, &[r#"{"a":{"a":{"b":1},"b":1}}"#], &[r#"{"a":{}}"#]);
    enforces(json!({"anyOf": [{"not": {}}, {"$ref": "#"}, {"type": "null"}]}), &["null"], &["1"]);
    enforces(
        json!({"enum": ["a", "bb", 1, [1], ["a"]], "minLength": 2, "items": {"type": "string"}}),
        &[r#""bb""#, "1", r#"["a"]"#],
        &[r#""a""#, "[1]"],
    );
    let tree = json!({"type": "object", "properties": {"a": {"maxProperties": 0}}, "patternProperties": {"^a": {"$ref": "#"}}});
    Case::try_format(loosely(tree)).unwrap().check(&[r#"{"a":{},"ab":{}}"#], &[r#"{"a":1}"#, r#"{"ab":1}"#]);
    enforces(
        json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}),
        &["-5", "5"],
        &["18446744073709551616"],
    );
}

#[test]
fn a_discriminated_union_is_enforced_exactly() {
    let pet = |kind: &str, size: &str| json!({"type": "object", "properties": {"kind": {"const": kind}, "size": {"type": size}}, "required": ["kind"]});
    let definitions = json!({"cat": pet("cat", "integer"), "dog": pet("dog", "string")});
    let union =
        json!({"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}, {"type": "null"}], "$defs": definitions});
    enforces(
        union,
        &[r#"{"kind":"cat","size":1}"#, r#"{"kind":"dog"}"#, "null"],
        &[r#"{"kind":"dog","size":1}"#, "{}"],
    );
}

#[test]
fn what_is_left_out_is_named_and_the_rest_enforced() {
    for (keywords, named) in [
        (json!({"uniqueItems": true}), "uniqueItems"),
        (json!({"oneOf": [{"type": "integer"}, {"minimum": 0}]}), "oneOf"),
        (json!({"not": {"const": 2}}), "not"),
        (json!({"if": {"const": 2}, "then": false}), "if then"),
        (json!({"contains": {"const": 2}}), "contains"),
        (json!({"dependentRequired": {"a": ["b"]}}), "dependentRequired"),
        (json!({"pattern": "(?=a)"}), "pattern"),
        (json!({"pattern": r"(a)\1"}), "pattern"),
        (
            json!({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": false}),
            "additionalProperties patternProperties",
        ),
        (json!({"propertyNames": {"maxLength": 2}}), "propertyNames"),
        (json!({"properties": {"a": {}, "b": {}}, "minProperties": 2}), "minProperties"),
        (json!({"unevaluatedProperties": false}), "unevaluatedProperties"),
        (json!({"multipleOf": 1e-300}), "multipleOf"),
        (json!({"minimum": 1e300}), "minimum"),
        (json!({"$ref": "urn:example:elsewhere"}), "$ref"),
    ] {
        let schema = json!({"type": "object", "properties": {"é, /": keywords, "n": {"const": 1}}, "required": ["n"]});
        let case = Case::try_format(loosely(schema.clone())).unwrap();
        let entries: Vec<_> = named.split(' ').map(|name| format!("#/properties/%C3%A9%2C%20~1/{name}")).collect();
        assert_eq!(case.unenforced(), entries.join(", "));
        case.check(&[r#"{"é, /":1,"n":1}"#], &[r#"{"n":2}"#]);

        let message = Case::forcing("hermes", Tool { strict: true, ..tool("f", schema) }).err().unwrap();
        assert!(
            message.contains("`f`") && named.split(' ').any(|name| message.contains(&format!("`{name}`"))),
            "{message}"
        );
    }
}

#[test]
fn a_long_report_names_each_keyword_and_counts_the_rest() {
    let set = |index| (format!("{index}{}", "é".repeat(200)), json!({"uniqueItems": true}));
    let properties: Value = (0..100).map(set).chain([("z".into(), json!({"not": {"const": 1}}))]).collect();
    let summary = Case::try_format(loosely(json!({"properties": properties}))).unwrap().unenforced();
    let shown = summary.matches('#').count();
    assert!(summary.is_ascii() && summary.len() < 2048 && summary.contains("#/properties/z/not"), "{summary}");
    assert!(summary.ends_with(&format!(", and {} more", 101 - shown)), "{summary}");
}

#[test]
fn a_faulty_schema_is_refused_with_the_place() {
    assert!(refusal(loosely(json!({"items": {"type": "text"}}))).contains("`type` at #/items must be"));
    assert!(refusal(loosely(json!({"minItems": -1}))).contains("`minItems` at # must be"));
    assert!(refusal(loosely(json!({"multipleOf": 0}))).contains("`multipleOf` at # must be"));
    assert!(refusal(loosely(json!({"items": 1}))).contains("at #/items must be an object"));
}

#[test]
fn arguments_must_be_an_object() {
    for family in ["hermes", "qwen-xml"] {
        for parameters in [
            json!({"type": "array", "items": {"type": "string"}}),
            json!({"type": ["array", "null"]}),
            json!({"$ref": "#/$defs/a", "$defs": {"a": {"type": "array"}}}),
            json!({"anyOf": [{"type": "array"}, {"enum": ["a"]}]}),
        ] {
            let message = Case::forcing(family, tool("f", parameters)).err().unwrap();
            assert!(message.contains("`f` allows no object"), "{message}");
        }
    }
}

#[test]
fn a_forced_tool_may_name_its_parameters_anywhere() {
    let one = json!({"const": 1});
    let named = json!({"properties": {"b": one}, "required": ["b"]});
    for (family, _) in FORMATS {
        for parameters in [
            json!({"properties": {}, "required": ["b"], "additionalProperties": one, "maxProperties": 1}),
            json!({"type": "dict", "properties": {"b": one}, "required": ["b"]}),
            json!({"properties": {}, "anyOf": [named]}),
            json!({"properties": {}, "$ref": "#/$defs/b", "$defs": {"b": named}}),
        ] {
            let case = Case::forcing(family, tool("f", parameters)).unwrap();
            case.check_random_replies(|reply| reply.parsed_calls() == [("f", json!({"b": 1}))]);
        }
    }
    let call = |arguments| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
    let parameters = json!({"properties": {"a": one}, "required": ["b"], "patternProperties": {"^x": one}});
    let case = Case::forcing("hermes", tool("f", parameters)).unwrap();
    case.check(&[&call(r#"{"b":[],"x1":1}"#)], &[&call(r#"{"a":1}"#), &call(r#"{"b":1,"c":1}"#)]);
}

#[test]
fn xml_parameters_follow_the_same_rules() {
    let properties = json!({"a": {"type": "array", "uniqueItems": true}, "b": {"type": "string", "nullable": true}});
    let case = Case::forcing("qwen-xml", tool("f", json!({"properties": properties, "required": ["b", "c"]}))).unwrap();
    assert_eq!(case.unenforced(), "f#/properties/a/uniqueItems");
    let element = |name, value| format!("<parameter={name}>\n{value}\n</parameter>\n");
    let call =
        |elements: &[String]| format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", elements.concat());
    case.check(&[&call(&[element("b", "null"), element("c", "1")])], &[&call(&[element("b", "null")])]);
}
