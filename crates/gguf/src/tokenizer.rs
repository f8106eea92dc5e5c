//! The tokenizer in a file's metadata, as the `tokenizer.json` that gives the same tokens as llama.cpp.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::Metadata;

const TOKENS: &str = "tokenizer.ggml.tokens";
/// Values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Control tokens that end a reply, whichever one the file names as its EOS.
const ENDINGS: [&str; 6] =
    ["<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<end_of_turn>"];

#[derive(Clone, Copy)]
enum Kind {
    SentencePiece,
    /// The patterns split the text in turn. With `like_llama3`, a word that is a token skips the merges, and text
    /// starts with BOS unless the file says otherwise.
    ByteLevel {
        patterns: &'static [&'static str],
        like_llama3: bool,
    },
}

impl Kind {
    fn of(metadata: &Metadata) -> Result<Self> {
        const INSTEAD: &str = "fetch the model as safetensors, with its tokenizer.json";
        match metadata.get("tokenizer.ggml.model")? {
            "llama" => return Ok(Self::SentencePiece),
            "gpt2" => {}
            other => bail!("its tokenizer {other:?} cannot be read; {INSTEAD}"),
        }
        let (patterns, like_llama3): (&[&str], bool) = match metadata.or("tokenizer.ggml.pre", "default")? {
            "gpt-2" | "granite-docling" | "olmo" | "phi-2" => (&[GPT2], false),
            "refact" | "smollm" | "starcoder" => (&[r"\p{N}", GPT2], false),
            "falcon3" | "llama-bpe" | "llama-v3" | "llama3" | "pixtral" => (&[LLAMA3], true),
            "dbrx" | "smaug-bpe" => (&[LLAMA3], false),
            "deepseek-r1-qwen" | "qwen2" => (&[QWEN2], false),
            "qwen35" => (&[QWEN35], false),
            "tekken" => (&[TEKKEN], true),
            "gpt-4o" => (&[O200K], false),
            other => bail!("its pre-tokenizer {other:?} is unknown; {INSTEAD}"),
        };
        Ok(Self::ByteLevel { patterns, like_llama3 })
    }
}

/// Refuses a kind of tokenizer that cannot be read.
pub fn check_tokenizer(metadata: &Metadata) -> Result<()> {
    Kind::of(metadata).map(drop)
}

pub fn stop_tokens(metadata: &Metadata) -> Result<Vec<usize>> {
    let named = ["eos", "eot", "eom"].map(|name| metadata.optional(&format!("tokenizer.ggml.{name}_token_id")));
    let named: Vec<Option<usize>> = named.into_iter().collect::<Result<_>>()?;
    let tokens: Vec<&str> = metadata.get(TOKENS)?;
    let endings = (0..tokens.len()).filter(|&id| ENDINGS.contains(&tokens[id]));
    Ok(named.into_iter().flatten().chain(endings).collect())
}

pub fn tokenizer_json(metadata: &Metadata) -> Result<String> {
    let kind = Kind::of(metadata)?;
    let tokens: Vec<&str> = metadata.get(TOKENS)?;
    let types: Vec<i32> = metadata.or("tokenizer.ggml.token_type", vec![NORMAL; tokens.len()])?;
    ensure!(types.len() == tokens.len(), "it has {} tokens, but {} token types", tokens.len(), types.len());
    let vocab: Map<String, Value> = tokens.iter().enumerate().map(|(id, &token)| (token.into(), id.into())).collect();
    let is_added = |&id: &usize| matches!(types[id], UNKNOWN | CONTROL | USER_DEFINED) && vocab[tokens[id]] == id;
    let added = (0..tokens.len()).filter(is_added).map(|id| {
        json!({
            "id": id, "content": tokens[id], "special": types[id] != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let added: Value = added.collect();
    let (mut file, usually_adds_bos) = match kind {
        Kind::SentencePiece => (sentence_piece(metadata, &tokens, &types)?, true),
        Kind::ByteLevel { patterns, like_llama3 } => (byte_level(metadata, patterns, like_llama3)?, like_llama3),
    };
    file["model"]["vocab"] = vocab.into();
    file["added_tokens"] = added;
    if metadata.or("tokenizer.ggml.add_bos_token", usually_adds_bos)? {
        let id: usize = metadata.get("tokenizer.ggml.bos_token_id")?;
        let text = tokens.get(id).with_context(|| format!("its BOS token {id} is outside the vocabulary"))?;
        let framed =
            json!([{ "SpecialToken": { "id": "bos", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        file["post_processor"] = json!({
            "type": "TemplateProcessing", "single": framed, "pair": framed,
            "special_tokens": { "bos": { "id": "bos", "ids": [id], "tokens": [text] } },
        });
    }
    Ok(file.to_string())
}

fn byte_level(metadata: &Metadata, patterns: &[&str], ignore_merges: bool) -> Result<Value> {
    let merges: Vec<&str> = metadata.get("tokenizer.ggml.merges")?;
    let pairs = merges.iter().map(|merge| merge.split_once(' ').with_context(|| format!("{merge:?} is not a merge")));
    let pairs: Vec<(&str, &str)> = pairs.collect::<Result<_>>()?;
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let split = |regex: &&str| json!({ "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated", "invert": false });
    let steps: Vec<Value> = patterns.iter().map(split).chain([bytes.clone()]).collect();
    Ok(json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes,
        "model": { "type": "BPE", "merges": pairs, "ignore_merges": ignore_merges },
    }))
}

/// SentencePiece joins whichever neighbours make the token with the best score. As BPE, every way to cut a token in
/// two is a merge, ranked by that score.
fn sentence_piece(metadata: &Metadata, tokens: &[&str], types: &[i32]) -> Result<Value> {
    let scores: Vec<f32> = metadata.or("tokenizer.ggml.scores", vec![0.0; tokens.len()])?;
    ensure!(scores.len() == tokens.len(), "it has {} tokens, but {} scores", tokens.len(), scores.len());
    let mut ranked: Vec<usize> = (0..tokens.len()).filter(|&id| matches!(types[id], NORMAL | USER_DEFINED)).collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let pieces: HashSet<&str> = ranked.iter().map(|&id| tokens[id]).collect();
    let cuts =
        ranked.iter().flat_map(|&id| tokens[id].char_indices().skip(1).map(move |(at, _)| tokens[id].split_at(at)));
    let merges: Vec<_> = cuts.filter(|(left, right)| pieces.contains(left) && pieces.contains(right)).collect();

    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if metadata.or("tokenizer.ggml.add_space_prefix", true)? {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let unknown = types.iter().position(|&kind| kind == UNKNOWN).map(|id| tokens[id]);
    Ok(json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown },
    }))
}
