//! The tokenizer of a model that only reads: no decoding, and no more of a long text than the model can take.

use std::path::Path;

use tailrace_types::TokenId;
use tokenizers::{
    Encoding, Token,
    normalizers::{Lowercase, Sequence},
};

use super::tokenizer::without_extras;
use crate::{Limit, LoadError, PromptError, checkpoint::read_text};

/// A cut in the text changes fewer tokens before it than this.
const MARGIN: usize = 128;
/// How many bytes are read for each token wanted: enough for prose, and then for text that is mostly spaces. The
/// library takes over 100 bytes of memory for each.
const BYTES_PER_TOKEN: [usize; 2] = [6, 64];

pub(crate) struct PlainTokenizer(tokenizers::Tokenizer);

/// The special tokens around one text, or around and between two.
#[derive(Default)]
pub(crate) struct Frame {
    pub before: Vec<TokenId>,
    pub between: Vec<TokenId>,
    pub after: Vec<TokenId>,
    /// Whether the second text has a token type of its own.
    pub has_segments: bool,
}

/// The first tokens of a text.
#[derive(Default)]
pub(crate) struct Opening {
    pub tokens: Vec<TokenId>,
    /// Of the whole text. If some of it was not read, this is an estimate, and over the limit.
    pub count: usize,
}

impl PlainTokenizer {
    pub fn load(file: &Path, lowercases: bool) -> Result<Self, LoadError> {
        let missing = || LoadError::new(file, "the file is missing; load and save the tokenizer with transformers");
        let parsed = tokenizers::Tokenizer::from_bytes(read_text(file)?.ok_or_else(missing)?).and_then(without_extras);
        let mut inner = parsed.map_err(|error| LoadError::new(file, error))?;
        if lowercases {
            let steps = [Lowercase.into()].into_iter().chain(inner.get_normalizer().cloned()).collect();
            inner.with_normalizer(Some(Sequence::new(steps))).map_err(|error| LoadError::new(file, error))?;
        }
        Ok(Self(inner))
    }

    /// The tokenizer's own.
    pub fn frame(&self, is_pair: bool) -> tokenizers::Result<Frame> {
        const TEXT: TokenId = TokenId::MAX;
        let text = |segment| Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], segment);
        let framed = self.0.post_process(text(0), is_pair.then(|| text(1)), true)?;
        let mut parts = framed.get_ids().split(|&id| id == TEXT).map(<[_]>::to_vec);
        Ok(Frame {
            before: parts.next().unwrap_or_default(),
            after: parts.next_back().unwrap_or_default(),
            between: parts.next().unwrap_or_default(),
            has_segments: is_pair && framed.get_type_ids().last() == Some(&1),
        })
    }

    /// A frame of chat turns. From now on a special token in a text is plain text, so that no text can end its turn.
    pub fn frame_of_text(&mut self, before: &str, after: &str) -> tokenizers::Result<Frame> {
        let frame = Frame { before: self.encode(before)?, after: self.encode(after)?, ..Frame::default() };
        self.0.set_encode_special_tokens(true);
        Ok(frame)
    }

    /// Tokenises `prefix` and `text` as one, until it is clear that they pass the limit.
    pub fn read(&self, prefix: &str, text: &str, limit: Limit<'_>) -> Result<Opening, PromptError> {
        let enough = limit.tokens.unwrap_or(usize::MAX).saturating_add(MARGIN);
        let mut opening = Opening::default();
        for bytes in BYTES_PER_TOKEN.map(|bytes| bytes.saturating_mul(enough)) {
            limit.check_wanted()?;
            let prefix_end = prefix.floor_char_boundary(bytes);
            let text_end = if prefix_end < prefix.len() { 0 } else { text.floor_char_boundary(bytes - prefix_end) };
            let read = [&prefix[..prefix_end], &text[..text_end]].concat();
            let tokens = self.encode(&read);
            let tokens = tokens.map_err(|error| PromptError::Chat(format!("cannot tokenise the text: {error}")))?;
            let all_bytes = prefix.len() + text.len();
            if read.len() == all_bytes {
                return Ok(Opening::whole(tokens));
            }
            let estimate = (tokens.len() as f64 * all_bytes as f64 / read.len() as f64) as usize;
            opening = Opening { count: estimate.max(enough).max(tokens.len() + 1), tokens };
            if opening.tokens.len() >= enough {
                break;
            }
        }
        Ok(opening)
    }

    fn encode(&self, text: &str) -> tokenizers::Result<Vec<TokenId>> {
        Ok(self.0.encode_fast(text, false)?.get_ids().to_vec())
    }
}

impl Frame {
    pub fn len(&self) -> usize {
        self.before.len() + self.between.len() + self.after.len()
    }
}

impl Opening {
    pub fn whole(tokens: Vec<TokenId>) -> Self {
        Self { count: tokens.len(), tokens }
    }

    pub fn is_whole(&self) -> bool {
        self.count == self.tokens.len()
    }

    pub fn truncate(&mut self, most: usize) {
        self.tokens.truncate(most);
        self.count = self.count.min(most);
    }
}
