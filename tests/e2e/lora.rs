//! `--lora`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Server, fails_saying, model, reference, succeeds, tailrace};

fn adapter(name: &str) -> String {
    format!("{}/tests/fixtures/adapters/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn reference_of(name: &str) -> Value {
    serde_json::from_slice(&fs::read(adapter(name) + "/reference.json").unwrap()).unwrap()
}

fn assert_answers_as(server: &Server, name: &str, reference: &Value) {
    let prompt = &reference["tokens"].as_array().unwrap()[..40];
    let request = json!({ "model": name, "prompt": prompt, "max_tokens": 0, "echo": true, "logprobs": 0 });
    let reply = server.post("/v1/completions", &request);
    assert_eq!(reply["model"], name);
    for place in 0..39 {
        let got = reply["choices"][0]["logprobs"]["token_logprobs"][place + 1].as_f64().unwrap();
        assert!((got - reference["logprobs"][place].as_f64().unwrap()).abs() < 0.01, "{name}, token {place}");
    }
}

#[test]
fn a_requests_model_chooses_an_adapter_of_its_own_base() {
    let folder = TempDir::new().unwrap();
    let config = folder.path().join("config.toml");
    let table = format!("name = 'qwen'\nmodel = '{}'\nlora = ['c={}']", model("qwen3-mlx"), adapter("mlx-qwen3-dora"));
    let absent = format!("name = 'broken'\nmodel = '{}'\nlora = ['d=absent']", model("qwen3"));
    fs::write(&config, format!("dtype = 'f32'\n[[models]]\n{table}\n[[models]]\n{absent}")).unwrap();
    let named = format!("a={}", adapter("llama"));
    let unnamed = adapter("llama-dora/");
    let flags =
        ["--served-model-name", "base", "--lora", &named, "--lora", &unnamed, "--config", config.to_str().unwrap()];
    let server = Server::start(&model("llama"), &flags);

    let listed: Value = serde_json::from_str(&server.call("GET", "/v1/models", "").1).unwrap();
    let parents: Value = listed["data"].as_array().unwrap().iter().map(|it| json!([it["id"], it["parent"]])).collect();
    let expected = [("a", "base"), ("llama-dora", "base"), ("c", "qwen")];
    assert!(expected.iter().all(|pair| parents.as_array().unwrap().contains(&json!(pair))), "{parents}");
    assert_answers_as(&server, "a", &reference_of("llama"));
    assert_answers_as(&server, "llama-dora", &reference_of("llama-dora"));
    assert_answers_as(&server, "c", &reference_of("mlx-qwen3-dora"));
    assert_answers_as(&server, "base", &reference("llama"));
    // Not the default model's answer, which would pass for the adapter's.
    let (status, reply) = server.call("POST", "/v1/completions", r#"{"model": "d", "prompt": "Hi"}"#);
    assert!(status >= 400 && reply.contains("LoRA adapter"), "{status} {reply}");
}

#[test]
fn generate_uses_its_one_adapter_and_inspect_counts_it() {
    let lora = format!("a={}", adapter("llama"));
    let flags = ["--temperature", "0", "--lora", &lora];
    let request = json!({ "model": "a", "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 8 });
    let served = Server::start(&model("llama"), &flags).post("/v1/chat/completions", &request);
    let generate =
        |flags: &[&str]| tailrace(&[&["generate", "-m", &model("llama"), "--max-tokens", "8", "Hi"], flags].concat());
    let answer = succeeds(&mut generate(&flags));
    assert_eq!(answer.strip_suffix('\n').unwrap(), served["choices"][0]["message"]["content"]);
    assert_ne!(answer, succeeds(&mut generate(&flags[..2])));
    fails_saying(generate(&flags).args(["--lora", &adapter("llama-dora")]), &["one --lora"]);

    let weights = |flags: &[&str]| {
        let plan = succeeds(tailrace(&["inspect", "-m", &model("llama"), "--json"]).args(flags));
        serde_json::from_str::<Value>(&plan).unwrap()["weights"].as_u64().unwrap()
    };
    // 10,240 values in bf16.
    assert_eq!(weights(&flags[2..]) - weights(&[]), 20_480);
}

#[test]
fn a_wrong_adapter_or_name_stops_the_start() {
    let serve = |name, flags: &[&str]| tailrace(&[&["serve", "--port", "0", "-m", &model(name)], flags].concat());
    let lora = format!("a={}", adapter("llama"));
    fails_saying(&mut serve("llama", &["--lora", "a=absent"]), &["absent", "not a folder"]);
    fails_saying(&mut serve("llama", &["--lora", &model("llama")]), &["adapter_config.json"]);
    fails_saying(&mut serve("llama", &["--lora", "=x"]), &["NAME=DIR"]);
    fails_saying(&mut serve("llama", &["--lora", &lora, "--lora", &lora]), &["named a"]);
    fails_saying(&mut serve("llama", &["--lora", &lora, "--served-model-name", "a"]), &["named a"]);
    fails_saying(&mut serve("qwen3", &["--lora", &lora, "--task", "embed"]), &["--lora", "embedders"]);
    fails_saying(&mut serve("phi3", &["--lora", &lora]), &["another model"]);
}
