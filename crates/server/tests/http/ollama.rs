//! Ollama's API.

use reqwest::Method;
use serde_json::{Value, json};
use tailrace_engine::testing::Next;

use crate::{
    harness::{Reply, Server, Setup, hi, joined, merged, say},
    images::{PIXEL, SLOTS},
    tools::{AGENT, HISTORY, schema},
};

const CHAT: &str = "/api/chat";
const GENERATE: &str = "/api/generate";

#[track_caller]
fn lines(reply: &Reply) -> Vec<Value> {
    assert_eq!((reply.status, reply.headers["content-type"].to_str().unwrap()), (200, "application/x-ndjson"));
    assert!(reply.text.ends_with('\n'));
    reply.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Checks the status and Ollama's error shape, and returns the message.
#[track_caller]
pub fn error(reply: &Reply, status: u16) -> String {
    assert_eq!(reply.status, status, "{}", reply.text);
    serde_json::from_str::<Value>(&reply.text).unwrap()["error"].as_str().unwrap().into()
}

async fn whole(server: &Server, path: &str, body: Value) -> Value {
    server.post(path, merged(json!({"stream": false}), body)).await.json()
}

fn agent(fields: Value) -> Value {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    hi(merged(json!({"tools": [tool("add"), tool("math__neg")], "think": true}), fields))
}

fn functions(replies: &[Value]) -> Value {
    let calls = replies.iter().filter_map(|reply| reply["message"]["tool_calls"].as_array()).flatten();
    calls.map(|call| call["function"].clone()).collect()
}

#[tokio::test]
async fn thinking_text_and_calls_are_the_same_streamed_or_whole() {
    let server = Setup::saying(AGENT).start().await;
    let streamed = lines(&server.post(CHAT, agent(json!({}))).await);
    let calls = json!([
        {"index": 0, "name": "add", "arguments": {"a": 1}},
        {"index": 1, "name": "math__neg", "arguments": {"a": 2}},
    ]);
    assert!(streamed.len() > 5);
    for replies in [streamed, vec![whole(&server, CHAT, agent(json!({}))).await]] {
        assert_eq!([joined(&replies, "/message/thinking"), joined(&replies, "/message/content")], ["Hm.", "On it."]);
        assert_eq!(functions(&replies), calls);
        let (last, others) = replies.split_last().unwrap();
        assert!(others.iter().all(|line| line["done"] == false && line["message"]["role"] == "assistant"));
        assert_eq!(
            json!([last["model"], last["done"], last["done_reason"], last["eval_count"]]),
            json!(["tiny/bytes:latest", true, "stop", AGENT.len() + 1])
        );
        let [total, parts @ ..] =
            ["total", "load", "prompt_eval", "eval"].map(|name| last[format!("{name}_duration")].as_u64().unwrap());
        assert!(parts.iter().all(|&part| part > 0) && total.abs_diff(parts.iter().sum()) < 3);
    }

    let cut = whole(&server, CHAT, agent(json!({"options": {"num_predict": AGENT.len() - 18}}))).await;
    assert_eq!((&cut["done_reason"], functions(std::slice::from_ref(&cut))), (&json!("length"), json!([calls[0]])));
}

#[tokio::test]
async fn messages_become_turns() {
    let server = Setup::saying("").start().await;
    let call = json!({"function": {"name": "add", "arguments": {"a": 1}}});
    let messages = json!([
        {"role": "User", "content": "Hi", "images": []},
        {"role": "assistant", "content": "On it.", "thinking": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_name": "add"},
        {"role": "user", "content": "This?", "images": [PIXEL]},
        {"role": "assistant", "content": "It is"},
    ]);
    whole(&server, CHAT, json!({"messages": messages})).await;
    assert_eq!(server.last_prompt(), format!("{HISTORY}<|start|>user\n{SLOTS}This?<|end|><|start|>assistant\nIt is"));

    let placeholder = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}]);
    whole(&server, CHAT, json!({"messages": placeholder, "think": false})).await;
    assert_eq!(server.last_prompt(), "<|start|>user\nHi<|end|><|start|>assistant\n");

    let long =
        json!([{"role": "user", "content": "a".repeat(2000)}, {"role": "assistant", "content": "b"}, placeholder[0]]);
    assert_eq!(whole(&server, CHAT, json!({"messages": long})).await["prompt_eval_count"], 20);
    let refused = server.post(CHAT, json!({"messages": long, "truncate": false})).await;
    assert!(error(&refused, 400).contains("maximum context length"));
}

#[tokio::test]
async fn options_and_formats_are_honoured() {
    let server = Setup::saying("Hello there").start().await;
    let options = json!({"temperature": 0.25, "top_k": 7.0, "repeat_penalty": 1.5, "seed": 3, "stop": [" th"],
        "num_predict": -2, "num_ctx": 8, "num_gpu": 1, "mirostat": 0, "typical_p": 1});
    let reply = whole(&server, CHAT, hi(json!({"options": options, "format": "", "keep_alive": "5m"}))).await;
    assert_eq!(reply["message"], json!({"role": "assistant", "content": "Hello"}));
    let sampling = server.take_samplings().remove(0);
    assert_eq!((sampling.temperature, sampling.top_k, sampling.repetition_penalty, sampling.seed), (0.25, 7, 1.5, 3));

    let typed = whole(&server, GENERATE, json!({"prompt": "Hi", "format": {"const": 7}})).await;
    assert_eq!(typed["response"].as_str().unwrap().trim(), "7");
    let loose = whole(&server, CHAT, hi(json!({"format": "json", "options": {"num_predict": 9}}))).await;
    assert!(loose["message"]["content"].as_str().unwrap().trim_start().starts_with('{'));
    let scored = whole(&server, CHAT, hi(json!({"logprobs": true, "top_logprobs": 2}))).await;
    assert_eq!(joined(scored["logprobs"].as_array().unwrap(), "/token"), "Hello there");
}

