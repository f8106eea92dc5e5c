//! GGUF files that llama.cpp quantised, against its tokens and log-probabilities.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use tailrace_models::Checkpoint;
use tailrace_prompt::{Chat, Limit, Message, Options, Part, Processor};
use tailrace_types::TokenId;
use tempfile::TempDir;

use crate::{
    formats::{check_logprobs, check_weights},
    harness::{TOLERANCE, each_folder, fixtures_folder, read_json},
    loading::assert_refused,
};

fn path(name: &str) -> PathBuf {
    fixtures_folder().join("gguf").join(name)
}

/// Of a split set, the last.
fn file_in(folder: &Path) -> PathBuf {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().unwrap() == "gguf").max().unwrap()
}

/// A copy of a file, changed from the end of the first place where it says `landmark`.
fn patched(file: &Path, landmark: &str, patch: impl FnOnce(&mut Vec<u8>, usize)) -> (TempDir, PathBuf) {
    let mut bytes = fs::read(file).unwrap();
    let at = bytes.windows(landmark.len()).position(|window| window == landmark.as_bytes()).unwrap();
    patch(&mut bytes, at + landmark.len());
    let folder = TempDir::new().unwrap();
    let copy = folder.path().join("copy.gguf");
    fs::write(&copy, bytes).unwrap();
    (folder, copy)
}

fn with_pre_tokenizer(name: &str) -> (TempDir, PathBuf) {
    patched(&path("bpe.gguf"), "gpt-2", |bytes, end| {
        bytes.splice(end - 13..end, name.len().to_le_bytes().into_iter().chain(name.bytes()));
    })
}

#[test]
fn every_block_type_gives_the_gguf_packages_weights() {
    for folder in ["llama", "llama-k", "mixtral"].map(|name| path("models").join(name)) {
        check_weights(&file_in(&folder), &folder.join("reference.json"));
    }
}

#[test]
fn every_architecture_runs_as_in_llama_cpp() {
    each_folder(&path("models"), 25, |it| check_logprobs(&file_in(it), &it.join("reference.json"), TOLERANCE));
}

#[test]
fn every_tokenizer_gives_llama_cpps_tokens() {
    let text = fs::read_to_string(path("text.txt")).unwrap();
    for (name, expected) in read_json::<BTreeMap<String, Vec<TokenId>>>(&path("tokens.json")) {
        let (_folder, bpe) = with_pre_tokenizer(&name);
        let file = if name.starts_with("sentencepiece") { path(&format!("{name}.gguf")) } else { bpe };
        let processor = Processor::load(&file, &Options::default()).unwrap();
        if ["tekken", "gpt-4o"].contains(&name.as_str()) {
            // llama.cpp's stand-in for these two patterns cuts words at combining marks, which the publishers' do not.
            let tokens = processor.encode(text.split_once("naïve").unwrap().0, true, None).unwrap();
            assert_eq!(tokens, expected[..tokens.len()], "{name}");
        } else {
            assert_eq!(processor.encode(&text, true, None).unwrap(), expected, "{name}");
        }
        let plain = "the  mill 水车 1234\n";
        assert_eq!(processor.decode(&processor.encode(plain, true, None).unwrap(), true).unwrap(), plain, "{name}");
    }
    let (_folder, unknown) = with_pre_tokenizer("viking");
    let error = Processor::load(&unknown, &Options::default()).unwrap_err().to_string();
    assert!(error.contains("\"viking\"") && error.contains("safetensors"), "{error}");
}

#[test]
fn the_template_stop_tokens_and_sampling_come_from_the_file_and_not_its_neighbours() {
    let (folder, file) = patched(&file_in(&path("models/qwen3")), "GGUF", |_, _| {});
    fs::write(folder.path().join("chat_template.jinja"), "another model's").unwrap();
    let processor = Processor::load(&file, &Options::default()).unwrap();
    let message = Message { content: vec![Part::Text("he a".into())], ..Message::default() };
    let prepared = processor.prepare(&Chat { messages: vec![message], ..Chat::default() }, Limit::default()).unwrap();
    assert_eq!(prepared.prompt.tokens, [29, 28, 26, 0, 31]);
    assert_eq!((processor.stop_tokens(), processor.sampling_defaults().top_k), (&[30, 31][..], 7));
}

#[test]
fn the_digest_covers_metadata_and_weights_but_not_the_place() {
    let file = file_in(&path("models/qwen3"));
    let digest = |file: &Path| Checkpoint::open(file).unwrap().digest(1).unwrap();
    let of_copy = |landmark, patch: fn(&mut Vec<u8>, usize)| {
        let (_folder, copy) = patched(&file, landmark, patch);
        digest(&copy)
    };
    assert_eq!(of_copy("GGUF", |_, _| {}), digest(&file));
    assert_ne!(of_copy("rope.freq_base", |bytes, at| bytes[at + 6] ^= 1), digest(&file));
    assert_ne!(of_copy("GGUF", |bytes, _| *bytes.iter_mut().nth_back(100).unwrap() ^= 1), digest(&file));
}

#[test]
fn a_bad_file_is_refused_by_its_cause() {
    type Patch = fn(&mut Vec<u8>, usize);
    // After a matrix's name come the number of its axes, two lengths, and its type.
    let cases: [(&str, Patch, &[&str]); 10] = [
        ("ffn_up.weight", |bytes, at| bytes[at + 20] = 23, &["blk.0.ffn_up.weight", "IQ4_XS", "Q4_K_M"]),
        ("ffn_up.weight", |bytes, at| bytes[at + 20] = 200, &["unknown type 200"]),
        ("ffn_up.weight", |bytes, at| bytes[at + 4..at + 20].fill(0xe0), &["cannot have the shape"]),
        ("ffn_up.weight", |bytes, at| bytes[at + 12] = 16, &["blk.0.ffn_up.weight", "[16, 64]", "[32, 64]"]),
        ("qwen3", |bytes, at| bytes[at - 5..at].copy_from_slice(b"bloom"), &["\"bloom\"", "qwen3moe", "safetensors"]),
        ("block_count", |bytes, at| bytes[at - 1] = b'x', &["qwen3.block_count"]),
        ("GGUF", |bytes, at| bytes[at] = 1, &["version 1"]),
        ("GGUF", |bytes, at| bytes[at + 4..at + 12].fill(0xff), &["broken"]),
        ("GGUF", |bytes, _| bytes.truncate(bytes.len() - 40), &["copy.gguf", "cut short"]),
        ("GGUF", |bytes, _| *bytes = b"version https://".into(), &["LFS"]),
    ];
    for (landmark, patch, words) in cases {
        let (_folder, copy) = patched(&file_in(&path("models/qwen3")), landmark, patch);
        assert_refused(&copy, words);
    }
    let (folder, renamed) = patched(&file_in(&path("models/mixtral")), "GGUF", |_, _| {});
    assert_refused(&renamed, &["one of 2 files"]);
    let alone = folder.path().join("model-00002-of-00002.gguf");
    fs::rename(renamed, &alone).unwrap();
    assert_refused(&alone, &["model-00001-of-00002.gguf"]);
}

#[test]
fn no_corrupt_byte_in_a_header_panics() {
    let original = fs::read(file_in(&path("models/qwen35"))).unwrap();
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("corrupt.gguf");
    let mut refused = 0;
    for (at, byte) in (0..3000).step_by(3).zip([0, 0xff].into_iter().cycle()) {
        let mut bytes = original.clone();
        bytes[at] = byte;
        fs::write(&file, bytes).unwrap();
        refused += usize::from(Checkpoint::open(&file).is_err());
    }
    assert!(refused > 200, "only {refused} were refused");
}
