//! Cutting a ragged batch into the rectangles that stock ops take.

use std::ops::Range;

use tailrace_mlx::Array;

use crate::BatchSequence;

/// One sequence's chunk, or neighbouring sequences of one token each. The graph grows with the parts, not the sequences.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub sequences: &'a [BatchSequence],
}

/// Sequences of one token share a part with their neighbours if `may_share` allows it.
pub fn parts<'a>(sequences: &'a [BatchSequence], may_share: impl Fn(&BatchSequence) -> bool) -> Vec<Part<'a>> {
    let shares = |sequence: &BatchSequence| sequence.rows.len() == 1 && may_share(sequence);
    sequences.chunk_by(|a, b| shares(a) && shares(b)).map(|sequences| Part { sequences }).collect()
}

impl Part<'_> {
    /// The length of the batch axis.
    pub fn count(&self) -> usize {
        self.sequences.len()
    }

    /// The tokens in each sequence.
    pub fn time(&self) -> usize {
        self.sequences[0].rows.len()
    }

    pub fn rows(&self) -> Range<usize> {
        let first = self.sequences[0].rows.start;
        first..first + self.count() * self.time()
    }

    /// Its rows of an array that has the batch's tokens first.
    pub fn of(&self, x: &Array) -> Array {
        x.slice(0, self.rows())
    }
}
