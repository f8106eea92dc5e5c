//! A whole server, from the socket to the kernels.

use std::{io::Read, process::Command};

use serde_json::{Value, json};

use crate::harness::{Server, fails_saying, model, reference, tailrace};

const CHAT: &str = "/v1/chat/completions";

fn chat(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "max_tokens": 24, "ignore_eos": true, "seed": 7})
}

#[test]
fn echoed_scores_match_transformers() {
    let server = Server::start(&model("qwen3-mlx"), &["--dtype", "f32"]);
    let reference = reference("qwen3-mlx");
    let reply = server
        .post("/v1/completions", &json!({"prompt": reference["tokens"], "max_tokens": 0, "echo": true, "logprobs": 1}));
    let scores = &reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap()[1..];
    let expected = reference["logprobs"].as_array().unwrap();
    assert_eq!(scores.len(), expected.len());
    assert!(
        scores
            .iter()
            .zip(expected)
            .all(|(got, wanted)| (got.as_f64().unwrap() - wanted.as_f64().unwrap()).abs() < 0.01)
    );
}

#[test]
fn a_stream_joins_to_the_whole_reply_and_the_second_request_hits_the_cache() {
    let server = Server::start(&model("qwen3_5"), &["--dtype", "f32"]);
    let mut request = chat("Tell me of mills.");
    let whole = server.post(CHAT, &request);
    (request["stream"], request["stream_options"]) = (json!(true), json!({"include_usage": true}));
    let events = server.call("POST", CHAT, &request.to_string()).1;
    let chunks: Vec<Value> =
        events.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect();
    let joined: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    assert_eq!(joined, whole["choices"][0]["message"]["content"]);
    assert!(chunks.last().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 15);
}

#[test]
fn a_chat_past_the_context_is_refused_or_with_a_cap_trimmed() {
    let request = chat(&"water wheel ".repeat(600));
    let (status, refusal) = Server::start(&model("llama"), &[]).call("POST", CHAT, &request.to_string());
    assert!(status == 400 && refusal.contains("context_length_exceeded"), "{refusal}");

    let server = Server::start(&model("llama"), &["--max-kv-size", "256"]);
    let usage = &server.post(CHAT, &request)["usage"];
    let trimmed = usage["prompt_tokens_details"]["trimmed_tokens"].as_f64().unwrap();
    assert!((200.0..=257.0).contains(&(usage["total_tokens"].as_f64().unwrap() - trimmed)), "{usage}");
    assert_eq!(server.metric("trimmed_tokens_total"), trimmed);
}

#[test]
fn sigterm_lets_a_running_stream_finish() {
    let mut server = Server::start(&model("llama"), &[]);
    let request = json!({"prompt": "a", "max_tokens": 900, "ignore_eos": true, "stream": true});
    let mut socket = server.send("POST", "/v1/completions", &request.to_string());
    socket.read_exact(&mut [0; 16]).unwrap();
    assert!(Command::new("kill").arg(server.process.id().to_string()).status().unwrap().success());
    let mut rest = String::new();
    socket.read_to_string(&mut rest).unwrap();
    assert!(rest.contains(r#""finish_reason":"length""#) && rest.ends_with("data: [DONE]\n\n"));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_model_that_cannot_load_ends_the_server_with_the_reason() {
    fails_saying(
        &mut tailrace(&["serve", "--port", "0", "-m", &model("llama"), "--memory-limit", "1MiB"]),
        &["--memory-limit"],
    );
    fails_saying(&mut tailrace(&["serve", "--port", "0", "-m", "./no/such/folder"]), &["no/such/folder"]);
}

#[test]
fn a_log_that_cannot_be_written_loses_only_its_lines() {
    for closed in [true, false] {
        let (mut server, log) = Server::spawn(&mut tailrace(&["serve", &model("llama"), "--port", "0"]));
        let _unread = (!closed).then_some(log);
        // More lines than the pipe and the server's buffer hold.
        for _ in 0..3000 {
            assert_eq!(server.call("POST", "/absent", "").0, 404);
        }
        assert_eq!(server.post(CHAT, &chat("Hello"))["usage"]["completion_tokens"], 24);
        assert!(Command::new("kill").arg(server.process.id().to_string()).status().unwrap().success());
        assert!(server.process.wait().unwrap().success());
    }
}

#[test]
fn idle_connections_past_the_soft_limit_on_files_do_no_harm() {
    let script = r#"ulimit -Sn 64 && exec "$0" serve "$1" --port 0 --client-timeout 1h"#;
    let (server, _log) =
        Server::spawn(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_tailrace"), &model("llama")]));
    let _idle: Vec<_> = (0..100).map(|_| std::net::TcpStream::connect(&server.address).unwrap()).collect();
    let mut health = server.send("GET", "/health", "");
    health.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let mut status = [0; 12];
    health.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.0 200");
}
