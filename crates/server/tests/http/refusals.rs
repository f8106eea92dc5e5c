use reqwest::Method;
use serde_json::json;

use crate::harness::{CHAT, Reply, Setup};

#[tokio::test]
async fn a_bad_field_is_named_before_anything_is_queued() {
    let server = Setup::saying("ok").start().await;
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    for (fields, param) in [
        (json!({"messages": []}), "messages"),
        (json!({"messages": ["Hi"]}), "messages[0]"),
        (json!({"messages": [{"content": "Hi"}]}), "messages[0].role"),
        (json!({"messages": [{"role": "robot", "content": "Hi"}]}), "messages[0].role"),
        (user(json!(null)), "messages[0].content"),
        (user(json!(7)), "messages[0].content"),
        (user(json!([{"type": "text", "text": 7}])), "messages[0].content[0].text"),
        (user(json!([{"type": "text"}])), "messages[0].content[0].text"),
        (user(json!([{"type": "input_audio"}])), "messages[0].content[0].type"),
        (user(json!("forbidden")), "messages"),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"temperature": -0.1}), "temperature"),
        (json!({"temperature": 1e300}), "temperature"),
        (json!({"top_p": 1.5}), "top_p"),
        (json!({"top_k": -2}), "top_k"),
        (json!({"repetition_penalty": 0}), "repetition_penalty"),
        (json!({"max_tokens": 0}), "max_tokens"),
        (json!({"max_tokens": 1.5}), "max_tokens"),
        (json!({"max_completion_tokens": -2}), "max_completion_tokens"),
        (json!({"n": 0}), "n"),
        (json!({"n": 1_000_000}), "n"),
        (json!({"stop": [1]}), "stop[0]"),
        (json!({"stop": vec!["a"; 65]}), "stop"),
        (json!({"logprobs": true, "top_logprobs": 900000}), "top_logprobs"),
        (json!({"logit_bias": {"900000": 1}}), "logit_bias"),
        (json!({"logit_bias": {"word": 1}}), "logit_bias"),
        (json!({"logit_bias": {"1": 101}}), "logit_bias"),
        (json!({"stream_options": {"include_usage": "yes"}}), "stream_options.include_usage"),
        (json!({"truncation": "middle"}), "truncation"),
        (json!({"modalities": ["text", "audio"]}), "modalities"),
        (json!({"best_of": 3}), "best_of"),
        (json!({"min_tokens": 3, "max_tokens": 2}), "min_tokens"),
        (json!({"repeat_penalty": 0}), "repeat_penalty"),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema.schema"),
        (json!({"response_format": {"type": "json_object"}, "guided_regex": "a"}), "guided_regex"),
        (json!({"tools": [{"type": "function", "function": {}}]}), "tools[0].function.name"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "absent"}}}), "tool_choice"),
    ] {
        assert_eq!(server.chat(fields.clone()).await.error(400)["param"], param, "{fields}");
    }
    assert!(server.take_samplings().is_empty());
}

#[tokio::test]
async fn a_field_that_a_client_left_empty_is_absent() {
    let server = Setup::saying("ok").start().await;
    let fields =
        json!({"tool_choice": "", "reasoning_effort": "", "thinking_budget": 9, "thinking_token_budget": null});
    assert_eq!(server.chat(fields).await.content(), "ok");
    let error = server.chat(json!({"tools": {}})).await.error(400);
    assert_eq!(error["message"], "tools: invalid type: object, expected a list");
}

#[tokio::test]
async fn an_overlong_prompt_is_refused_with_both_counts_and_no_stream() {
    let server = Setup::saying("ok").start().await;
    for length in [1006, 1007, 1500] {
        let fields = json!({"messages": [{"role": "user", "content": "a".repeat(length)}], "stream": true});
        let error = server.chat(fields).await.error(400);
        assert_eq!(error["code"], "context_length_exceeded");
        let message = error["message"].as_str().unwrap();
        let start = "This model's maximum context length is 1024 tokens. However, the prompt has";
        assert!(message.starts_with(&format!("{start} {} tokens.", length + 18)), "{message}");
    }
}