#[tokio::test]
async fn a_prompt_is_a_chat_with_a_context_or_raw_or_a_middle() {
    let server = Setup::saying("Né").start().await;
    let first = lines(&server.post(GENERATE, json!({"prompt": "Hi 🙂", "system": "Rules"})).await);
    assert_eq!(joined(&first, "/response"), "Né");
    let context = &first.last().unwrap()["context"];
    whole(&server, GENERATE, json!({"prompt": "More", "context": context, "images": [PIXEL]})).await;
    assert_eq!(
        server.last_prompt(),
        format!(
            "<|start|>system\nRules<|end|><|start|>user\nHi 🙂<|end|><|start|>assistant\nNé<|end|>\
             <|start|>user\n{SLOTS}More<|end|><|start|>assistant\n"
        )
    );
    for (fields, prompt) in [
        (json!({"raw": true}), "a"),
        (json!({"template": "{{ .Prompt }}"}), "a"),
        (json!({"suffix": "b", "system": "Rules"}), "<fim_prefix>a<fim_suffix>b<fim_middle>"),
    ] {
        let reply = whole(&server, GENERATE, merged(json!({"prompt": "a"}), fields)).await;
        assert_eq!((server.last_prompt().as_str(), &reply["context"]), (prompt, &Value::Null));
    }
}

#[tokio::test]
async fn the_models_are_listed_shown_and_loaded_under_their_tagged_names() {
    let server = Setup::saying("").start().await;
    for path in ["/api/tags", "/api/ps"] {
        let model = server.get(path).await.json()["models"][0].take();
        assert_eq!(json!([model["name"], model["model"]]), json!(["tiny/bytes:latest", "tiny/bytes:latest"]));
        assert_eq!(model["digest"].as_str().unwrap().len(), 64);
    }
    let shown = server.post("/api/show", json!({"name": "tiny/bytes:latest"})).await.json();
    assert_eq!(shown["capabilities"], json!(["completion", "tools", "vision", "thinking", "insert"]));
    let family = shown["model_info"]["general.architecture"].as_str().unwrap();
    assert_eq!(shown["model_info"][format!("{family}.context_length")], 1024);
    assert_eq!(server.post("/api/pull", json!({"model": "tiny/bytes:latest"})).await.json()["status"], "success");

    let loaded = server.post(CHAT, json!({"model": "tiny/bytes", "messages": []})).await.json();
    assert_eq!(json!([loaded["model"], loaded["done"], loaded["done_reason"]]), json!(["tiny/bytes", true, "load"]));
    for keep_alive in [json!(0), json!("0"), json!("0s")] {
        assert_eq!(server.post(GENERATE, json!({"keep_alive": keep_alive})).await.json()["done_reason"], "unload");
    }
}

#[tokio::test]
async fn refusals_and_failures_have_ollamas_shape() {
    let server = Setup::saying("").start().await;
    for (path, body, status, words) in [
        (CHAT, hi(json!({"options": {"top_p": 7}})), 400, "top_p"),
        (CHAT, hi(json!({"options": {"typical_p": 0.5}})), 400, "typical_p"),
        (CHAT, hi(json!({"format": "yaml"})), 400, "format"),
        (CHAT, hi(json!({"think": "hard"})), 400, "think"),
        (CHAT, json!({"messages": [{"role": "robot"}]}), 400, "messages[0].role"),
        (CHAT, json!({"messages": [{"role": "user", "images": ["!"]}]}), 400, "messages[0].images[0]"),
        (GENERATE, json!({"prompt": "a", "context": [1, 2]}), 400, "context"),
        (GENERATE, json!({"prompt": "a", "raw": true, "system": "s"}), 400, "system"),
        (GENERATE, json!({"prompt": "a", "template": "{{ .System }}"}), 400, "template"),
        ("/api/pull", json!({"model": "llama3"}), 404, "--add-model"),
        ("/api/create", json!({}), 400, "--add-model"),
        ("/api/other", json!({}), 404, "no route"),
        ("/api/tags", json!({}), 405, "POST"),
    ] {
        let message = error(&server.post(path, body).await, status);
        assert!(message.contains(words), "{message}");
    }
    let foreign = server.request(Method::GET, "/api/tags").header("origin", "https://example.com");
    error(&Reply::to(foreign).await, 403);
    let keyed = Setup::saying("").with(|setup| setup.server.api_key = Some("sesame".into())).start().await;
    error(&keyed.get("/api/version").await, 401);

    let failing = Setup::scripted(|row| if row.generated.len() < 2 { say("abc", row) } else { Next::Nothing });
    let streamed = lines(&failing.start().await.post(CHAT, hi(json!({}))).await);
    assert_eq!(joined(&streamed, "/message/content"), "ab");
    assert!(streamed.last().unwrap()["error"].is_string());
}
