//! Schemas and grammars in each protocol: the header, `strict`, and a grammar that fails.

use serde_json::{Value, json};

use crate::harness::{CHAT, Setup, hi, merged};

const UNENFORCED: &str = "x-tailrace-unenforced";

fn set() -> Value {
    let tags = json!({"type": "array", "uniqueItems": true, "items": {"type": "integer"}});
    json!({"type": "object", "properties": {"tags": tags}, "required": ["tags"]})
}

/// A request to each protocol for a reply that fits `set`.
fn requests(strict: bool) -> [(&'static str, Value); 4] {
    let format = json!({"type": "json_schema", "schema": set(), "strict": strict});
    let response_format = json!({"type": "json_schema", "json_schema": {"schema": set(), "strict": strict}});
    let tools = json!([{"name": "f", "input_schema": set(), "strict": strict}]);
    [
        (CHAT, hi(json!({"response_format": response_format}))),
        ("/v1/completions", json!({"prompt": "a", "response_format": response_format})),
        ("/v1/responses", json!({"input": "a", "text": {"format": format}})),
        ("/v1/messages", hi(json!({"max_tokens": 9, "tools": tools, "tool_choice": {"type": "any"}}))),
    ]
}

#[tokio::test]
async fn a_header_names_what_is_not_enforced() {
    let server = Setup::saying(r#"{"tags":[1]}"#).start().await;
    for stream in [false, true] {
        for (path, body) in requests(false) {
            let reply = server.post(path, merged(body, json!({"stream": stream}))).await;
            let tool = if path == "/v1/messages" { "f" } else { "" };
            assert_eq!(reply.status, 200, "{}", reply.text);
            assert_eq!(reply.headers[UNENFORCED], format!("{tool}#/properties/tags/uniqueItems"));
        }
    }
    let reply = server.chat(json!({"guided_json": r#"{"type": "object"}"#})).await;
    assert_eq!(reply.content(), r#"{"tags":[1]}"#);
    assert!(!reply.headers.contains_key(UNENFORCED));
}

#[tokio::test]
async fn a_custom_tools_grammar_is_named_while_the_tool_can_be_called() {
    let server = Setup::saying("").start().await;
    let grammar = json!({"syntax": "lark", "definition": "start: \"a\""});
    let patch =
        json!({"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": grammar}}});
    let note = json!({"type": "custom", "custom": {"name": "note", "format": {"type": "text"}}});
    for (choice, named) in [
        (json!("auto"), Some("patch#/format")),
        (json!("required"), Some("patch#/format")),
        (json!("none"), None),
        (json!({"type": "custom", "custom": {"name": "note"}}), None),
    ] {
        let reply = server.chat(json!({"tools": [patch, note], "tool_choice": choice, "max_tokens": 2})).await;
        assert_eq!(reply.status, 200, "{}", reply.text);
        assert_eq!(reply.headers.get(UNENFORCED).map(|value| value.to_str().unwrap()), named, "{choice}");
    }
    let patch = json!({"type": "custom", "name": "patch", "format": merged(grammar, json!({"type": "grammar"}))});
    let reply = server.post("/v1/responses", json!({"input": "a", "tools": [patch]})).await;
    assert_eq!(reply.headers[UNENFORCED], "patch#/format");
}

#[tokio::test]
async fn strict_refuses_what_is_not_enforced() {
    let server = Setup::saying("").start().await;
    for (path, body) in requests(true) {
        let error = server.post(path, body).await.error(400);
        assert_eq!(error["code"], "invalid_grammar");
        assert!(error["message"].as_str().unwrap().contains("`uniqueItems`"), "{error}");
    }
}

#[tokio::test]
async fn deep_and_wide_formats_get_a_reply() {
    let reference = |index: usize| json!({"$ref": format!("#/$defs/{index}")});
    let link =
        |index: usize| (index.to_string(), json!({"type": "object", "properties": {"p509": reference(index + 1)}}));
    let chain: Value = (0..250).map(link).chain([("250".into(), json!({"type": "null"}))]).collect();
    let optional: Value = (0..510).map(|index| (format!("p{index}"), json!({"type": "object"}))).collect();
    let labels: Value = (0..2000).map(|index| format!(r#"{{"p{index}":{{}}}}"#)).collect();
    let answer = r#"{"p509":{}}"#;
    let server = Setup::saying(answer).start().await;
    for outputs in [
        json!({"json": {"$ref": "#/$defs/0", "$defs": chain}}),
        json!({"json": {"type": "object", "properties": optional}}),
        json!({"choice": labels}),
    ] {
        assert_eq!(server.chat(json!({"structured_outputs": outputs})).await.content(), answer);
    }
}

#[tokio::test]
async fn every_grammar_field_is_honoured() {
    let server = Setup::saying("no").start().await;
    for grammar in [r#"root ::= "yes""#, r#"start: "yes""#] {
        for field in ["grammar", "guided_grammar", "ebnf"] {
            assert_eq!(server.chat(json!({field: grammar})).await.content(), "yes");
        }
        assert_eq!(server.chat(json!({"structured_outputs": {"grammar": grammar}})).await.content(), "yes");
    }
    assert_eq!(server.chat(json!({"grammar": "root ::= absent"})).await.error(400)["param"], "grammar");
}

#[tokio::test]
async fn a_grammar_that_fails_during_the_reply_is_the_requests_fault() {
    let server = Setup::saying("").start().await;
    let wide: Vec<_> = (0..11_000).map(|index| format!("\"{index}\"")).collect();
    let grammar = format!("start: \"a\" \"b\" ({})", wide.join("|"));
    let error = server.chat(json!({"grammar": grammar})).await.error(400);
    assert_eq!(error["code"], "invalid_grammar");
    assert!(error["message"].as_str().unwrap().contains("to the end of the reply"), "{error}");
    assert_eq!(server.chat(json!({"guided_choice": ["yes"]})).await.content(), "yes");
}
