use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::{CHAT, Reply, Server, Setup, hi};

async fn chat_with(server: &Server, headers: &[(&str, &str)]) -> Reply {
    let request = server.request(Method::POST, CHAT).body(hi(json!({})).to_string());
    Reply::to(headers.iter().fold(request, |request, &(name, value)| request.header(name, value))).await
}

/// Sends raw bytes, and reads until the server closes.
async fn exchange(server: &Server, request: &str) -> String {
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    let mut reply = String::new();
    socket.write_all(request.as_bytes()).await.unwrap();
    socket.read_to_string(&mut reply).await.unwrap();
    reply
}

#[tokio::test]
async fn the_key_guards_every_route_but_health() {
    let server = Setup::saying("ok").with(|setup| setup.server.api_key = Some("sesame".into())).start().await;
    for path in ["/v1/models", "/metrics", "/version", "/openapi.json", "/tokenize", "/v1/messages", "/nothing"] {
        assert_eq!(server.get(path).await.error(401)["type"], "authentication_error", "{path}");
    }
    for header in [("authorization", "Bearer sesam"), ("authorization", "Basic sesame"), ("x-api-key", "sesame2")] {
        chat_with(&server, &[header]).await.error(401);
    }
    for header in [("authorization", "Bearer sesame"), ("authorization", "bearer  sesame"), ("x-api-key", "sesame")] {
        assert_eq!(chat_with(&server, &[header]).await.content(), "ok");
    }
}

#[tokio::test]
async fn the_page_and_its_files_need_no_key() {
    let server = Setup::saying("ok").with(|setup| setup.server.api_key = Some("sesame".into())).start().await;
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/page")).unwrap().map(Result::unwrap) {
        let path = format!("/page/{}", file.file_name().display()).replace("page/index.html", "");
        let response = server.request(Method::GET, &path).send().await.unwrap();
        assert!(response.headers()["content-security-policy"].as_bytes().starts_with(b"default-src 'none';"));
        assert_eq!(response.text().await.unwrap(), std::fs::read_to_string(file.path()).unwrap());
    }
    server.get("/page/other.js").await.error(401);
}

#[tokio::test]
async fn other_sites_pages_cannot_drive_a_keyless_server() {
    let server = Setup::saying("ok").start().await;
    for (origin, host, status) in [
        ("http://localhost:80", "localhost:80", 200),
        ("http://127.0.0.1:80", "127.0.0.1:80", 200),
        ("http://[::1]:80", "[::1]:80", 200),
        ("https://site.example", "localhost:80", 403),
        ("http://localhost:3000", "localhost:80", 403),
        ("null", "localhost:80", 403),
        // A site that has pointed its own name at this machine.
        ("http://site.example:80", "site.example:80", 403),
    ] {
        let reply = chat_with(&server, &[("origin", origin), ("host", host)]).await;
        assert_eq!(reply.status, status, "{origin}");
        assert!(!reply.headers.contains_key("access-control-allow-origin"));
    }
    assert_eq!(chat_with(&server, &[("host", "some-container:80")]).await.content(), "ok");
}

#[tokio::test]
async fn listed_origins_get_cors_even_on_preflights_and_errors() {
    let origin = "https://app.example";
    for (key, status) in [(None, 200), (Some("sesame".into()), 401)] {
        let configure =
            |setup: &mut Setup| (setup.server.api_key, setup.server.cors_origins) = (key, vec![origin.into()]);
        let server = Setup::saying("ok").with(configure).start().await;
        let preflight = server.request(Method::OPTIONS, CHAT).header("origin", origin);
        let preflight = Reply::to(preflight.header("access-control-request-headers", "authorization")).await;
        assert_eq!(preflight.status, 200);
        assert_eq!(preflight.headers["access-control-allow-headers"], "authorization");

        let reply = chat_with(&server, &[("origin", origin)]).await;
        assert_eq!((reply.status, reply.headers["access-control-allow-origin"].to_str().unwrap()), (status, origin));
        let stranger = chat_with(&server, &[("origin", "https://app.example.other.example")]).await;
        assert!(stranger.status > 400 && !stranger.headers.contains_key("access-control-allow-origin"));
    }
}

#[tokio::test]
async fn slow_clients_are_cut_off() {
    let server =
        Setup::saying("ok").with(|setup| setup.server.client_timeout = Duration::from_millis(500)).start().await;
    let head = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n");
    let slow_body = format!("{head}Content-Length: 99\r\n\r\n{{");
    let (slow_head, slow_body) = tokio::join!(exchange(&server, &head), exchange(&server, &slow_body));
    assert_eq!(slow_head, "");
    assert!(slow_body.starts_with("HTTP/1.1 408") && slow_body.contains("request_timeout"), "{slow_body}");
}

#[tokio::test]
async fn a_body_of_unstated_length_is_limited_too() {
    let server = Setup::saying("ok").with(|setup| setup.server.max_body_bytes = 10).start().await;
    let chunks = "8\r\n        \r\n".repeat(2);
    let request = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}");
    assert!(exchange(&server, &request).await.starts_with("HTTP/1.1 413"));
}

#[tokio::test]
async fn a_request_keeps_its_id_only_if_it_is_plain() {
    let server = Setup::saying("ok").start().await;
    assert_eq!(chat_with(&server, &[("x-request-id", "trace-7")]).await.headers["x-request-id"], "trace-7");
    let replaced = chat_with(&server, &[("x-request-id", "a\" level=error")]).await;
    assert!(replaced.headers["x-request-id"].to_str().unwrap().starts_with("req_"));
}

#[tokio::test]
async fn logs_have_request_ids_and_no_prompts() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(log.reopen().unwrap());
    tracing::subscriber::set_global_default(subscriber.with_ansi(false).finish()).unwrap();
    let setup = Setup::saying("confidential reply").with(|setup| setup.engine.prefill_chunk_size = 20);
    let server = setup.with(|setup| setup.generator.progress_interval = Duration::ZERO).start().await;
    Reply::to(server.request(Method::GET, "/v1/absent?confidential").header("x-request-id", "logged-7")).await;
    for role in ["user", "confidential role"] {
        let body = json!({"messages": [{"role": role, "content": "confidential prompt"}]});
        Reply::to(server.request(Method::POST, CHAT).header("x-request-id", "logged-7").body(body.to_string())).await;
    }
    let text = std::fs::read_to_string(log.path()).unwrap();
    let own: String = text.lines().filter(|line| line.contains("logged-7")).collect();
    let expected = r#"received;prefill computed=20 total=37;generation finished;queue_ms=;first_token_ms=;
        tokens_per_second=;finish_reason="stop";code="invalid_value" param="messages[0].role";path="/v1/absent""#;
    for words in expected.split(';') {
        assert!(own.contains(words.trim()), "{words} is not in {own}");
    }
    assert!(!text.contains("confidential"));
}
