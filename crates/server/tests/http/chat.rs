use std::collections::HashSet;

use async_compression::tokio::bufread::{BrotliEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
use reqwest::Method;
use serde_json::{Value, json};
use tailrace_engine::testing::Next;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{
    checkpoint::END,
    harness::{CHAT, CONTEXT, Reply, Setup, hi, joined, merged},
};

#[tokio::test]
async fn a_whole_reply_names_the_real_model_and_counts_tokens() {
    let server = Setup::saying("Hello").start().await;
    let reply = server.chat(json!({})).await.json();
    assert_eq!(server.last_prompt(), "<|start|>user\nHi<|end|><|start|>assistant\n");
    assert_eq!((&reply["object"], &reply["model"]), (&json!("chat.completion"), &json!("tiny/bytes")));
    let message = json!({"role": "assistant", "content": "Hello"});
    assert_eq!(reply["choices"], json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}]));
    let usage = json!({"prompt_tokens": 20, "completion_tokens": 6, "total_tokens": 26,
        "prompt_tokens_details": {"cached_tokens": 0, "cache_miss": {"reason": "cold", "at_token": 0, "message_index": 0}, "trimmed_tokens": 0, "dropped_messages": 0},
        "completion_tokens_details": {"reasoning_tokens": 0, "accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}});
    assert_eq!(reply["usage"], usage);
}

#[tokio::test]
async fn joined_deltas_equal_the_whole_reply() {
    let server = Setup::saying("a🙂b END c").start().await;
    for (fields, text, reason) in [
        (json!({}), "a🙂b END c", "stop"),
        (json!({"stop": " END"}), "a🙂b", "stop"),
        (json!({"stop": ["", " c!"]}), "a🙂b END c", "stop"),
        (json!({"stop": "END", "max_tokens": 9}), "a🙂b EN", "length"),
        (json!({"max_tokens": 3}), "a", "length"),
        (json!({"max_tokens": 1, "max_completion_tokens": 6.0}), "a🙂b", "length"),
        (json!({"stop_token_ids": [b'b']}), "a🙂", "stop"),
    ] {
        let whole = server.chat(fields.clone()).await.json();
        assert_eq!(whole["choices"][0]["message"]["content"], text, "{fields}");
        assert_eq!(whole["choices"][0]["finish_reason"], reason, "{fields}");
        let streamed = server.chat(merged(fields, json!({"stream": true}))).await;
        let events = streamed.events();
        assert_eq!(joined(&events, "/choices/0/delta/content"), text);
        assert_eq!(joined(&events, "/choices/0/delta/role"), "assistant");
        assert_eq!(joined(&events, "/choices/0/finish_reason"), reason);
        assert!(events.iter().all(|event| event["usage"].is_null() && event["id"] == events[0]["id"]));
        assert!(streamed.text.ends_with("data: [DONE]\n\n"));
    }
}

#[tokio::test]
async fn usage_comes_last_when_asked_for() {
    let server = Setup::saying("Hello").start().await;
    let fields = json!({"stream": true, "n": 2, "stop": "lo", "stream_options": {"include_usage": true}});
    let mut events = server.chat(fields).await.events();
    let last = events.pop().unwrap();
    assert_eq!(last["choices"], json!([]));
    assert_eq!((&last["usage"]["prompt_tokens"], &last["usage"]["completion_tokens"]), (&json!(20), &json!(10)));
    for index in 0..2 {
        let own: Vec<_> = events.iter().filter(|event| event["choices"][0]["index"] == index).cloned().collect();
        assert_eq!(joined(&own, "/choices/0/delta/content"), "Hel");
        assert_eq!(joined(&own, "/choices/0/delta/role"), "assistant");
    }
}

#[tokio::test]
async fn with_no_limit_a_reply_fills_the_context() {
    let server = Setup::saying("Hello").start().await;
    let reply = server.chat(json!({"max_tokens": -1, "ignore_eos": true})).await.json();
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
    assert_eq!(reply["usage"]["total_tokens"], CONTEXT);
}

#[tokio::test]
async fn sampling_comes_from_the_request_then_the_server_then_the_checkpoint() {
    let server = Setup::saying("").with(|setup| setup.generator.sampling.top_p = Some(0.25)).start().await;
    server.chat(json!({})).await.json();
    let fields = json!({"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0.5, "presence_penalty": -1,
        "frequency_penalty": 1.5, "repetition_penalty": 1.25, "logit_bias": {"7": -100}, "seed": 9});
    server.chat(fields).await.json();
    let [default, asked] = server.take_samplings().try_into().unwrap();
    assert_eq!((default.temperature, default.top_p, default.top_k), (0.5, 0.25, 20));
    let expected = tailrace_types::Sampling {
        min_p: 0.5,
        presence_penalty: -1.0,
        frequency_penalty: 1.5,
        repetition_penalty: 1.25,
        logit_bias: vec![(7, -100.0)],
        seed: 9,
        ..Default::default()
    };
    assert_eq!(asked, expected);
}

#[tokio::test]
async fn seeds_repeat_only_when_given() {
    let server = Setup::saying("").start().await;
    for (seed, distinct) in [(json!(5), 3), (json!(u64::MAX), 3), (json!(-1), 6), (Value::Null, 6)] {
        for _ in 0..2 {
            server.chat(json!({"seed": seed, "n": 3})).await.json();
        }
        assert_eq!(server.take_samplings().iter().map(|s| s.seed).collect::<HashSet<_>>().len(), distinct, "{seed}");
    }
}

#[tokio::test]
async fn logprobs_cover_every_token_streamed_or_not() {
    let server = Setup::saying("aé").start().await;
    let whole = server.chat(json!({"logprobs": true, "top_logprobs": 2})).await.json();
    let scores = whole["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let top = json!([{"token": "a", "logprob": -0.5, "bytes": [97]}, {"token": "b", "logprob": -1.5, "bytes": [98]}]);
    assert_eq!(scores[0], json!({"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": top}));
    assert_eq!(json!(scores.iter().map(|score| &score["bytes"][0]).collect::<Vec<_>>()), json!("aé".as_bytes()));

    let events = server.chat(json!({"logprobs": true, "top_logprobs": 2, "stream": true})).await.events();
    let streamed = events.iter().filter_map(|event| event["choices"][0]["logprobs"]["content"].as_array());
    assert_eq!(&streamed.flatten().cloned().collect::<Vec<_>>(), scores);
}

#[tokio::test]
async fn nulls_empty_lists_and_unknown_fields_are_absent() {
    let server = Setup::saying("ok").start().await;
    let document = server.get("/openapi.json").await.json();
    let groups = ["ChatFields", "ChatOptions", "CommonFields", "SamplingOptions"];
    let fields =
        groups.iter().flat_map(|group| document["components"]["schemas"][group]["properties"].as_object().unwrap());
    let nulls = fields.filter(|(name, _)| *name != "messages").map(|(name, _)| (name.clone(), Value::Null));
    let harmless = json!({"tools": [], "stop": [], "functions": [], "logit_bias": {}, "user": "u", "store": true,
        "modalities": ["text"], "best_of": 1, "typical_p": 1.0, "audio": null, "never_heard_of": {"a": [1]},
        "response_format": {"type": "text"}, "tool_choice": "auto", "guided_choice": [], "top_logprobs": 0});
    for fields in [Value::Object(nulls.collect()), harmless] {
        assert_eq!(server.chat(fields).await.content(), "ok");
    }
}

#[tokio::test]
async fn messages_reach_the_template_in_any_spelling() {
    let server = Setup::saying("").start().await;
    let parts = |text| json!([{"type": "text", "text": text}]);
    let messages = json!([{"role": "developer", "content": parts("Be brief")}, {"role": "user", "content": parts("Hi")},
        {"role": "assistant", "content": parts("He"), "tool_calls": null, "refusal": null}]);
    let history = "<|start|>system\nBe brief<|end|><|start|>user\nHi<|end|><|start|>assistant\nHe";
    for (fields, ending) in [
        (json!({"chat_template_kwargs": {"prefix": "So"}}), "<|end|><|start|>assistant\nSo"),
        (json!({"add_generation_prompt": false}), "<|end|>"),
        (json!({"continue_final_message": true}), ""),
    ] {
        server.post(CHAT, merged(json!({"messages": messages}), fields)).await.json();
        assert_eq!(server.last_prompt(), format!("{history}{ending}"));
    }
}

#[tokio::test]
async fn a_body_is_json_however_it_was_saved_or_labelled() {
    let server = Setup::saying("ok").start().await;
    let text = serde_json::to_string_pretty(&hi(json!({"user": "é"}))).unwrap().replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (content_type, body) in [
        ("application/x-www-form-urlencoded", text.clone().into_bytes()),
        ("text/plain", format!("\u{feff}{text}\n").into_bytes()),
        ("application/json", utf16),
    ] {
        let request = server.request(Method::POST, CHAT).header("content-type", content_type).body(body);
        assert_eq!(Reply::to(request).await.content(), "ok");
    }
}

#[tokio::test]
async fn truncation_drops_the_oldest_turns_and_says_so() {
    let server = Setup::saying("ok").start().await;
    let turn = |role, text: String| json!({"role": role, "content": text});
    let mut messages = vec![turn("system", "Rules".into())];
    for letter in ["a", "b", "c"] {
        messages.extend([turn("user", letter.repeat(400)), turn("assistant", "ok".into())]);
    }
    messages.push(turn("user", "Last".into()));
    assert_eq!(server.chat(json!({"messages": messages})).await.error(400)["code"], "context_length_exceeded");

    let usage = server.chat(json!({"messages": messages, "truncation": "auto"})).await.json()["usage"].take();
    assert!(server.last_prompt().starts_with("<|start|>system\nRules<|end|><|start|>user\nbbb"));
    assert_eq!(usage["prompt_tokens_details"]["dropped_messages"], 2);
    assert_eq!(usage["prompt_tokens_details"]["trimmed_tokens"], 407 + 14);

    let nearly_full = json!({"messages": [turn("user", "a".repeat(990))], "truncation": "auto"});
    assert_eq!(server.chat(nearly_full).await.content(), "ok");
}

#[tokio::test]
async fn cached_and_trimmed_tokens_reach_usage_and_metrics() {
    let long = |length| json!({"messages": [{"role": "user", "content": "a".repeat(length)}]});
    let server = Setup::saying("ok").with(|setup| setup.engine.max_kv_size = Some(512)).start().await;
    server.chat(long(400)).await.json();
    let cached =
        server.chat(long(400)).await.json()["usage"]["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap();
    assert!((418.0 - 64.0..418.0).contains(&cached), "{cached}");
    server.until_metric("tailrace_cached_tokens_total", cached).await;

    let usage = server.chat(long(2 * CONTEXT)).await.json()["usage"].take();
    let trimmed = usage["prompt_tokens_details"]["trimmed_tokens"].as_f64().unwrap();
    assert!(trimmed >= (2 * CONTEXT - 512 - 64) as f64, "{usage}");
    server.until_metric("tailrace_trimmed_tokens_total", trimmed).await;
}

#[tokio::test]
async fn an_empty_list_is_an_absent_option() {
    let server = Setup::saying("ok").start().await;
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": []}});
    let fields = json!({"logit_bias": [], "response_format": [], "chat_template_kwargs": [], "temperature": [],
        "tool_choice": [], "stream_options": {"include_usage": []}, "structured_outputs": {"json": []}, "tools": [tool]});
    assert_eq!(server.chat(fields).await.content(), "ok");
}

#[tokio::test]
async fn other_servers_options_are_honoured() {
    let server = Setup::saying("ab END cd").start().await;
    for (fields, text) in [
        (json!({"stop": "END", "include_stop_str_in_output": true}), "ab END"),
        (json!({"stop_token_ids": [b'E'], "include_stop_str_in_output": true}), "ab E"),
        (json!({"stop": " ", "min_tokens": 3}), "ab END"),
        // Denied its end token, the script takes the lowest id.
        (json!({"min_tokens": 11}), "ab END cd\0\0"),
        (json!({"min_tokens": 11, "guided_choice": ["ab"]}), "ab"),
    ] {
        assert_eq!(server.chat(fields.clone()).await.content(), text, "{fields}");
    }
    server.chat(json!({"repeat_penalty": 1.25})).await.json();
    assert_eq!(server.take_samplings().last().unwrap().repetition_penalty, 1.25);

    let markup = Setup::scripted(|row| Next::Token([97, 260, END][row.generated.len()])).start().await;
    assert_eq!(markup.chat(json!({})).await.content(), "a");
    assert_eq!(markup.chat(json!({"skip_special_tokens": false})).await.content(), "a<global-img>");
}

#[tokio::test]
async fn a_compressed_body_is_decoded_and_then_limited() {
    let server = Setup::saying("ok").with(|setup| setup.server.max_body_bytes = 1000).start().await;
    let send = async |encoding: &str, body| {
        Reply::to(server.request(Method::POST, CHAT).header("content-encoding", encoding).body(body)).await
    };
    for (padding, status) in [(0, 200), (1000, 413)] {
        let text = hi(json!({"user": "a".repeat(padding)})).to_string();
        let encoders: [(_, Box<dyn AsyncRead + Unpin>); 4] = [
            ("gzip", Box::new(GzipEncoder::new(text.as_bytes()))),
            ("deflate", Box::new(ZlibEncoder::new(text.as_bytes()))),
            ("br", Box::new(BrotliEncoder::new(text.as_bytes()))),
            ("zstd", Box::new(ZstdEncoder::new(text.as_bytes()))),
        ];
        for (encoding, mut encoder) in encoders {
            let mut body = Vec::new();
            encoder.read_to_end(&mut body).await.unwrap();
            assert_eq!(send(encoding, body).await.status, status, "{encoding}");
        }
    }
    assert_eq!(send("gzip", b"{}".into()).await.error(400)["code"], "incomplete_body");
    assert_eq!(send("compress", b"\x1f\x9d".into()).await.error(415)["code"], "unsupported_encoding");
}
