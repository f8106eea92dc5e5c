//! Mistral's tokenizer files, apart from what is compared with `mistral-common`.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tailrace_prompt::{LoadError, Options, Processor};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::{
    support::{encode, load},
    turns::history,
};

fn load_only(files: &[(&str, String)]) -> Result<Processor, LoadError> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    Processor::load(folder.path(), &Options::default())
}

/// Four control tokens, and then a token for each byte.
fn tekken(size: usize) -> (&'static str, String) {
    let config = json!({"pattern": ".", "default_vocab_size": size, "default_num_special_tokens": 4, "version": "v13"});
    let vocab: Value = (0..=255).map(|byte| json!({"token_bytes": BASE64_STANDARD.encode([byte])})).collect();
    let controls = ["<unk>", "<s>", "</s>", "[THINK]"].into_iter().zip(0..);
    let controls: Value = controls.map(|(text, rank)| json!({"rank": rank, "token_str": text})).collect();
    ("tekken.json", json!({"config": config, "vocab": vocab, "special_tokens": controls}).to_string())
}

#[test]
fn tekken_alone_gives_a_template_and_a_stop_token() {
    let processor = load_only(&[tekken(260)]).unwrap();
    assert_eq!(processor.encode("a", true, None).unwrap(), [1, 4 + 97]);
    assert_eq!(processor.stop_tokens(), [2]);
    let expected = "<s>[INST]#0#[/INST][THINK]hm[/THINK]#1#</s>[INST]#2#[/INST]";
    assert_eq!(processor.render(&history("utu")).unwrap(), expected);
}

#[test]
fn the_usual_files_win_over_tekken() {
    let processor = load_only(&[tekken(260), ("chat_template.jinja", "own".into())]).unwrap();
    assert_eq!(processor.chat_template(), Some("own"));
    assert_eq!(load(&[("tekken.json", tekken(260).1.into())]).vocab_size(), load(&[]).vocab_size());
}

#[test]
fn a_tekken_that_is_too_short_is_named() {
    let message = load_only(&[tekken(261)]).unwrap_err().to_string();
    assert!(message.contains("tekken.json") && message.contains("default_vocab_size"), "{message}");
}

#[test]
fn an_old_mistral_conversion_gets_tekkens_split_pattern() {
    let pieces = ["<unk>", "<s>", "</s>", "[INST]", "a", "B", "aB"];
    let vocab: Value = pieces.into_iter().zip(0..).collect();
    let model = json!({"type": "BPE", "vocab": vocab, "merges": [["a", "B"]]});
    let bytes = ByteLevel::new(false, true, true);
    let tokenizer = json!({"model": model, "pre_tokenizer": bytes, "decoder": bytes}).to_string();
    // Tekken's pattern parts words where a capital follows a small letter.
    for (family, version, tokens) in
        [("mistral3", "4.50.0", &[4, 5][..]), ("mistral3", "5.0.0", &[6]), ("nemotron_h", "4.50.0", &[6])]
    {
        let config = json!({"model_type": family, "transformers_version": version}).to_string();
        let processor = load_only(&[("tokenizer.json", tokenizer.clone()), ("config.json", config)]).unwrap();
        assert_eq!(encode(&processor, "aB"), tokens, "{family} {version}");
    }
}
