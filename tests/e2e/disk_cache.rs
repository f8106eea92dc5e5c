//! `--disk-cache`, across processes.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Server, copy_of, fails_saying, model, tailrace};

/// Five whole blocks, and one more token.
const PROMPT_TOKENS: u64 = 321;

/// It is given a file's bytes, and another file's.
type Damage = fn(&mut Vec<u8>, &[u8]);

fn start(model: &str, cache: &Path, flags: &[&str]) -> Server {
    Server::start(model, &[&["--dtype", "f32", "--disk-cache", cache.to_str().unwrap()], flags].concat())
}

/// The log-probabilities of a greedy reply, and how many tokens were cached.
fn ask(server: &Server, topic: u64) -> (Vec<f64>, u64) {
    let prompt = Vec::from_iter((0..PROMPT_TOKENS).map(|index| 20 + (topic + index * index) % 200));
    let body = json!({"prompt": prompt, "max_tokens": 8, "ignore_eos": true, "temperature": 0, "logprobs": 0});
    let reply = server.post("/v1/completions", &body);
    let logprobs =
        reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().iter().filter_map(Value::as_f64);
    (logprobs.collect(), reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
}

/// How many tokens were cached, for a reply that must be the `expected` one.
fn cached(server: &Server, expected: &[f64]) -> u64 {
    let (logprobs, cached) = ask(server, 0);
    assert!(logprobs.len() == 8 && logprobs.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3), "{logprobs:?}");
    cached
}

/// SIGTERM waits for the writes.
fn stop(mut server: Server) {
    assert!(Command::new("kill").arg(server.process.id().to_string()).status().unwrap().success());
    assert!(server.process.wait().unwrap().success());
}

fn fill(model: &str, cache: &Path) -> Vec<f64> {
    let server = start(model, cache, &[]);
    let (logprobs, cached) = ask(&server, 0);
    assert_eq!(cached, 0);
    stop(server);
    logprobs
}

fn files(cache: &Path) -> Vec<PathBuf> {
    fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_prefix_survives_sigkill_in_private_files() {
    for name in ["llama", "gemma3_text", "qwen3_5"] {
        let folders = TempDir::new().unwrap();
        let [complete, cache] = ["complete", "new/cache"].map(|name| folders.path().join(name));
        let expected = fill(&model(name), &complete);
        let killed = start(&model(name), &cache, &[]);
        assert_eq!(cached(&killed, &expected), 0);
        let is_written = |file: &PathBuf| cache.join(file.file_name().unwrap()).exists();
        assert!((0..600).any(|_| {
            thread::sleep(Duration::from_millis(100));
            files(&complete).iter().all(is_written)
        }));
        drop(killed);

        let server = start(&model(name), &cache, &[]);
        assert_eq!(cached(&server, &expected), PROMPT_TOKENS - 1, "{name}");
        assert_eq!(server.metric("disk_cached_tokens_total") as u64, PROMPT_TOKENS - 1);
        assert!(
            files(&cache).iter().chain([&cache]).all(|path| path.metadata().unwrap().permissions().mode() & 0o77 == 0)
        );
    }
}

#[test]
fn two_servers_share_a_folder() {
    let cache = TempDir::new().unwrap();
    let second = start(&model("llama"), cache.path(), &[]);
    let expected = fill(&model("llama"), cache.path());
    assert_eq!(cached(&second, &expected), PROMPT_TOKENS - 1);
}

#[test]
fn only_the_same_weights_in_the_same_precision_hit() {
    let cache = TempDir::new().unwrap();
    fill(&model("llama"), cache.path());
    let copy = copy_of("llama");
    let hit = |flags| ask(&start(copy.path().to_str().unwrap(), cache.path(), flags), 0).1;
    assert_eq!(
        [&["--dtype", "bf16"][..], &["--quantize", "8"], &["--kv-bits", "8"], &[]].map(hit),
        [0, 0, 0, PROMPT_TOKENS - 1]
    );

    let weights = copy.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    *bytes.iter_mut().nth_back(1003).unwrap() ^= 1;
    fs::write(weights, bytes).unwrap();
    assert_eq!(hit(&[]), 0);
}

#[test]
fn damaged_files_miss_and_are_replaced() {
    let cache = TempDir::new().unwrap();
    let expected = fill(&model("llama"), cache.path());
    let damages: [Damage; 3] =
        [|bytes, _| bytes[100] ^= 1, |bytes, _| bytes.truncate(100), |bytes, other| *bytes = other.to_vec()];
    for damage in damages {
        let files = files(cache.path());
        let contents: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
        for (index, file) in files.iter().enumerate() {
            let mut bytes = contents[index].clone();
            damage(&mut bytes, &contents[(index + 1) % files.len()]);
            fs::write(file, bytes).unwrap();
        }
        for hit in [0, PROMPT_TOKENS - 1] {
            let server = start(&model("llama"), cache.path(), &[]);
            assert_eq!(cached(&server, &expected), hit);
            stop(server);
        }
    }
}

#[test]
fn the_size_holds_and_spares_other_files_and_the_head_of_the_newest_prefix() {
    let cache = TempDir::new().unwrap();
    fill(&model("llama"), cache.path());
    let file_bytes = files(cache.path())[0].metadata().unwrap().len();
    fs::write(cache.path().join("notes.txt"), "mine").unwrap();
    let flags = ["--disk-cache-size", &(file_bytes * 7 / 2).to_string()];
    let server = start(&model("llama"), cache.path(), &flags);
    ask(&server, 1);
    stop(server);
    assert_eq!((files(cache.path()).len(), cache.path().join("notes.txt").exists()), (3 + 1, true));
    assert_eq!(ask(&start(&model("llama"), cache.path(), &flags), 1).1, 3 * 64);
}

#[test]
fn a_folder_that_cannot_be_used_fails_the_start_but_never_a_request() {
    let folder = TempDir::new().unwrap();
    let cache = folder.path().join("cache");
    let expected = fill(&model("llama"), &cache);
    let server = start(&model("llama"), &cache, &[]);
    fs::remove_dir_all(&cache).unwrap();
    fs::write(&cache, "").unwrap();
    assert_eq!([(); 2].map(|()| cached(&server, &expected)), [0, PROMPT_TOKENS - 1]);
    stop(server);
    fails_saying(tailrace(&["serve", "--port", "0", &model("llama"), "--disk-cache"]).arg(&cache), &["--disk-cache"]);
}
