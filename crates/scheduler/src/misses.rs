//! Explains why the prefix cache did not have more of a prompt.

use tailrace_kv_cache::PrefixMemo;
use tailrace_types::{CacheMiss, MissReason};

use crate::sequence::Sequence;

/// The tokens of recent sequences, each with whether the cache was once able to resume after it.
#[derive(Debug)]
pub(crate) struct SeenPrefixes(PrefixMemo<bool>);

impl SeenPrefixes {
    pub fn new(blocks: usize) -> Self {
        Self(PrefixMemo::new(blocks))
    }

    pub fn record(&mut self, sequence: &Sequence, resumes_anywhere: bool) {
        let history = &sequence.history;
        let Some(running) = &sequence.running else { return };
        // A template may end the turn with other tokens than the model did, and that is no divergence.
        let stopped = history.generated().last().is_some_and(|token| sequence.stop_tokens.contains(token));
        let tokens = sequence.num_committed_tokens().min(history.len() - usize::from(stopped));
        let anywhere = if resumes_anywhere && running.trims == 0 { tokens } else { 0 };
        self.0.record(history.root(0), &history.symbols(0..tokens.min(self.0.capacity())), |index, resumable| {
            *resumable |= index < anywhere || running.checkpoints.contains(&(index + 1));
        });
    }

    /// `None` if the prompt only repeats or extends what was cached. No hit could have been longer than `limit`.
    pub fn explain(&self, sequence: &Sequence, hit: usize, limit: usize) -> Option<CacheMiss> {
        let history = &sequence.history;
        let reusable = history.len() - 1;
        let seen = self.0.recall(history.root(0), &history.symbols(0..reusable.min(self.0.capacity())));
        let shared = seen.values.len();
        let miss = |reason, at_token| Some(CacheMiss { reason, at_token });
        if seen.values.iter().take(limit).skip(hit).any(|resumable| **resumable) {
            miss(MissReason::Evicted, hit)
        } else if shared == 0 || shared < hit || limit + 1 < shared {
            // Nothing like it has run here, though the disk may have had its head, or a run without log-probabilities.
            miss(MissReason::Cold, hit).filter(|_| hit < sequence.likely_marks().pop().unwrap_or(0))
        } else {
            miss(MissReason::Diverged, shared).filter(|_| seen.continues && shared < reusable)
        }
    }
}
