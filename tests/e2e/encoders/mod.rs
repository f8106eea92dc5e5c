//! Embedding and reranking, against what sentence-transformers gave for the same checkpoints.

mod loading;
mod parity;
mod requests;

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::harness::Server;

pub fn encoder(name: &str) -> String {
    format!("{}/tests/fixtures/encoders/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn read_json(file: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

fn reference(name: &str) -> Value {
    read_json(encoder(name) + "/reference.json")
}

fn start(name: &str) -> Server {
    Server::start(&encoder(name), &["--dtype", "f32"])
}

fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().map_or_else(|| vec![value.as_f64().unwrap()], |items| items.iter().flat_map(numbers).collect())
}

/// Returns the largest difference.
#[track_caller]
fn assert_close(actual: &Value, expected: &Value, tolerance: f64, label: &str) -> f64 {
    let [actual, expected] = [actual, expected].map(numbers);
    assert_eq!(actual.len(), expected.len(), "{label}");
    let worst = actual.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    assert!(worst <= tolerance, "{label} differs by {worst}");
    worst
}

fn embeddings(server: &Server, body: &Value) -> Value {
    server.post("/v1/embeddings", body)["data"].as_array().unwrap().iter().map(|it| it["embedding"].clone()).collect()
}

/// In the documents' order.
fn logits(server: &Server, mut body: Value) -> Value {
    body["raw_scores"] = json!(true);
    let mut results = server.post("/v1/rerank", &body)["results"].as_array().unwrap().clone();
    results.sort_by_key(|result| result["index"].as_u64());
    results.iter().map(|result| result["relevance_score"].clone()).collect()
}
