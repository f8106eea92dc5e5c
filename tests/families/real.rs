//! Real checkpoints against transformers. They download about 4.2 GB, so they run only with `--ignored`.

use std::{path::PathBuf, process::Command};

use tailrace_mlx::Dtype;
use tailrace_runner::Settings;

use crate::harness::{Reference, Running, assert_close, fixtures_folder, read_json, settings};

fn download(model: &str) -> PathBuf {
    let output = Command::new(env!("CARGO_BIN_EXE_tailrace")).args(["download", "--model", model]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// Each precision comes with its tolerance for text and for a resized image.
fn check(model: &str, precisions: &[(Dtype, f32, f32)]) {
    let folder = download(model);
    let name = model.split_once('/').unwrap().1;
    let reference: Reference = read_json(&fixtures_folder().join("real").join(name).join("reference.json"));
    for &(dtype, for_text, for_images) in precisions {
        let engine = Running::new(&folder, Settings { dtype: Some(dtype), threads: 2, ..settings() });
        let worst = assert_close(
            &engine.prompt_logprobs(reference.tokens.clone()).prompt_logprobs,
            &reference.logprobs,
            for_text,
            name,
        );
        println!("{name} in {dtype}: text within {worst:.4}");
        for image in &reference.images {
            let prompt = image.prompt(&folder);
            let worst =
                assert_close(&engine.prompt_logprobs(prompt).prompt_logprobs, &image.logprobs, for_images, &image.file);
            println!("{name} in {dtype}: {} within {worst:.4}", image.file);
        }
    }
}

#[test]
#[ignore = "downloads a model"]
fn smollm2() {
    check("HuggingFaceTB/SmolLM2-135M-Instruct", &[(Dtype::F32, 0.001, 0.0), (Dtype::Bf16, 0.25, 0.0)]);
}

#[test]
#[ignore = "downloads a model"]
fn smolvlm() {
    check("HuggingFaceTB/SmolVLM-256M-Instruct", &[(Dtype::F32, 0.001, 0.001), (Dtype::Bf16, 0.25, 0.25)]);
}

#[test]
#[ignore = "downloads a model"]
fn granite_moe() {
    check("ibm-granite/granite-3.1-1b-a400m-instruct", &[(Dtype::F32, 0.001, 0.0)]);
}

#[test]
#[ignore = "downloads a model"]
fn granite_4() {
    check("ibm-granite/granite-4.0-350m", &[(Dtype::F32, 0.001, 0.0)]);
}
