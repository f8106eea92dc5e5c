//! Loading, queueing, leaving, failing and shutting down.

use std::time::Duration;

use serde_json::{Value, json};
use tailrace_engine::{
    StepError,
    testing::{Gate, Next},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::oneshot,
};

use crate::harness::{CHAT, Reply, Server, Setup, eventually, hi, joined, say};

const RUNNING: &str = "tailrace_requests_running";
const WAITING: &str = "tailrace_requests_waiting";

/// A model that never ends its turn, and never runs out of context.
fn endless() -> Setup {
    Setup::scripted(|_| Next::Token(97)).with(|setup| {
        setup.runner.step_time = Duration::from_millis(2);
        setup.runner.info.context_length = 1 << 19;
    })
}

/// A model that says "abc", but waits for the gate before the "b".
fn gated(gate: &Gate) -> Setup {
    let gate = gate.clone();
    Setup::scripted(move |row| if row.generated.len() == 1 { Next::Stall(gate.clone(), 98) } else { say("abc", row) })
}

async fn send_and_hold(server: &Server, fields: Value) -> TcpStream {
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    let body = hi(fields).to_string();
    let request = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    socket.write_all(request.as_bytes()).await.unwrap();
    socket
}

#[tokio::test]
async fn requests_wait_for_the_load_while_health_fails() {
    let (finish_loading, loaded) = oneshot::channel();
    let server = Setup::saying("ok").with(|setup| setup.loaded = Some(loaded)).start().await;
    assert_eq!(server.get("/health").await.error(503)["message"], "the model is still loading");
    assert_eq!(server.metric(RUNNING).await, 0.0);
    let load = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        server.get("/health").await.error(503);
        finish_loading.send(()).unwrap();
    };
    let (reply, models, ()) = tokio::join!(server.chat(json!({})), server.get("/v1/models"), load);
    assert_eq!(reply.content(), "ok");
    assert_eq!(models.json()["data"][0]["id"], "tiny/bytes");
}

#[tokio::test]
async fn a_request_that_waits_for_a_load_that_fails_is_told() {
    let (fail_loading, loaded) = oneshot::channel();
    let server = Setup::saying("ok").with(|setup| setup.loaded = Some(loaded)).start().await;
    let mut socket = send_and_hold(&server, json!({})).await;
    server.get("/health").await.error(503);
    drop(fail_loading);
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.unwrap();
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("before the model had loaded"), "{reply}");
}

#[tokio::test]
async fn many_choices_neither_fill_the_queue_nor_keep_another_request_waiting() {
    let server = endless().start().await;
    let _many = send_and_hold(&server, json!({"n": 256})).await;
    server.until_metric(RUNNING, 8.0).await;
    assert_eq!(server.chat(json!({"max_tokens": 1})).await.content(), "a");
}

#[tokio::test]
async fn a_failed_load_ends_the_server_with_its_reason() {
    let server = Setup::saying("").with(|setup| setup.loaded = Some(oneshot::channel().1)).start().await;
    assert_eq!(server.task.await.unwrap(), Err("the download failed".into()));
}

#[tokio::test]
async fn a_full_queue_is_429_and_leaving_empties_it() {
    let server =
        endless().with(|setup| (setup.runner.info.max_sequences, setup.engine.max_queue) = (1, 1)).start().await;
    for stream in [true, false] {
        let running = send_and_hold(&server, json!({"stream": stream})).await;
        server.until_metric(RUNNING, 1.0).await;
        let queued = send_and_hold(&server, json!({"stream": stream})).await;
        server.until_metric("vllm:num_requests_waiting", 1.0).await;
        assert!(server.metric("vllm:kv_cache_usage_perc").await > 0.0);

        let refused = server.chat(json!({"stream": stream})).await;
        assert_eq!(refused.error(429)["code"], "queue_full");
        assert_eq!(refused.headers["retry-after"], "1");

        drop(queued);
        server.until_metric(WAITING, 0.0).await;
        assert_eq!(server.metric("vllm:num_requests_running").await, 1.0);
        drop(running);
        server.until_metric(RUNNING, 0.0).await;
        server.until_metric("vllm:kv_cache_usage_perc", 0.0).await;
    }
}

