//! Every family, and real checkpoints. Those download about 1.2 GB, so they run only with `--ignored`.

use std::fs;

use serde_json::{Value, json};

use super::{assert_close, embeddings, encoder, logits, read_json, reference};
use crate::harness::{Server, succeeds, tailrace};

/// Returns the largest difference.
fn check(model: &str, reference: &Value, flags: &[&str], tolerance: f64) -> f64 {
    let server = Server::start(model, flags);
    let label = format!("{model} with {flags:?}");
    if let Some(queries) = reference["queries"].as_array() {
        let body = |query| json!({"query": query, "documents": reference["documents"], "truncate": true});
        let actual = queries.iter().map(|query| logits(&server, body(query))).collect();
        return assert_close(&actual, &reference["logits"], tolerance, &label);
    }
    let card: Value = serde_json::from_str(&server.call("GET", "/v1/models", "").1).unwrap();
    assert_eq!(card["data"][0]["max_model_len"], reference["max_tokens"], "{label}");
    let mut body = json!({"input": reference["texts"], "truncate": true});
    let worst = assert_close(&embeddings(&server, &body), &reference["embeddings"], tolerance, &label);
    if let Some(expected) = reference.get("query_embeddings") {
        body["input_type"] = json!("query");
        assert_close(&embeddings(&server, &body), expected, tolerance, &label);
    }
    worst
}

fn check_each_family(flags: &[&str], tolerance: f64) {
    let entries = fs::read_dir(encoder("")).unwrap();
    let names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert!(names.len() >= 10, "fixtures are missing");
    for name in names {
        println!("{name} within {:.5}", check(&encoder(&name), &reference(&name), flags, tolerance));
    }
}

#[test]
fn each_family_in_f32() {
    check_each_family(&["--dtype", "f32"], 0.001);
}

#[test]
fn each_family_in_the_portable_form() {
    check_each_family(&["--dtype", "f32", "--ops", "portable"], 0.001);
}

#[test]
fn each_family_in_the_default_precision_and_small_batches() {
    check_each_family(&["--prefill-chunk-size", "40"], 0.05);
}

fn check_real(model: &str, default_tolerance: f64) {
    let name = model.split_once('/').unwrap().1;
    let reference = read_json(encoder(&format!("../real/{name}/reference.json")));
    succeeds(&mut tailrace(&["download", "--model", model]));
    let exact = check(model, &reference, &["--dtype", "f32"], 0.001);
    let usual = check(model, &reference, &[], default_tolerance);
    println!("{name}: within {exact:.5} in f32, and {usual:.5} by default");
}

#[test]
#[ignore = "downloads models"]
fn real_english_models() {
    check_real("sentence-transformers/all-MiniLM-L6-v2", 0.001);
    check_real("sentence-transformers/all-mpnet-base-v2", 0.001);
    check_real("intfloat/e5-small-v2", 0.001);
    check_real("cross-encoder/ms-marco-MiniLM-L6-v2", 0.02);
}

#[test]
#[ignore = "downloads a model"]
fn real_multilingual_model() {
    // Its vectors are not normalised.
    check_real("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 0.005);
}
