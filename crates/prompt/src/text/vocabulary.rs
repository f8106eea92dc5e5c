//! The bytes that each token stands for.

use std::collections::HashMap;

use serde_json::Value;
use tailrace_types::TokenId;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Ordinary,
    /// Matched whole before the text is split, such as `<think>`.
    Added,
    /// Added, and no part of the text.
    Special,
}

#[derive(Debug)]
pub(crate) struct Vocabulary {
    tokens: Vec<(Box<[u8]>, Kind)>,
    /// SentencePiece puts a space before the first word, and decoding takes it off again.
    pub strips_first_space: bool,
}

impl Vocabulary {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> Self {
        let decoder = serde_json::to_value(tokenizer.get_decoder()).unwrap_or_default();
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
        let step = |name: &str| steps.iter().find(|step| step["type"] == name);
        let alphabet = step("ByteLevel").map(|_| byte_alphabet());
        let byte_fallback = step("ByteFallback").is_some();
        // Without a decoder, tokens are words.
        let separator = if decoder == Value::Null { " " } else { "" };
        let bytes = |piece: &str| -> Vec<u8> {
            if let Some(alphabet) = &alphabet {
                let mapped: Option<_> = piece.chars().map(|c| alphabet.get(&c).copied()).collect();
                return mapped.unwrap_or_else(|| piece.into());
            }
            let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|_| byte_fallback);
            match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
                Some(byte) => vec![byte],
                None => [separator, &piece.replace('▁', " ")].concat().into(),
            }
        };

        let pieces = tokenizer.get_vocab(true);
        let mut tokens = vec![Default::default(); pieces.values().max().map_or(0, |&id| id as usize + 1)];
        for (piece, id) in pieces {
            tokens[id as usize] = (bytes(&piece).into(), Kind::Ordinary);
        }
        for (id, added) in tokenizer.get_added_tokens_decoder() {
            let token = &mut tokens[id as usize];
            token.1 = if added.special { Kind::Special } else { Kind::Added };
            if added.special {
                token.0 = added.content.into_bytes().into();
            }
        }
        let strips_first_space = !separator.is_empty()
            || step("Strip").is_some_and(|strip| strip["start"] != 0)
            || step("Metaspace").is_some_and(|metaspace| metaspace["prepend_scheme"] != "never");
        Self { tokens, strips_first_space }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn bytes(&self, token: TokenId) -> &[u8] {
        self.tokens.get(token as usize).map_or(&[], |token| &token.0)
    }

    pub fn is_special(&self, token: TokenId) -> bool {
        self.kind(token) == Kind::Special
    }

    pub fn is_added(&self, token: TokenId) -> bool {
        self.kind(token) != Kind::Ordinary
    }

    /// Every added token, special or not, with its text.
    pub fn added(&self) -> impl Iterator<Item = (TokenId, &str)> {
        let ids = (0..self.len() as TokenId).filter(|&id| self.is_added(id));
        ids.filter_map(|id| Some((id, str::from_utf8(self.bytes(id)).ok()?)))
    }

    fn kind(&self, token: TokenId) -> Kind {
        self.tokens.get(token as usize).map_or(Kind::Ordinary, |token| token.1)
    }
}

/// Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 up.
pub(super) fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
