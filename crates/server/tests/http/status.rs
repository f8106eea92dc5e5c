use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Reply, Setup, hi};

#[tokio::test]
async fn the_server_describes_itself() {
    let server = Setup::saying("").start().await;
    let model = server.get("/v1/models").await.json()["data"][0].take();
    assert_eq!((&model["id"], &model["max_model_len"]), (&json!("tiny/bytes"), &json!(1024)));
    assert_eq!(
        json!([model["type"], model["display_name"], model["max_input_tokens"]]),
        json!(["model", "tiny/bytes", 1024])
    );
    assert_eq!(server.get("/v1/models").await.json()["has_more"], false);
    let info = server.get("/tokenizer_info").await.json();
    assert_eq!(info["eos_token"], "<|end|>");
    assert!(info["chat_template"].as_str().unwrap().contains("add_generation_prompt"));
    let count = server.post("/v1/responses/input_tokens", json!({"input": "Hi"})).await.json();
    assert_eq!(count, json!({"object": "response.input_tokens", "input_tokens": 20}));
    assert_eq!(server.get("/v1/models/tiny/bytes").await.json(), model);
    assert_eq!(
        server.get("/version").await.json(),
        json!({"version": env!("CARGO_PKG_VERSION"), "backend": "scripted"})
    );
}

#[tokio::test]
async fn text_and_chats_turn_into_tokens_and_back() {
    let server = Setup::saying("").start().await;
    let reply = server.post("/tokenize", json!({"prompt": "é<|end|>"})).await.json();
    assert_eq!(reply, json!({"tokens": [0xc3, 0xa9, 257], "count": 3, "max_model_len": 1024}));
    assert_eq!(server.post("/tokenize", json!({"prompt": "a".repeat(2000)})).await.json()["count"], 2000);

    let tokens = server.post("/tokenize", hi(json!({}))).await.json();
    assert_eq!(
        server.post("/detokenize", tokens).await.json()["prompt"],
        "<|start|>user\nHi<|end|><|start|>assistant\n"
    );
    assert_eq!(server.post("/detokenize", json!({"tokens": [900000]})).await.error(400)["param"], "tokens");
}

#[tokio::test]
async fn metrics_count_tokens_latencies_and_responses() {
    let server = Setup::saying("abc").start().await;
    server.chat(json!({})).await.json();
    server.get("/some/path").await.error(404);
    for (name, value) in [
        ("tailrace_prompt_tokens_total", 20.0),
        ("tailrace_generated_tokens_total", 4.0),
        ("tailrace_queue_time_seconds_count", 1.0),
        ("tailrace_first_token_seconds_count", 1.0),
        ("tailrace_token_gap_seconds_count", 3.0),
        ("tailrace_memory_weights_bytes", 1048576.0),
        (r#"tailrace_http_responses_total{route="/v1/chat/completions",status="200"}"#, 1.0),
        (r#"tailrace_http_responses_total{route="unmatched",status="404"}"#, 1.0),
    ] {
        server.until_metric(name, value).await;
    }
}

#[tokio::test]
async fn the_openapi_document_lists_real_routes_and_resolves() {
    let server = Setup::saying("").start().await;
    let reply = server.get("/openapi.json").await;
    let document = reply.json();
    for reference in reply.text.split(r##""$ref":"#"##).skip(1) {
        assert!(document.pointer(reference.split('"').next().unwrap()).is_some(), "{reference:.60}");
    }
    let paths = document["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 30);
    let stored = server.post("/v1/responses", json!({"input": "a"})).await.json();
    for (path, item) in paths {
        let path = &path.replace("{id}", stored["id"].as_str().unwrap());
        let method = if item["get"] == Value::Null { Method::POST } else { Method::GET };
        let body = hi(
            json!({"model": "tiny/bytes", "input": "a", "prompt": (path == "/v1/completions").then_some("a"), "tokens": [1], "input_prefix": "a"}),
        );
        // This server has no encoder.
        let status = if path.contains("embed") || path.contains("rerank") { 400 } else { 200 };
        assert_eq!(Reply::to(server.request(method, path).body(body.to_string())).await.status, status, "{path}");
    }
}
