//! The commands other than `serve`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Server, fails_saying, model, succeeds, tailrace};

#[test]
fn generate_answers_as_the_server_does() {
    let flags = ["--temperature", "0", "--dtype", "f32"];
    let generate = || {
        tailrace(&[&["generate", "-m", &model("idefics3"), "--max-tokens", "12", "What is it?"], &flags[..]].concat())
    };
    let request = json!({"messages": [{"role": "user", "content": "What is it?"}], "max_tokens": 12});
    let served = Server::start(&model("idefics3"), &flags).post("/v1/chat/completions", &request);
    let answer = succeeds(&mut generate());
    assert_eq!(answer.strip_suffix('\n').unwrap(), served["choices"][0]["message"]["content"]);
    assert_ne!(succeeds(generate().args(["--image", "tests/fixtures/images/noise-64x32.png"])), answer);
    fails_saying(generate().args(["--image", "absent.png"]), &["absent.png"]);
}

#[test]
fn bench_needs_only_a_config() {
    let folder = TempDir::new().unwrap();
    let config = folder.path().join("config.json");
    let graph = folder.path().join("step.dot");
    fs::copy(model("granitemoehybrid") + "/config.json", &config).unwrap();
    let flags = ["--random-weights", "--quantize", "4", "--prompt-tokens", "20", "--generate-tokens", "6"];
    let bench = || tailrace(&[&["bench", "-m", config.to_str().unwrap()], &flags[..]].concat());

    let rows = succeeds(bench().args(["--streams", "1,3", "--drafts", "3", "--json"]));
    let rows: Vec<Value> = rows.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.iter().map(|row| row["streams"].clone()).collect::<Vec<_>>(), [1, 3]);
    assert!(rows.iter().all(|row| row["decode_tokens_per_s"].as_f64().unwrap() > 0.0));

    let profile = succeeds(bench().args(["--profile", "--dot", graph.to_str().unwrap()]));
    assert!(["build", "encode", "device", "wait"].iter().all(|phase| profile.contains(phase)), "{profile}");
    let nodes = fs::read_to_string(graph).unwrap().matches("[label=").count();
    assert!(nodes > 10 && profile.contains(&format!("{nodes} nodes")), "{profile}");
}

#[test]
fn check_passes_on_sound_checkpoints_and_fails_on_a_spoiled_one() {
    for name in ["idefics3", "qwen3_5_moe"] {
        let table = succeeds(&mut tailrace(&["check", "-m", &model(name), "--dtype", "f32"]));
        assert_eq!(table.matches("  ok").count(), 7 + usize::from(table.contains("CUDA graph")), "{table}");
    }
    let spoiled = TempDir::new().unwrap();
    for entry in fs::read_dir(model("llama")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), spoiled.path().join(entry.file_name())).unwrap();
    }
    let mut bytes = fs::read(spoiled.path().join("model.safetensors")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..].fill(0xFF);
    fs::write(spoiled.path().join("model.safetensors"), bytes).unwrap();
    fails_saying(&mut tailrace(&["check", "-m", spoiled.path().to_str().unwrap()]), &["not numbers"]);
}
