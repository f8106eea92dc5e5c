//! Tool calls, reasoning and structured output in Chat Completions.

use serde_json::{Value, json};

use crate::harness::{Setup, joined, merged};

/// A reply with everything in it, for a prompt that ends inside a think block.
pub const AGENT: &str = "Hm.</think>On it.<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"math__neg\", \"arguments\": {\"a\": 2}}\n</tool_call>";
/// How the template writes a turn like that, with one call, and its result.
pub const HISTORY: &str = "<|start|>user\nHi<|end|><|start|>assistant\n<think>Hm.</think>On it.\
    <tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call><|end|><|start|>tool\n2<|end|>";

pub fn schema() -> Value {
    json!({"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": false})
}

fn with_tools(fields: Value) -> Value {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    merged(json!({"tools": [tool("add"), tool("math__neg")]}), fields)
}

fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}

#[tokio::test]
async fn reasoning_text_and_two_calls_come_apart_streamed_or_not() {
    let server = Setup::saying(AGENT).start().await;
    let reply = server.chat(with_tools(json!({"reasoning_effort": "high"}))).await.json();
    let choice = &reply["choices"][0];
    let message = &reply["choices"][0]["message"];
    assert_eq!(choice["finish_reason"], "tool_calls");
    assert_eq!((&message["reasoning_content"], &message["content"]), (&json!("Hm."), &json!("On it.")));
    assert!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap() >= 3);

    let events = server.chat(with_tools(json!({"reasoning_effort": "high", "stream": true}))).await.events();
    assert_eq!(joined(&events, "/choices/0/delta/reasoning_content"), "Hm.");
    assert_eq!(joined(&events, "/choices/0/delta/content"), "On it.");
    let fragments = events.iter().filter_map(|event| event.pointer("/choices/0/delta/tool_calls/0"));
    for (index, name) in ["add", "math__neg"].into_iter().enumerate() {
        let function = &message["tool_calls"][index]["function"];
        assert_eq!((&function["name"], parsed(&function["arguments"])), (&json!(name), json!({"a": index + 1})));
        let own: Vec<_> = fragments.clone().filter(|fragment| fragment["index"] == index).cloned().collect();
        assert_eq!(joined(&own, "/function/name"), name);
        assert_eq!(joined(&own, "/function/arguments"), function["arguments"]);
        assert_eq!(own.iter().filter(|fragment| fragment["id"].is_string()).count(), 1);
    }
}

#[tokio::test]
async fn a_call_cut_short_ends_with_length_and_the_chat_goes_on() {
    let server = Setup::saying(AGENT).start().await;
    let cut = AGENT.find("1}").unwrap();
    let mut reply = server.chat(with_tools(json!({"reasoning_effort": "low", "max_tokens": cut}))).await.json();
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
    let user = json!({"role": "user", "content": "Hi"});
    server.chat(with_tools(json!({"messages": [user, reply["choices"][0]["message"].take(), user]}))).await.json();
}

#[tokio::test]
async fn with_tool_choice_none_the_model_neither_sees_tools_nor_writes_a_call() {
    let server = Setup::saying(AGENT).start().await;
    let reply = server.chat(with_tools(json!({"tool_choice": "none", "max_tokens": 40}))).await.content();
    assert!(reply.as_str().is_some_and(|text| text.contains("On it.") && !text.contains("<tool_")), "{reply}");
    assert!(!server.last_prompt().contains("math__neg"));
    server.chat(with_tools(json!({}))).await.json();
    assert!(server.last_prompt().contains("math__neg"));
}