#[tokio::test]
async fn a_silent_stream_gets_comments_with_its_progress() {
    let gate = Gate::default();
    let held = gate.clone();
    let setup = Setup::scripted(move |_| Next::Stall(held.clone(), 97));
    let server = setup.with(|setup| setup.server.progress_interval = Duration::from_millis(10)).start().await;
    let long = json!({"messages": [{"role": "user", "content": "a".repeat(282)}], "stream": true, "max_tokens": 1});
    let mut response = server.open(CHAT, long).await;
    let mut text = String::new();
    // The worker is held in the last chunk, so only a timer can be repeating the count.
    while text.lines().filter(|line| line.ends_with("/300") && *line != ": prefill 0/300").count() < 8 {
        text += str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
    }
    gate.open();
    assert_eq!(joined(&Reply::read(response).await.events(), "/choices/0/delta/content"), "a");
}

#[tokio::test]
async fn a_failure_after_the_third_token_is_told_in_every_protocol() {
    let script = |row: &tailrace_engine::SampleRow<'_>| match row.generated.len() {
        3 => Next::Fail(StepError::Failed("the kernel broke".into())),
        _ => say("abcdef", row),
    };
    let server = Setup::scripted(script).start().await;
    assert_eq!(server.chat(json!({})).await.error(500)["code"], "generation_failed");
    for (path, text) in
        [(CHAT, "/choices/0/delta/content"), ("/v1/responses", "/delta"), ("/v1/messages", "/delta/text")]
    {
        let reply = server.post(path, hi(json!({"input": "Hi", "stream": true}))).await;
        let events = reply.events();
        assert_eq!(joined(&events, text), "abc");
        assert!(events.last().unwrap()["error"]["message"].as_str().unwrap().contains("the kernel broke"), "{path}");
        assert!(!reply.text.contains("[DONE]"));
    }
    assert_eq!(server.chat(json!({"max_tokens": 2})).await.content(), "ab");
}

#[tokio::test]
async fn a_stuck_worker_fails_health_and_its_requests() {
    let gate = Gate::default();
    let server = gated(&gate).with(|setup| setup.engine.stall_timeout = Duration::from_millis(500)).start().await;
    server.chat(json!({})).await.error(503);
    assert!(server.get("/health").await.error(503)["message"].as_str().unwrap().contains("stuck"));
    gate.open();
    server.until_healthy().await;
}

#[tokio::test]
async fn a_lost_device_ends_the_server_with_an_error() {
    let server = Setup::scripted(|_| Next::Fail(StepError::DeviceLost("it fell off".into()))).start().await;
    assert!(server.chat(json!({})).await.status >= 500);
    assert!(server.task.await.unwrap().unwrap_err().contains("it fell off"));
}

#[tokio::test]
async fn shutdown_lets_a_running_stream_finish() {
    let gate = Gate::default();
    let mut server = gated(&gate).start().await;
    let response = server.open(CHAT, hi(json!({"stream": true}))).await;
    server.signal_shutdown();
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert!(!server.task.is_finished());
    gate.open();
    assert_eq!(joined(&Reply::read(response).await.events(), "/choices/0/delta/content"), "abc");
    eventually(async || server.task.is_finished()).await;
    assert_eq!(server.task.await.unwrap(), Ok(()));
}

#[tokio::test]
async fn a_stream_that_outlasts_the_drain_timeout_ends_with_an_error() {
    let mut server = endless().with(|setup| setup.server.drain_timeout = Duration::from_millis(20)).start().await;
    let response = server.open(CHAT, hi(json!({"stream": true}))).await;
    server.signal_shutdown();
    assert_eq!(Reply::read(response).await.events().last().unwrap()["error"]["code"], "unavailable");
    assert_eq!(server.task.await.unwrap(), Ok(()));
}
