use serde_json::{Value, json};

use crate::{
    harness::{Setup, joined, merged},
    images::{PIXEL, SLOTS},
    tools::{AGENT, HISTORY, schema},
};

const PATH: &str = "/v1/responses";

fn agent_request(fields: Value) -> Value {
    let function = |name| json!({"type": "function", "name": name, "parameters": schema()});
    let tools = json!([function("add"), {"type": "web_search"},
        {"type": "namespace", "name": "math", "description": "d", "tools": [function("neg")]}]);
    merged(json!({"input": "Hi", "tools": tools, "reasoning": {"effort": "high"}}), fields)
}

fn without_ids(mut output: Value) -> Value {
    for item in output.as_array_mut().unwrap() {
        item.as_object_mut().unwrap().retain(|field, _| !field.ends_with("id"));
    }
    output
}

#[tokio::test]
async fn the_events_are_numbered_and_add_up_to_the_whole_response() {
    let server = Setup::saying(AGENT).start().await;
    let mut whole = server.post(PATH, agent_request(json!({}))).await.json();
    assert!(server.last_prompt().contains("math__neg") && !server.last_prompt().contains("web_search"));
    let text = json!({"type": "output_text", "text": "On it.", "annotations": [], "logprobs": []});
    let output = json!([
        {"status": "completed", "type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"status": "completed", "type": "message", "role": "assistant", "content": [text]},
        {"status": "completed", "type": "function_call", "name": "add", "arguments": "{\"a\": 1}"},
        {"status": "completed", "type": "function_call", "name": "neg", "namespace": "math", "arguments": "{\"a\": 2}"},
    ]);
    assert_eq!(without_ids(whole["output"].take()), output);
    assert_eq!(whole["usage"]["output_tokens"], AGENT.len() + 1);

    let reply = server.post(PATH, agent_request(json!({"stream": true}))).await;
    let part = |stem| format!("content_part.added {stem}.delta {stem}.done content_part.done");
    let call = || "function_call_arguments.delta function_call_arguments.done".to_owned();
    let items = [part("reasoning_text"), part("output_text"), call(), call()];
    let items = items.map(|inner| format!("output_item.added {inner} output_item.done")).join(" ");
    assert_eq!(
        reply.event_names().join(" ").replace("response.", ""),
        format!("created in_progress {items} completed")
    );
    let mut events = reply.events();
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    assert_eq!(joined(&events, "/delta"), "Hm.On it.{\"a\": 1}{\"a\": 2}");
    assert_eq!(without_ids(events.pop().unwrap()["response"]["output"].take()), output);
}

#[tokio::test]
async fn items_become_turns() {
    let server = Setup::saying("").start().await;
    let image = json!({"type": "input_image", "image_url": format!("data:image/gif;base64,{PIXEL}")});
    let input = json!([
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "c1", "name": "add", "arguments": "{\"a\":1}"},
        {"type": "function_call_output", "call_id": "c1", "output": "2"},
        {"role": "user", "content": [image]},
    ]);
    server.post(PATH, json!({"input": input, "instructions": "Rules"})).await.json();
    let expected = format!("<|start|>system\nRules<|end|>{HISTORY}<|start|>user\n{SLOTS}<|end|><|start|>assistant\n");
    assert_eq!(server.last_prompt(), expected);
}

#[tokio::test]
async fn limits_formats_and_forced_calls_are_honoured() {
    let server = Setup::saying("Hello").start().await;
    let cut = server.post(PATH, json!({"input": "Hi", "max_output_tokens": 2})).await.json();
    assert_eq!(
        (&cut["status"], &cut["incomplete_details"]["reason"]),
        (&json!("incomplete"), &json!("max_output_tokens"))
    );
    assert_eq!(cut["output"][0]["content"][0]["text"], "He");

    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 7}});
    let typed = server.post(PATH, json!({"input": "Hi", "text": {"format": format}})).await.json();
    assert_eq!(typed["output"][0]["content"][0]["text"].as_str().unwrap().trim(), "7");

    let forced = agent_request(json!({"reasoning": null, "tool_choice": {"type": "function", "name": "neg"}}));
    assert_eq!(server.post(PATH, forced).await.json()["output"][0]["namespace"], "math");
}

#[tokio::test]
async fn state_other_than_responses_is_refused() {
    let server = Setup::saying("").start().await;
    for (fields, param) in
        [(json!({"conversation": "conv_1"}), "conversation"), (json!({"background": true}), "background")]
    {
        assert_eq!(server.post(PATH, merged(json!({"input": "Hi"}), fields)).await.error(400)["param"], param);
    }
}
