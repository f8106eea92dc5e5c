//! `cache_salt`, and the explanation of a miss.

use serde_json::{Value, json};

use crate::harness::{CHAT, Server, Setup, merged};

fn turns(texts: [&str; 3]) -> Value {
    ["user", "assistant", "user"].iter().zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect()
}

async fn miss(server: &Server, body: Value) -> Value {
    server.post(CHAT, body).await.json()["usage"]["prompt_tokens_details"]["cache_miss"].clone()
}

#[tokio::test]
async fn every_protocol_names_the_message_at_which_a_prompt_diverged() {
    for (path, field, details) in [
        (CHAT, "messages", "/usage/prompt_tokens_details"),
        ("/v1/responses", "input", "/usage/input_tokens_details"),
        ("/v1/messages", "messages", "/usage"),
    ] {
        let server = Setup::saying("ok").start().await;
        let ask = async |texts, salt: &str| {
            let reply = server.post(path, json!({field: turns(texts), "cache_salt": salt})).await.json();
            reply.pointer(details).unwrap()["cache_miss"].clone()
        };
        let cold = json!({"reason": "cold", "at_token": 0, "message_index": 0});
        assert_eq!(ask(["one", "two", "three"], "").await, cold);
        assert_eq!(ask(["one", "two", "three"], "").await, Value::Null);
        for (texts, message_index) in [(["one", "two", "thr#"], 2), (["one", "t", "x"], 1), (["#", "two", "three"], 0)]
        {
            let miss = ask(texts, "").await;
            assert_eq!(
                (&miss["reason"], &miss["message_index"]),
                (&json!("diverged"), &json!(message_index)),
                "{path}"
            );
        }
        assert_eq!(ask(["one", "two", "three"], "tenant").await, cold);
        assert_eq!(ask(["one", "two", "three"], "tenant").await, Value::Null);
    }
}

#[tokio::test]
async fn a_miss_names_the_first_token_that_differs() {
    let server = Setup::saying("ok").start().await;
    let bodies = ["three", "throw"].map(|last| json!({"messages": turns(["one", "two", last])}));
    let mut tokens = Vec::new();
    for body in &bodies {
        tokens.push(server.post("/tokenize", body.clone()).await.json()["tokens"].as_array().unwrap().clone());
    }
    let shared = tokens[0].iter().zip(&tokens[1]).take_while(|(a, b)| a == b).count();
    miss(&server, bodies[0].clone()).await;
    assert_eq!(
        miss(&server, bodies[1].clone()).await,
        json!({"reason": "diverged", "at_token": shared, "message_index": 2})
    );

    let raw = server.post("/v1/completions", json!({"prompt": "abc"})).await.json();
    assert_eq!(raw["usage"]["prompt_tokens_details"]["cache_miss"], json!({"reason": "cold", "at_token": 0}));
}

#[tokio::test]
async fn a_prefix_that_made_way_was_evicted_but_only_for_its_own_salt() {
    let server = Setup::saying("ok").with(|setup| setup.runner.info.pool.full_blocks = 2).start().await;
    let first = json!({"messages": turns(["one", "two", "three"])});
    miss(&server, first.clone()).await;
    miss(&server, json!({"messages": turns([&"x".repeat(60), "", ""]), "cache_salt": "other"})).await;
    assert_eq!(miss(&server, merged(first.clone(), json!({"cache_salt": "other"}))).await["reason"], "diverged");
    assert_eq!(miss(&server, first).await, json!({"reason": "evicted", "at_token": 0, "message_index": 0}));
}