#[tokio::test]
async fn past_calls_and_results_reach_the_template() {
    let server = Setup::saying("").start().await;
    for arguments in [json!("{\"a\":1}"), json!({"a": 1})] {
        let call = json!({"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}});
        let messages = json!([{"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "2"}]);
        server.chat(json!({"messages": messages})).await.json();
        assert_eq!(server.last_prompt(), format!("{HISTORY}<|start|>assistant\n"));
    }
}

#[tokio::test]
async fn tool_choice_decides_which_calls_are_made() {
    let willing = Setup::saying(AGENT).start().await;
    let unwilling = Setup::saying("No.").start().await;
    let neg = json!({"type": "function", "function": {"name": "math__neg"}});
    let subset = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [neg]}});
    for (server, fields, names) in [
        (&willing, json!({"tool_choice": "none"}), ""),
        (&willing, json!({"parallel_tool_calls": false}), "add"),
        (&unwilling, json!({"tool_choice": "required"}), "add"),
        (&unwilling, json!({"tool_choice": neg}), "math__neg"),
        (&unwilling, json!({"tool_choice": subset}), "math__neg"),
    ] {
        let reply = server.chat(with_tools(fields.clone())).await.json();
        let calls = reply["choices"][0]["message"]["tool_calls"].as_array().cloned().unwrap_or_default();
        assert_eq!(joined(&calls, "/function/name"), names, "{fields}: {reply}");
        assert!(calls.iter().all(|call| parsed(&call["function"]["arguments"]) == json!({"a": 1})));
    }
}

#[tokio::test]
async fn every_spelling_of_a_format_constrains_a_model_that_would_not() {
    let server = Setup::saying("No.").start().await;
    let response_format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": schema()}});
    for (fields, expected) in [
        (json!({"response_format": response_format}), json!({"a": 1})),
        (json!({"structured_outputs": {"json": schema()}, "ignore_eos": true}), json!({"a": 1})),
        (json!({"guided_json": schema().to_string()}), json!({"a": 1})),
        (json!({"structured_outputs": {"regex": "[7-9]{3}"}}), json!(777)),
        (json!({"guided_regex": "[7-9]{3}"}), json!(777)),
        (json!({"structured_outputs": {"choice": ["51", "42"]}}), json!(42)),
        (json!({"guided_choice": ["51", "42"]}), json!(42)),
    ] {
        let reply = server.chat(merged(fields, json!({"n": 2}))).await.json();
        for choice in reply["choices"].as_array().unwrap() {
            assert_eq!(
                (parsed(&choice["message"]["content"]), &choice["finish_reason"]),
                (expected.clone(), &json!("stop"))
            );
        }
    }
}

#[tokio::test]
async fn a_thinking_budget_closes_the_reasoning_before_the_grammar_starts() {
    let server = Setup::saying("Let me think about it at length").start().await;
    let fields = json!({"reasoning_effort": "medium", "thinking_budget": 6, "guided_choice": ["yes"]});
    let message = server.chat(fields).await.json()["choices"][0]["message"].take();
    assert_eq!(message, json!({"role": "assistant", "content": "yes", "reasoning_content": "Let me"}));
}

#[tokio::test]
async fn a_schema_that_cannot_be_enforced_is_refused() {
    let server = Setup::saying("").start().await;
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"description": "a".repeat(300_000)}), "the limit is 262144"),
    ] {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": true}});
        let error = server.chat(json!({"response_format": format})).await.error(400);
        assert_eq!(error["param"], "response_format");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_forced_call_cut_inside_its_marker_has_no_content() {
    let server = Setup::saying("<tool_call>").start().await;
    let choice =
        server.chat(with_tools(json!({"tool_choice": "required", "max_tokens": 6}))).await.json()["choices"][0].take();
    assert_eq!(json!([choice["message"]["content"], choice["finish_reason"]]), json!(["", "length"]));
}

#[tokio::test]
async fn the_older_functions_are_answered_in_their_own_form() {
    let server = Setup::saying(AGENT).start().await;
    let messages = json!([{"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "function_call": {"name": "add", "arguments": "{\"a\": 1}"}},
        {"role": "function", "name": "add", "content": "2"}]);
    let fields = json!({"messages": messages, "functions": [{"name": "add", "parameters": schema()}], "function_call": {"name": "add"}});
    let choice = server.chat(fields.clone()).await.json()["choices"][0].take();
    assert!(server.last_prompt().contains(HISTORY));
    let call = &choice["message"]["function_call"];
    assert_eq!(
        json!([call["name"], parsed(&call["arguments"]), choice["finish_reason"]]),
        json!(["add", {"a": 1}, "function_call"])
    );
    assert_eq!(choice["message"]["tool_calls"], Value::Null);
    let events = server.chat(merged(fields, json!({"stream": true}))).await.events();
    assert_eq!(joined(&events, "/choices/0/delta/function_call/arguments"), call["arguments"]);
}

#[tokio::test]
async fn a_custom_tool_is_a_function_of_one_string() {
    let call = "<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"a\\nb\"}}\n</tool_call>";
    let server = Setup::saying(call).start().await;
    let mut fields = json!({"tools": [{"type": "custom", "custom": {"name": "patch"}}]});
    let message = server.chat(fields.clone()).await.json()["choices"][0]["message"].take();
    let custom = json!({"name": "patch", "input": "a\nb"});
    assert_eq!(
        json!([message["tool_calls"][0]["type"], message["tool_calls"][0]["custom"]]),
        json!(["custom", custom])
    );
    fields["messages"] = json!([{"role": "user", "content": "Hi"}, message]);
    let events = server.chat(merged(fields, json!({"stream": true}))).await.events();
    assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/custom/input"), "a\nb");
    assert!(server.last_prompt().contains(call));

    let patch = json!({"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}});
    let added = json!({"type": "additional_tools", "role": "developer", "tools": [{"type": "namespace", "name": "ns", "tools": [patch]}]});
    let mut body = json!({"input": [added, {"role": "user", "content": "Hi"}]});
    let item = server.post("/v1/responses", body.clone()).await.json()["output"][0].take();
    assert!(server.last_prompt().contains("ns__patch") && server.last_prompt().contains("start: X"));
    assert_eq!(
        json!([item["type"], item["namespace"], item["name"], item["input"]]),
        json!(["custom_tool_call", "ns", "patch", "a\nb"])
    );
    let output = json!({"type": "custom_tool_call_output", "call_id": item["call_id"], "output": [{"type": "input_text", "text": "done"}]});
    body["input"].as_array_mut().unwrap().extend([item, output]);
    let reply = server.post("/v1/responses", merged(body, json!({"stream": true}))).await;
    assert!(reply.event_names().contains(&"response.custom_tool_call_input.done"));
    assert_eq!(joined(&reply.events(), "/delta"), "a\nb");
    assert!(
        server.last_prompt().contains(&format!("{}<|end|><|start|>tool\ndone", call.replace("patch", "ns__patch")))
    );
}
