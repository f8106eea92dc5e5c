use serde_json::json;
use tailrace_engine::testing::Next;

use crate::harness::{Setup, joined};

const PATH: &str = "/v1/completions";

#[tokio::test]
async fn prompts_are_text_or_tokens_alone_or_in_batches() {
    let server = Setup::scripted(|row| Next::Token(row.prompt[0])).start().await;
    for (prompt, texts, prompt_tokens) in [
        (json!("ax"), "aa aa", 2),
        (json!([97, 120]), "aa aa", 2),
        (json!(["ax", "b"]), "aa aa bb bb", 3),
        (json!([[97, 120], [98]]), "aa aa bb bb", 3),
    ] {
        let reply = server.post(PATH, json!({"prompt": prompt, "n": 2, "max_tokens": 2})).await.json();
        let choice = |(index, text)| json!({"index": index, "text": text, "logprobs": null, "finish_reason": "length"});
        assert_eq!(reply["choices"], json!(texts.split(' ').enumerate().map(choice).collect::<Vec<_>>()));
        assert_eq!(
            (&reply["object"], &reply["usage"]["prompt_tokens"]),
            (&json!("text_completion"), &json!(prompt_tokens))
        );
    }
}

#[tokio::test]
async fn echo_scores_the_prompt_and_then_the_reply() {
    let server = Setup::saying("x").start().await;
    let reply = server.post(PATH, json!({"prompt": "aé", "echo": true, "logprobs": 2})).await.json();
    assert_eq!(reply["choices"][0]["text"], "aéx");
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!(logprobs["tokens"], json!(["a", "bytes:\\xc3", "bytes:\\xa9", "x", "<|end|>"]));
    assert_eq!(logprobs["token_logprobs"], json!([null, -0.5, -0.5, -0.5, -0.5]));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 2, 2, 3]));
    assert_eq!(
        (&logprobs["top_logprobs"][0], &logprobs["top_logprobs"][3]),
        (&json!(null), &json!({"x": -0.5, "y": -1.5}))
    );

    let events = server.post(PATH, json!({"prompt": [97, 98], "echo": true, "stream": true})).await.events();
    assert_eq!(joined(&events, "/choices/0/text"), "abx");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
}

#[tokio::test]
async fn a_prompt_of_several_chunks_can_be_scored_without_generating() {
    let server = Setup::saying("x").start().await;
    let prompt = "abc".repeat(100);
    let reply = server.post(PATH, json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0})).await.json();
    assert_eq!(reply["choices"][0]["text"], prompt);
    assert_eq!(reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().len(), 300);
    assert_eq!(reply["usage"]["completion_tokens"], 0);
}

#[tokio::test]
async fn bad_prompts_name_their_field() {
    let server = Setup::saying("x").start().await;
    for (body, field) in [
        (json!({}), "prompt"),
        (json!({"prompt": ""}), "prompt"),
        (json!({"prompt": []}), "prompt"),
        (json!({"prompt": [1, "a"]}), "prompt"),
        (json!({"prompt": [1, -1]}), "prompt"),
        (json!({"prompt": [[1], [900000]]}), "prompt"),
        (json!({"prompt": "a".repeat(2000)}), "prompt"),
        (json!({"prompt": "a", "logprobs": 900000}), "logprobs"),
        (json!({"prompt": [1], "suffix": "b"}), "suffix"),
    ] {
        assert_eq!(server.post(PATH, body.clone()).await.error(400)["param"], field, "{body}");
    }
    assert!(server.take_samplings().is_empty());
}

#[tokio::test]
async fn the_end_token_has_a_log_probability_like_any_other() {
    let server = Setup::saying("").start().await;
    let body = json!({"prompt": [1, 2, 3, 4, 5, 6, 7], "echo": true, "logprobs": 1, "max_tokens": 1});
    let choice = server.post(PATH, body).await.json()["choices"][0].take();
    assert_eq!(choice["logprobs"]["token_logprobs"].as_array().unwrap().len(), 8);
    assert_eq!(choice["logprobs"]["tokens"][7], "<|end|>");
    assert_eq!(choice["text"].as_str().unwrap().len(), 7);
}

#[tokio::test]
async fn a_reply_too_large_to_spell_at_once_comes_whole() {
    let server = Setup::saying("").start().await;
    let body = json!({"prompt": vec!["a".repeat(1000); 8], "echo": true, "logprobs": 5, "max_tokens": 0});
    let reply = server.post(PATH, body).await;
    assert!(!reply.headers.contains_key("content-length"));
    assert_eq!(reply.headers["content-type"], "application/json");
    let last = &reply.json()["choices"][7]["logprobs"]["top_logprobs"][999];
    assert_eq!(*last, json!({"a": -0.5, "b": -1.5, "c": -2.5, "d": -3.5, "e": -4.5}));
}

#[tokio::test]
async fn a_suffix_makes_a_fill_in_the_middle_prompt() {
    let server = Setup::saying("mid").start().await;
    let reply = server.post(PATH, json!({"prompt": "a", "suffix": "z"})).await.json();
    assert_eq!(reply["choices"][0]["text"], "mid");
    assert_eq!(server.last_prompt(), "<fim_prefix>a<fim_suffix>z<fim_middle>");

    let mut body = json!({"input_prefix": "a", "prompt": "b", "input_suffix": "z", "n_predict": 2,
        "input_extra": [{"filename": "f", "text": "other"}]});
    let reply = server.post("/infill", body.clone()).await.json();
    assert_eq!(server.last_prompt(), "<fim_prefix>other\n\nab<fim_suffix>z<fim_middle>");
    assert_eq!(json!([reply["content"], reply["stop_type"], reply["tokens_predicted"]]), json!(["mi", "limit", 2]));
    body["stream"] = true.into();
    let events = server.post("/infill", body).await.events();
    assert_eq!(joined(&events, "/content"), "mi");
    assert_eq!(events.last().unwrap()["stop"], true);
}
