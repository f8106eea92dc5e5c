//! Mistral's `tekken.json`: byte sequences by rank, after a block of control tokens.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use tokenizers::{
    AddedToken, SplitDelimiterBehavior, Tokenizer,
    models::bpe::{BPE, Vocab},
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
    processors::template::TemplateProcessing,
};

use super::vocabulary::byte_alphabet;

/// How every release so far splits text into words.
pub(super) const PATTERN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The control tokens of a file that lists none.
const FIRST_CONTROLS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
pub(super) struct Tekken {
    config: Config,
    vocab: Vec<Piece>,
    special_tokens: Option<Vec<Control>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    /// With the control tokens. The file lists more pieces than the model has.
    default_vocab_size: usize,
    default_num_special_tokens: u16,
    version: String,
}

#[derive(Deserialize)]
struct Piece {
    token_bytes: String,
}

#[derive(Deserialize)]
struct Control {
    rank: u16,
    token_str: String,
}

impl Tekken {
    /// The version of the chat format.
    pub fn version(&self) -> Option<u32> {
        self.config.version.strip_prefix('v')?.parse().ok()
    }

    pub fn tokenizer(&self) -> tokenizers::Result<Tokenizer> {
        let controls = self.controls();
        let count = self.config.default_vocab_size.saturating_sub(controls.len());
        let listed = self.vocab.get(..count).ok_or("`vocab` is shorter than `default_vocab_size`")?;
        let letters: HashMap<u8, char> = byte_alphabet().into_iter().map(|(letter, byte)| (byte, letter)).collect();
        let mut pieces: Vec<String> = Vec::with_capacity(count);
        for piece in listed {
            pieces.push(BASE64_STANDARD.decode(&piece.token_bytes)?.iter().map(|byte| letters[byte]).collect());
        }
        let merges = merges(&pieces);
        let vocab: Vocab = controls.iter().cloned().chain(pieces).zip(0..).collect();
        let bos = *vocab.get("<s>").ok_or("there is no `<s>` token")?;

        let mut tokenizer = Tokenizer::new(BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build()?);
        let frame = TemplateProcessing::builder().try_single("<s> $A")?.special_tokens(vec![("<s>", bos)]).build()?;
        tokenizer.with_pre_tokenizer(Some(splitter(&self.config.pattern)?));
        tokenizer.with_post_processor(Some(frame)).with_decoder(Some(ByteLevel::default()));
        tokenizer.add_special_tokens(controls.into_iter().map(|text| AddedToken::from(text, true)))?;
        Ok(tokenizer)
    }

    fn controls(&self) -> Vec<String> {
        let named: HashMap<u16, &str> = match &self.special_tokens {
            Some(listed) => listed.iter().map(|control| (control.rank, control.token_str.as_str())).collect(),
            None => (0..).zip(FIRST_CONTROLS.split(' ')).collect(),
        };
        let text = |id| named.get(&id).map_or_else(|| format!("<SPECIAL_{id}>"), |&text| text.into());
        (0..self.config.default_num_special_tokens).map(text).collect()
    }
}

pub(super) fn splitter(pattern: &str) -> tokenizers::Result<Sequence> {
    let words = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false)?;
    Ok(Sequence::new(vec![words.into(), ByteLevel::new(false, true, false).into()]))
}

/// The file has no merges: any two neighbours join if they make a piece, and the lowest rank goes first.
fn merges(pieces: &[String]) -> Vec<(String, String)> {
    let ranks: HashMap<&str, usize> = pieces.iter().map(String::as_str).zip(0..).collect();
    let mut merges = Vec::new();
    for piece in pieces {
        let halves = piece.char_indices().skip(1).map(|(cut, _)| piece.split_at(cut));
        let ranked = halves.filter_map(|(left, right)| Some((ranks.get(left)?, ranks.get(right)?, left, right)));
        let mut pairs: Vec<_> = ranked.collect();
        pairs.sort_unstable();
        merges.extend(pairs.into_iter().map(|(.., left, right)| (left.to_owned(), right.to_owned())));
    }
    merges
}
