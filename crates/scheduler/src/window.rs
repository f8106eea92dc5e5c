//! When a sequence is trimmed, and by how much.
//!
//! It is a function of the token count alone. So chunking, batching and preemption cannot change a reply, and a later
//! turn can continue from a trimmed KV cache.

use std::ops::Range;

/// Models lean on their first few positions whatever the text, and fall apart without them.
const SINK_TOKENS: usize = 4;

/// A trim moves every later entry, so each drops this share of what may be dropped.
const SHARE: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Window {
    pub cap: usize,
    /// How many leading tokens are never dropped.
    pub keep: usize,
}

impl Window {
    pub fn new(cap: Option<usize>, preamble: usize) -> Self {
        let cap = cap.unwrap_or(usize::MAX);
        Self { cap, keep: preamble.max(SINK_TOKENS).min(cap / 2) }
    }

    /// How many trims come before the token at `index` is computed.
    pub fn trims_before(&self, index: usize) -> usize {
        (index + 1).saturating_sub(self.cap).div_ceil(self.stride())
    }

    /// The tokens that are gone after this many trims.
    pub fn trimmed(&self, trims: usize) -> Range<usize> {
        self.keep..self.keep + trims * self.stride()
    }

    /// The first token that needs more than this many trims.
    pub fn next_trim(&self, trims: usize) -> usize {
        self.cap + self.trimmed(trims).len()
    }

    /// How many tokens one trim drops.
    pub fn stride(&self) -> usize {
        (self.cap - self.keep).div_ceil(SHARE)
    }
}
