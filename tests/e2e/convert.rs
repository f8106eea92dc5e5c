//! `convert`. That mlx-lm reads its output is checked by `tests/fixtures/check_convert.py`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Server, copy_of, fails_saying, model, reference, succeeds, tailrace};

fn logprobs(name: &str, folder: &str, flags: &[&str]) -> Vec<f64> {
    let prompt = &reference(name)["tokens"].as_array().unwrap()[..40].to_vec();
    let request = json!({ "prompt": prompt, "max_tokens": 1, "temperature": 0, "echo": true, "logprobs": 0 });
    let reply = Server::start(folder, flags).post("/v1/completions", &request);
    reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[test]
fn a_dense_copy_computes_exactly_what_quantising_at_start_does() {
    let parent = TempDir::new().unwrap();
    for (name, bits) in [("llama", "4"), ("mistral", "8"), ("granitemoehybrid-dense", "4"), ("qwen3_5", "4")] {
        let copy = parent.path().join("new").join(name);
        let printed = succeeds(&mut tailrace(&["convert", &model(name), copy.to_str().unwrap(), "--quantize", bits]));
        assert_eq!(printed.trim(), copy.to_str().unwrap());
        assert_eq!(logprobs(name, printed.trim(), &[]), logprobs(name, &model(name), &["--quantize", bits]), "{name}");
    }
    assert_eq!(fs::read_dir(parent.path().join("new")).unwrap().count(), 4);
    let vision = parent.path().join("new/qwen3_5");
    let image = ["--image", "tests/fixtures/images/noise-64x32.png", "--max-tokens", "1", "What?"];
    succeeds(tailrace(&["generate", "-m", vision.to_str().unwrap()]).args(image));
}

/// By the median, since rounding may flip a router.
#[test]
fn a_copy_with_experts_in_any_layout_stays_near_its_reference() {
    let parent = TempDir::new().unwrap();
    for name in ["mixtral", "granitemoe", "qwen3_vl_moe", "qwen3_next", "nemotron_h", "deepseek_v3-fp8"] {
        let copy = parent.path().join(name);
        let copy = succeeds(&mut tailrace(&["convert", &model(name), copy.to_str().unwrap(), "--quantize", "8"]));
        let expected = reference(name);
        let pairs = logprobs(name, copy.trim(), &[]).into_iter().zip(expected["logprobs"].as_array().unwrap());
        assert!(pairs.filter(|(got, wanted)| (got - wanted.as_f64().unwrap()).abs() < 0.1).count() > 20, "{name}");
    }
}

#[test]
fn nothing_is_overwritten_and_a_failure_leaves_nothing() {
    let parent = TempDir::new().unwrap();
    let output = parent.path().join("copy");
    let convert = |source: &str| tailrace(&["convert", source, output.to_str().unwrap()]);
    fails_saying(&mut convert(&model("llama-mlx")), &["quantised already"]);
    fails_saying(&mut convert("tests/fixtures/gguf/models/llama"), &["GGUF"]);
    // A limit on the size of files stands for a disk that fills up.
    let mut limited = std::process::Command::new("sh");
    let script = r#"trap "" XFSZ; ulimit -f 48; exec "$0" convert "$1" "$2""#;
    limited.args(["-c", script, env!("CARGO_BIN_EXE_tailrace"), &model("llama")]).arg(&output);
    fails_saying(&mut limited, &["cannot save", "model.safetensors"]);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);

    fs::create_dir(&output).unwrap();
    fs::write(output.join("notes.txt"), "mine").unwrap();
    fails_saying(&mut convert(&model("llama")), &["exists already"]);
    assert_eq!(fs::read_dir(&output).unwrap().count(), 1);
}

#[test]
fn a_bare_infinity_in_the_config_is_kept() {
    let source = copy_of("granitemoehybrid");
    let config = source.path().join("config.json");
    fs::write(&config, fs::read_to_string(&config).unwrap().replacen('{', r#"{"limits": [0.0, Infinity],"#, 1))
        .unwrap();
    let copy = source.path().join("copy");
    succeeds(&mut tailrace(&["convert", source.path().to_str().unwrap(), copy.to_str().unwrap()]));
    assert!(fs::read_to_string(copy.join("config.json")).unwrap().contains(" Infinity\n"));
}
