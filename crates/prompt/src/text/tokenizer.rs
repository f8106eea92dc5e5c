//! The checkpoint's tokenizer.

use std::{path::Path, sync::Arc};

use tailrace_types::TokenId;
use tokenizers::{DecoderWrapper, Model, ModelWrapper, OffsetType, PreTokenizer};

use super::{
    BREAK, Vocabulary,
    literal::original_chars,
    tekken::{self, Tekken},
    windows::{Encoded, Windows},
};
use crate::{
    Limit, LoadError, PromptError,
    checkpoint::{Checkpoint, read_text},
};

/// The library takes over 100 bytes for each byte of text, so it is given no more than this at a time.
const WINDOWS: Windows = Windows { length: 32 << 10, overlap: 2 << 10 };
/// Text up to this size is counted to its end, however far over the limit it is.
const SMALL_TEXT: usize = 256 << 10;

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub vocabulary: Arc<Vocabulary>,
    /// What the tokenizer puts before and after plain text.
    frame: (Vec<TokenId>, Vec<TokenId>),
    /// The version of Mistral's chat format, if the tokenizer came from `tekken.json`.
    pub tekken_version: Option<u32>,
}

impl Tokenizer {
    /// From `tokenizer.json`, or else `tekken.json`.
    pub fn load(folder: &Path, checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let path = folder.join("tokenizer.json");
        if let Some(json) = read_text(&path)? {
            let parsed = Self::parse(&json).and_then(|tokenizer| tokenizer.with_mistral_split(checkpoint));
            return parsed.map_err(|error| LoadError::new(&path, error));
        }
        let tekken = folder.join("tekken.json");
        let missing = || LoadError::new(&path, "the file is missing, and there is no tekken.json");
        Self::parse_tekken(&read_text(&tekken)?.ok_or_else(missing)?).map_err(|error| LoadError::new(&tekken, error))
    }

    fn parse_tekken(json: &str) -> tokenizers::Result<Self> {
        let tekken: Tekken = serde_json::from_str(json)?;
        Ok(Self { tekken_version: tekken.version(), ..Self::new(tekken.tokenizer()?)? })
    }

    /// transformers 4 converted `tekken.json` with another model's split pattern, as in Mistral Small 3.1.
    fn with_mistral_split(mut self, checkpoint: &Checkpoint) -> tokenizers::Result<Self> {
        let is_byte_level = matches!(self.inner.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
        if checkpoint.is_mistral_from_transformers_4() && is_byte_level && self.id("[INST]") == Some(3) {
            self.inner.with_pre_tokenizer(Some(tekken::splitter(tekken::PATTERN)?));
        }
        Ok(self)
    }

    pub fn parse(json: &str) -> tokenizers::Result<Self> {
        Self::new(tokenizers::Tokenizer::from_bytes(json)?)
    }

    fn new(inner: tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        let inner = without_extras(inner)?;
        let sample = tokenizers::Encoding::from_tokens(vec![tokenizers::Token::new(!0, String::new(), (0, 0))], 0);
        let framed = inner.post_process(sample, None, true)?;
        let mut sides = framed.get_ids().split(|&id| id == !0).map(<[_]>::to_vec);
        let frame = (sides.next().unwrap_or_default(), sides.next().unwrap_or_default());
        Ok(Self { vocabulary: Arc::new(Vocabulary::new(&inner)), inner, frame, tekken_version: None })
    }

    pub fn id(&self, text: &str) -> Option<TokenId> {
        self.inner.token_to_id(text)
    }

    /// Adds the tokenizer's BOS and the like, unless they are there.
    pub fn frame(&self, tokens: &mut Vec<TokenId>) {
        let (before, after) = &self.frame;
        if !tokens.starts_with(before) {
            tokens.splice(..0, before.iter().copied());
        }
        if !tokens.ends_with(after) {
            tokens.extend(after);
        }
    }

    /// Tokenises escaped text. Text far over the limit is refused from its head, at a cost that follows the limit.
    pub fn encode(&self, text: &str, limit: Limit<'_>) -> Result<Encoded, PromptError> {
        limit.check_size(text.len())?;
        WINDOWS.encode(text, |window, done| {
            limit.check_wanted()?;
            let read = done.ends.last().copied().unwrap_or(0);
            if let Some(most) = limit.tokens.filter(|&most| done.tokens.len() / 2 > most && read > SMALL_TEXT) {
                let tokens = (done.tokens.len() as f64 * text.len() as f64 / read as f64) as usize;
                return Err(PromptError::TooLong { tokens, limit: most, exact: false });
            }
            self.run(window).map_err(|error| PromptError::Chat(format!("cannot tokenise the text: {error}")))
        })
    }

    /// The library's own stages, with the breaks removed once added tokens have been picked out.
    fn run(&self, text: &str) -> tokenizers::Result<Encoded> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if text.contains(BREAK) {
            pieces.normalize(|piece| {
                piece.filter(original_chars());
                Ok(())
            })?;
        }
        if let Some(splitter) = self.inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::Byte)?;
        let ends = encoding.get_offsets().iter().map(|span| span.1).collect();
        Ok(Encoded { tokens: encoding.get_ids().to_vec(), ends })
    }
}

/// With no padding or truncation, and no cache that can grow large.
pub(super) fn without_extras(mut inner: tokenizers::Tokenizer) -> tokenizers::Result<tokenizers::Tokenizer> {
    inner.with_padding(None).with_truncation(None)?;
    // A Unigram model has one cache of 10,000 words, and a copy of a multilingual one takes nearly 300 MB.
    if matches!(inner.get_model(), ModelWrapper::Unigram(_)) {
        return Ok(inner);
    }
    // The library's cache of words can grow to 60 MB in each thread.
    let mut model = inner.get_model().clone();
    model.resize_cache(0);
    inner.with_model(model);
    Ok(inner)
}
