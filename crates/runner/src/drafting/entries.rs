//! What a draft model's KV cache should hold for one sequence.

use std::ops::Range;

use tailrace_engine::{DraftRow, SampleRow};
use tailrace_types::TokenId;

/// Of a token and all before it. A collision only spoils a guess. Zero stands for an entry that was never written.
pub(super) type PrefixHash = u32;

/// A sequence's entries, its drafts so far included.
#[derive(Default)]
pub(super) struct Entries {
    pub tokens: Vec<TokenId>,
    pub hashes: Vec<PrefixHash>,
    /// How many of them are no drafts, and so stay until the next trim.
    known: usize,
    trimmed: Range<usize>,
}

impl Entries {
    /// Adds what is new in the row. An image is so many placeholder tokens, and a token that the model lacks is zero.
    pub fn follow(&mut self, row: &DraftRow<'_>, vocab_size: usize) {
        let SampleRow { prompt, generated, .. } = row.next;
        let trimmed = row.chunk.trimmed.clone();
        let known = row.chunk.kv_len() + 1;
        let kept = if self.trimmed == trimmed { self.known.min(known) } else { 0 };
        self.tokens.truncate(kept);
        self.hashes.truncate(kept);
        for entry in kept..prompt.len() + generated.len() - trimmed.len() {
            let place = if entry < trimmed.start { entry } else { entry + trimmed.len() };
            let token = *prompt.get(place).unwrap_or_else(|| &generated[place - prompt.len()]);
            let token = if (token as usize) < vocab_size { token } else { 0 };
            let before = u64::from(self.hashes.last().copied().unwrap_or(PrefixHash::MAX));
            self.hashes.push(((before << 32 | u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32 | 1);
            self.tokens.push(token);
        }
        self.known = known;
        self.trimmed = trimmed;
    }
}
