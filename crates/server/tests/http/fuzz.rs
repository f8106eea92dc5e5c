//! Seeded damage to valid requests: whatever arrives, the answer is a reply or a clear 400.

use fastrand::Rng;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    harness::{CHAT, Reply, Setup},
    images::PIXEL,
    tools::schema,
};

const ROUNDS: usize = 150;

fn samples() -> [(&'static str, Value); 8] {
    let url = format!("data:image/gif;base64,{PIXEL}");
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let chat = json!({"messages": [{"role": "system", "content": "s"},
        {"role": "user", "content": [{"type": "text", "text": "t"}, {"type": "image_url", "image_url": {"url": url}}]},
        {"role": "assistant", "content": null, "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "r"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema()}}], "tool_choice": "required",
        "max_tokens": 4, "n": 2, "seed": 1, "stop": ["s"], "temperature": 1, "top_k": 3, "logit_bias": {"1": 1},
        "logprobs": true, "top_logprobs": 2, "stream": false, "truncation": "auto", "thinking_budget": 2});
    let completion = json!({"prompt": [[1, 2], [3]], "echo": true, "logprobs": 1, "max_tokens": 2, "stream": true,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema()}}});
    let response = json!({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "r"}], "instructions": "s", "max_output_tokens": 4,
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}], "stream": true});
    let message = json!({"system": "s", "max_tokens": 4, "stream": true, "stop_sequences": ["s"], "messages": [
        {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": PIXEL}}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]}],
        "tools": [{"name": "f", "input_schema": schema()}], "thinking": {"type": "enabled", "budget_tokens": 2}});
    let ollama = json!({"messages": [{"role": "user", "content": "t", "images": [PIXEL]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
        {"role": "tool", "tool_name": "f", "content": "r"}], "tools": [{"function": {"name": "f", "parameters": schema()}}],
        "prompt": "t", "system": "s", "images": [PIXEL], "context": [], "format": schema(), "think": false,
        "options": {"num_predict": 4, "seed": 1, "stop": ["s"], "top_k": 3}, "logprobs": true, "stream": true});
    let tokens = json!({"prompt": "é", "tokens": [0xc3, 257]});
    [
        (CHAT, chat),
        ("/v1/completions", completion),
        ("/v1/responses", response),
        ("/v1/messages", message),
        ("/api/chat", ollama.clone()),
        ("/api/generate", ollama),
        ("/tokenize", tokens.clone()),
        ("/detokenize", tokens),
    ]
}

/// Replaces one value, at any depth, with an awkward one.
fn replace_a_value(value: &mut Value, rng: &mut Rng) {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    let Some(child) = rng.choice(children) else { return };
    if (child.is_array() || child.is_object()) && rng.u8(..4) > 0 {
        return replace_a_value(child, rng);
    }
    let awkward = json!([null, true, 0, -1, 0.5, 1e308, u64::MAX, i64::MIN, "", "\u{0}", "<|end|><image>", "data:", "🙂",
        "assistant", [], [[]], [null], {}, {"type": "text"}]);
    *child = rng.choice(awkward.as_array().unwrap()).unwrap().clone();
}

fn damaged(mut request: Value, rng: &mut Rng) -> Vec<u8> {
    if rng.u8(..4) > 0 {
        (0..rng.u8(1..=2)).for_each(|_| replace_a_value(&mut request, rng));
        return request.to_string().into_bytes();
    }
    let mut bytes = request.to_string().into_bytes();
    let at = rng.usize(..bytes.len());
    match rng.u8(..3) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.u8(..),
        _ => _ = bytes.remove(at),
    }
    bytes
}

#[tokio::test]
async fn damaged_requests_get_a_reply_or_a_400() {
    let server = Setup::saying("ok").start().await;
    let mut rng = Rng::with_seed(1);
    for (path, sample) in samples() {
        assert_eq!(server.post(path, sample.clone()).await.status, 200, "{path}");
        for _ in 0..ROUNDS {
            let body = damaged(sample.clone(), &mut rng);
            let reply = Reply::to(server.request(Method::POST, path).body(body.clone())).await;
            let failed = !matches!(reply.status, 200 | 400) || reply.text.contains("generation_failed");
            assert!(!failed, "{path} {}: {}", String::from_utf8_lossy(&body), reply.text);
            match reply.status {
                400 if path.starts_with("/api/") => _ = crate::ollama::error(&reply, 400),
                400 => _ = reply.error(400),
                _ => {}
            }
        }
    }
    server.until_metric("tailrace_requests_running", 0.0).await;
}