#[tokio::test]
async fn memory_that_binds_first_looks_like_a_shorter_context() {
    let server = Setup::saying("ok").with(|setup| setup.runner.info.pool.full_blocks = 8).start().await;
    assert_eq!(server.get("/v1/models").await.json()["data"][0]["max_model_len"], 512);
    for length in [900, 2000] {
        let text = "a".repeat(length - 18);
        let body = json!({"messages": [{"role": "user", "content": text}], "input": text});
        let openai =
            format!("This model's maximum context length is 512 tokens. However, the prompt has {length} tokens.");
        let anthropic = format!("prompt is too long: {length} tokens > 512 maximum.");
        for (path, start) in [(CHAT, &openai), ("/v1/responses", &openai), ("/v1/messages", &anthropic)] {
            let error = server.post(path, body.clone()).await.error(400);
            let message = error["message"].as_str().unwrap();
            assert_eq!(error["code"], "context_length_exceeded");
            assert!(message.starts_with(start) && message.contains("--memory-limit"), "{message}");
        }
    }
}

#[tokio::test]
async fn max_model_len_caps_the_prompt_and_the_reply() {
    let server = Setup::saying("ok").with(|setup| setup.engine.max_model_len = Some(100)).start().await;
    assert_eq!(server.get("/v1/models").await.json()["data"][0]["max_model_len"], 100);
    assert_eq!(server.chat(json!({"ignore_eos": true})).await.json()["usage"]["total_tokens"], 100);
    let error = server.post("/v1/completions", json!({"prompt": vec![1; 100]})).await.error(400);
    assert!(error["message"].as_str().unwrap().contains("maximum context length is 100 tokens"), "{error}");
}

#[tokio::test]
async fn a_token_that_the_model_lacks_is_refused_before_the_queue() {
    let server = Setup::saying("ok").with(|setup| setup.runner.info.vocab_size -= 1).start().await;
    let error = server.post("/v1/completions", json!({"prompt": "a<fim_middle>"})).await.error(400);
    assert!(error["message"].as_str().unwrap().contains("token id 263"), "{error}");
    assert_eq!(server.metric("tailrace_prompt_tokens_total").await, 0.0);
}

#[tokio::test]
async fn a_wrong_base_url_is_told_the_right_path() {
    let server = Setup::saying("ok").start().await;
    for (path, route) in [
        ("/chat/completions", CHAT),
        ("/v1/v1/messages", "/v1/messages"),
        ("//v1/models/", "/v1/models"),
        ("/v1/health", "/health"),
        ("/responses/resp_1", "/v1/responses/{id}"),
        ("/v1/chat/completions/chat/completions", CHAT),
        ("/openai/v1/embeddings", "/v1/embeddings"),
        ("/v1/api/api/embeddings", "/api/embeddings"),
    ] {
        let error = server.post(path, json!({})).await.error(404);
        assert!(error["message"].as_str().unwrap().contains(&format!("did you mean {route}?")), "{error}");
    }
}

#[tokio::test]
async fn bodies_that_are_no_request_say_why() {
    let server = Setup::saying("ok").start().await;
    let deep = format!(r#"{{"a": {}{}}}"#, "[".repeat(64), "]".repeat(64));
    let wide = format!(r#"{{"a": [{}0]}}"#, "0,".repeat(2_000_000));
    for (body, cause) in [
        (b"".as_slice(), "not valid JSON"),
        (b"{\"messages\": [}", "line 1 column 15"),
        (b"[]", "must be a JSON object"),
        (b"{\"a\": \"\xe9\"}", "not valid UTF-8"),
        (deep.as_bytes(), "limit of 64 levels"),
        (wide.as_bytes(), "limit of 2000000 values"),
    ] {
        let error = Reply::to(server.request(Method::POST, CHAT).body(body.to_vec())).await.error(400);
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let brackets_in_text = json!({"messages": [{"role": "user", "content": "\"[{".repeat(100)}]});
    assert_eq!(server.chat(brackets_in_text).await.content(), "ok");
}

#[tokio::test]
async fn an_error_does_not_repeat_a_huge_value() {
    let server = Setup::saying("ok").start().await;
    let reply = server.chat(json!({"n": "é".repeat(100_000)})).await;
    assert_eq!(reply.error(400)["param"], "n");
    assert!(reply.text.len() < 1200 && reply.text.contains("expected an integer"));
}

#[tokio::test]
async fn wrong_routes_methods_and_sizes_have_the_same_shape() {
    let server = Setup::saying("ok").with(|setup| setup.server.max_body_bytes = 5 << 20).start().await;
    assert_eq!(server.get("/v1/nothing").await.error(404)["code"], "not_found");
    let reply = server.get(CHAT).await;
    assert_eq!(reply.error(405)["code"], "method_not_allowed");
    assert_eq!(reply.headers["allow"], "POST");
    assert_eq!(server.chat(json!({"padding": "a".repeat(4 << 20)})).await.content(), "ok");
    let error = server.chat(json!({"padding": "a".repeat(6 << 20)})).await.error(413);
    assert!(error["message"].as_str().unwrap().contains("5242880 bytes"));
}
