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
const ENDINGS: [&str; 12] = [
    "<|call|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
];
/// The only added tokens that keep the white space after them in Phi-3.
const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

#[derive(Clone, Copy)]
enum Kind {
    SentencePiece,
    /// SentencePiece's spaces and bytes, with a list of merges.
    Gemma4,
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
            "gemma4" => return Ok(Self::Gemma4),
            "gpt2" => {}
            other => bail!("its tokenizer {other:?} cannot be read; {INSTEAD}"),
        }
        let (patterns, like_llama3): (&[&str], bool) = match metadata.or("tokenizer.ggml.pre", "default")? {
            "gpt-2" | "granite-docling" | "olmo" | "phi-2" => (&[GPT2], false),
            "refact" | "smollm" | "starcoder" => (&[r"\p{N}", GPT2], false),
            "falcon3" | "lfm2" | "llama-bpe" | "llama-v3" | "llama3" | "pixtral" => (&[LLAMA3], true),
            "dbrx" | "glm4" | "smaug-bpe" => (&[LLAMA3], false),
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
    // In Harmony, `<|end|>` closes a message that the reply goes on after.
    let is_harmony = tokens.contains(&"<|return|>") && tokens.contains(&"<|call|>");
    let ends_reply = |&id: &usize| !is_harmony || tokens.get(id) != Some(&"<|end|>");
    Ok(named.into_iter().flatten().chain(endings).filter(ends_reply).collect())
}

pub fn tokenizer_json(metadata: &Metadata) -> Result<String> {
    let kind = Kind::of(metadata)?;
    let tokens: Vec<&str> = metadata.get(TOKENS)?;
    let types: Vec<i32> = metadata.or("tokenizer.ggml.token_type", vec![NORMAL; tokens.len()])?;
    ensure!(types.len() == tokens.len(), "it has {} tokens, but {} token types", tokens.len(), types.len());
    let vocab: Map<String, Value> = tokens.iter().enumerate().map(|(id, &token)| (token.into(), id.into())).collect();
    let is_added = |&id: &usize| matches!(types[id], UNKNOWN | CONTROL | USER_DEFINED) && vocab[tokens[id]] == id;
    let is_phi3 = matches!(kind, Kind::SentencePiece) && metadata.or("general.architecture", "")? == "phi3";
    let added = (0..tokens.len()).filter(is_added).map(|id| {
        let strips = is_phi3 && !PHI3_UNSTRIPPED.contains(&tokens[id]);
        json!({
            "id": id, "content": tokens[id], "special": types[id] != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": strips, "normalized": false,
        })
    });
    let added: Value = added.collect();
    let unknown = types.iter().position(|&kind| kind == UNKNOWN).map(|id| tokens[id]);
    let (mut file, usually_adds_bos) = match kind {
        Kind::SentencePiece => {
            let merges = merges_by_score(metadata, &tokens, &types)?;
            (with_byte_fallback(&merges, metadata.or("tokenizer.ggml.add_space_prefix", true)?, unknown), true)
        }
        Kind::Gemma4 => (with_byte_fallback(&listed_merges(metadata)?, false, unknown), true),
        Kind::ByteLevel { patterns, like_llama3 } => (byte_level(metadata, patterns, like_llama3)?, like_llama3),
    };
    file["model"]["vocab"] = vocab.into();
    file["added_tokens"] = added;
    // Early Gemma 4 files wrongly say that they have none.
    if metadata.or("tokenizer.ggml.add_bos_token", usually_adds_bos)? || matches!(kind, Kind::Gemma4) {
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

fn listed_merges(metadata: &Metadata) -> Result<Vec<(&str, &str)>> {
    let merges: Vec<&str> = metadata.get("tokenizer.ggml.merges")?;
    merges.iter().map(|merge| merge.split_once(' ').with_context(|| format!("{merge:?} is not a merge"))).collect()
}

fn byte_level(metadata: &Metadata, patterns: &[&str], ignore_merges: bool) -> Result<Value> {
    let pairs = listed_merges(metadata)?;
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
fn merges_by_score<'a>(metadata: &Metadata, tokens: &[&'a str], types: &[i32]) -> Result<Vec<(&'a str, &'a str)>> {
    let scores: Vec<f32> = metadata.or("tokenizer.ggml.scores", vec![0.0; tokens.len()])?;
    ensure!(scores.len() == tokens.len(), "it has {} tokens, but {} scores", tokens.len(), scores.len());
    let mut ranked: Vec<usize> = (0..tokens.len()).filter(|&id| matches!(types[id], NORMAL | USER_DEFINED)).collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let pieces: HashSet<&str> = ranked.iter().map(|&id| tokens[id]).collect();
    let cuts =
        ranked.iter().flat_map(|&id| tokens[id].char_indices().skip(1).map(move |(at, _)| tokens[id].split_at(at)));
    Ok(cuts.filter(|(left, right)| pieces.contains(left) && pieces.contains(right)).collect())
}

fn with_byte_fallback(merges: &[(&str, &str)], adds_space: bool, unknown: Option<&str>) -> Value {
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if adds_space {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_harmony_reply_goes_on_after_a_message_ends() {
        let stops = |tokens: &[&str]| stop_tokens(&Metadata(Map::from_iter([(TOKENS.into(), tokens.into())]))).unwrap();
        assert_eq!(stops(&["a", "<|end|>", "<|return|>", "<|call|>"]), [2, 3]);
        assert_eq!(stops(&["a", "<|end|>"]), [1]);
    }
}
