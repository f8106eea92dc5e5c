//! The tokenizer, templates and sampling defaults in a GGUF file.

use std::{error::Error, fs::File, path::Path};

use serde_json::{Value, json};
use tailrace_gguf::{Header, split_set, stop_tokens, tokenizer_json};

use crate::{LoadError, checkpoint::Checkpoint, text::Tokenizer};

/// A template's variable, and the key of that token's id.
const NAMED_TOKENS: [(&str, &str); 4] = [
    ("bos_token", "tokenizer.ggml.bos_token_id"),
    ("eos_token", "tokenizer.ggml.eos_token_id"),
    ("pad_token", "tokenizer.ggml.padding_token_id"),
    ("unk_token", "tokenizer.ggml.unknown_token_id"),
];

/// From any file of a split set.
pub(crate) fn open(path: &Path) -> Result<(Checkpoint, Tokenizer), LoadError> {
    let first = path.with_file_name(&split_set(&path.file_name().unwrap_or_default().to_string_lossy())[0]);
    read(&first).map_err(|error| LoadError::new(&first, format!("{error:#}")))
}

fn read(path: &Path) -> Result<(Checkpoint, Tokenizer), Box<dyn Error + Send + Sync>> {
    let file = File::open(path)?;
    let metadata = Header::read(&file, file.metadata()?.len())?.metadata;
    let value = |key: &str| metadata.0.get(key).unwrap_or(&Value::Null);
    let generation = json!({
        "eos_token_id": stop_tokens(&metadata)?,
        "temperature": value("general.sampling.temp"),
        "top_k": value("general.sampling.top_k"),
        "top_p": value("general.sampling.top_p"),
        "min_p": value("general.sampling.min_p"),
        "repetition_penalty": value("general.sampling.penalty_repeat"),
    });
    let mut settings = json!({
        "chat_template": {
            "default": value("tokenizer.chat_template"),
            "tool_use": value("tokenizer.chat_template.tool_use"),
        },
    });
    for (name, key) in NAMED_TOKENS {
        settings[name] = value(key).as_u64().map(|id| value("tokenizer.ggml.tokens")[id as usize].clone()).into();
    }
    let json = tokenizer_json(&metadata)?;
    drop(metadata);
    Ok((Checkpoint::without_files(generation, settings), Tokenizer::parse(&json)?))
}
