use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::harness::Setup;

/// A GIF of one pixel.
pub const PIXEL: &str = "R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs=";
/// What the tiny checkpoint makes of any image.
pub const SLOTS: &str = "<fake_token_around_image><global-img><image><image><image><image><fake_token_around_image>";

fn showing(urls: &[&str]) -> Value {
    let text = |text| json!({"type": "text", "text": text});
    let images = urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
    let content: Vec<_> = [text("A")].into_iter().chain(images).chain([text("B")]).collect();
    json!({"messages": [{"role": "user", "content": content}]})
}

/// A host of images, and its count of connections.
async fn image_host() -> (SocketAddr, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    tokio::spawn(async move {
        let mut held = Vec::new();
        while let Ok((mut socket, _)) = listener.accept().await {
            counter.fetch_add(1, Ordering::SeqCst);
            let mut request = [0; 1024];
            let length = socket.read(&mut request).await.unwrap();
            let pixel = tailrace_prompt::decode_base64(PIXEL).unwrap();
            let (head, body) = match str::from_utf8(&request[..length]).unwrap().split(' ').nth(1).unwrap() {
                "/pixel" => (format!("200 OK\r\nContent-Length: {}", pixel.len()), pixel),
                "/moved" => ("302 Found\r\nLocation: /pixel".into(), Vec::new()),
                "/loop" => ("302 Found\r\nLocation: /loop".into(), Vec::new()),
                "/huge" => ("200 OK\r\nContent-Length: 1001".into(), Vec::new()),
                "/endless" => ("200 OK".into(), vec![0; 1001]),
                "/slow" => ("200 OK".into(), Vec::new()),
                _ => ("404 Not Found".into(), Vec::new()),
            };
            let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n");
            socket.write_all(&[head.as_bytes(), &body].concat()).await.unwrap();
            held.push(socket);
        }
    });
    (address, count)
}

#[tokio::test]
async fn inline_and_fetched_images_stay_in_their_places() {
    let (host, _) = image_host().await;
    let server = Setup::saying("ok").with(|setup| setup.generator.allow_private_image_urls = true).start().await;
    server.chat(showing(&[&format!("data:image/png;base64,{PIXEL}"), &format!("http://{host}/moved")])).await.json();
    assert_eq!(server.last_prompt(), format!("<|start|>user\nA{SLOTS}{SLOTS}B<|end|><|start|>assistant\n"));
}

#[tokio::test]
async fn private_addresses_are_refused_without_a_connection() {
    let (host, connections) = image_host().await;
    let server = Setup::saying("ok").start().await;
    for name in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"] {
        let error = server.chat(showing(&[&format!("http://{name}:{}/pixel", host.port())])).await.error(400);
        assert_eq!(error["param"], "messages[0].content[1].image_url.url");
        assert!(error["message"].as_str().unwrap().contains("private address"), "{error}");
    }
    assert_eq!(connections.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn an_image_that_cannot_be_had_says_why() {
    let (host, _) = image_host().await;
    let start = |timeout| {
        let setup = Setup::saying("ok").with(|setup| setup.generator.allow_private_image_urls = true);
        setup.with(|setup| setup.generator.image_timeout = timeout).start()
    };
    let patient = start(Duration::from_secs(60)).await;
    let hasty = start(Duration::from_millis(200)).await;
    for (server, url, cause) in [
        (&patient, format!("http://{host}/absent"), "404"),
        (&patient, format!("http://{host}/loop"), "redirects more than 5"),
        (&patient, format!("http://{host}/huge"), "limit of 1000 bytes"),
        (&patient, format!("http://{host}/endless"), "limit of 1000 bytes"),
        (&patient, format!("ftp://{host}/pixel"), "http(s) URL"),
        (&patient, "photo.png".into(), "http(s) URL"),
        (&patient, "data:image/png;base64,!!!".into(), "base64"),
        (&patient, "data:image/png;base64,AAAA".into(), "image 1"),
        (&hasty, format!("http://{host}/slow"), "limit of 200ms"),
    ] {
        let error = server.chat(showing(&[&url])).await.error(400);
        assert!(error["message"].as_str().unwrap().contains(cause), "{url}: {error}");
    }
}

#[tokio::test]
async fn too_many_images_or_a_text_model_fetch_nothing() {
    let (host, connections) = image_host().await;
    let url = format!("http://{host}/pixel");
    for (takes_images, count, cause) in [(true, 5, "max_images is 4"), (false, 1, "takes no images")] {
        let setup = Setup::saying("ok").with(|setup| setup.generator.allow_private_image_urls = true);
        let server = setup.with(|setup| setup.runner.info.takes_images = takes_images).start().await;
        let error = server.chat(showing(&vec![url.as_str(); count])).await.error(400);
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    assert_eq!(connections.load(Ordering::SeqCst), 0);
}
