//! What every wire protocol is translated into.

use std::{ops::Range, sync::Arc};

use crate::TokenId;

/// One sequence to generate.
#[derive(Debug, Default)]
pub struct Request {
    pub prompt: Arc<Prompt>,
    pub sampling: Sampling,
    /// `None` generates as far as context and memory allow. `Some(0)` only prefills.
    pub max_tokens: Option<usize>,
    /// Tokens that end the sequence. The one that does is reported like any other token.
    pub stop_tokens: Vec<TokenId>,
    /// Report each generated token's log-probability, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for the prompt's own tokens.
    pub prompt_logprobs: Option<usize>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Tokens that the reply is expected to repeat, from which the engine may draft.
    pub prediction: Arc<[TokenId]>,
    /// In place of the engine's own drafts. Its guesses are verified whether or not that pays.
    pub drafter: Option<Box<dyn Drafter>>,
    /// Only requests with the same salt share cached prefixes.
    pub cache_salt: Arc<str>,
}

/// A tokenised prompt with its image placeholders expanded.
#[derive(Debug, Default, Clone)]
pub struct Prompt {
    pub tokens: Vec<TokenId>,
    /// In prompt order.
    pub tiles: Vec<Tile>,
    /// How many leading tokens hold the system prompt and tool definitions, which trimming spares.
    pub preamble: usize,
    /// Ascending token counts that a later request is likely to share exactly: the ends of messages.
    /// Recurrent states and sliding windows are saved at these.
    pub boundaries: Vec<usize>,
    /// The LoRA adapter that it is computed with. Only prompts with the same one share cached prefixes.
    pub adapter: Option<AdapterId>,
}

/// A digest of a LoRA adapter's content.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AdapterId(pub [u8; 32]);

impl From<Vec<TokenId>> for Prompt {
    fn from(tokens: Vec<TokenId>) -> Self {
        Self { tokens, ..Self::default() }
    }
}

/// A digest of a tile's size and pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TileKey(pub [u8; 32]);

/// One run of the vision tower: a whole resized image, or one piece of an image that the image processor splits.
#[derive(Clone)]
pub struct Tile {
    pub key: TileKey,
    pub width: usize,
    pub height: usize,
    /// `[height, width, 3]`, not yet normalised.
    pub rgb: Arc<[u8]>,
    /// The prompt tokens that take the tile's features, in order.
    pub slots: Vec<Range<usize>>,
}

impl Tile {
    /// How many rows of features the tower makes of this tile.
    pub fn features(&self) -> usize {
        self.slots.iter().map(Range::len).sum()
    }
}

impl std::fmt::Debug for Tile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tile({}x{} at {:?})", self.width, self.height, self.slots)
    }
}

/// How to turn logits into a token. The default is greedy, with everything else off.
///
/// They apply in this order: repetition penalty, the other penalties and the bias, temperature, top-k, top-p, min-p.
#[derive(Debug, Clone, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero is off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Over generated tokens.
    pub presence_penalty: f32,
    /// Over generated tokens.
    pub frequency_penalty: f32,
    /// Over the prompt and generated tokens.
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(TokenId, f32)>,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

/// Limits which token may come next. It is built off the worker thread.
pub trait Constraint: Send + std::fmt::Debug {
    /// One bit per token, lowest first, set where the token is allowed; tokens past the end are not.
    /// `None` allows every token.
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String>;

    /// Moves past a generated token.
    fn accept(&mut self, token: TokenId) -> Result<(), String>;

    /// A copy to step through drafts with. Without one, the sequence has no drafts.
    fn fork(&self) -> Option<Box<dyn Constraint>> {
        None
    }

    /// One way to spell the text that must come next.
    fn forced(&self) -> Vec<TokenId> {
        Vec::new()
    }
}

/// Guesses a sequence's next tokens, for one step to verify. A wrong guess costs time, and never changes the reply.
pub trait Drafter: Send + std::fmt::Debug {
    /// No more than `most` of them are used.
    fn propose(&mut self, prompt: &[TokenId], generated: &[TokenId], most: usize) -> Vec<TokenId>;
}
