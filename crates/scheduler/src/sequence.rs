//! One request's progress. It closes the gap between the tokens it holds and the tokens its state has seen.

use std::sync::Arc;

use tailrace_types::{Prompt, Request, Sampling, Tile, TokenId, Usage};

use crate::{
    Limits, SequenceId,
    cache::Cache,
    history::History,
    ledger::{Ledger, State},
    limits::CAPACITY_STEP,
    window::Window,
};

/// A follow-up turn shares the prompt up to its last boundary, and an edit of the last message up to the one before.
const SAVED_BOUNDARIES: usize = 2;

#[derive(Debug)]
pub(crate) struct Sequence {
    /// The same for all the choices and prompts of one request.
    pub group: SequenceId,
    pub prompt: Arc<Prompt>,
    pub sampling: Sampling,
    pub stop_tokens: Vec<TokenId>,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub reply_limit: usize,
    max_entries: usize,

    pub history: History,
    /// `None` while it waits.
    pub state: Option<State>,
    /// Indices of the prompt's tiles whose encodings it still needs.
    pub pinned_tiles: Vec<usize>,
    /// The ascending token counts, not yet passed, at which to put a snapshot in the cache.
    pub marks: Vec<usize>,
    /// Tokens that planned steps will draw.
    pub draws_in_flight: usize,
    /// Prompt tokens that committed steps have read. Reading them again reports nothing.
    pub reported: usize,
    /// It was in a step that failed, so it runs alone until it has drawn a token.
    pub suspect: bool,
    /// `None` until it first runs.
    pub cached_tokens: Option<usize>,
    pub trimmed_tokens: usize,
}

impl Sequence {
    pub fn new(request: Request, group: SequenceId, limits: &Limits) -> Self {
        let Request { prompt, sampling, max_tokens, stop_tokens, logprobs, prompt_logprobs, constraint: _ } = request;
        Self {
            group,
            sampling,
            stop_tokens,
            logprobs,
            prompt_logprobs,
            reply_limit: limits.reply_limit(&prompt, max_tokens),
            max_entries: limits.max_entries(&prompt),
            history: History::new(&prompt, Window::new(limits.cap(), prompt.preamble)),
            prompt,
            state: None,
            pinned_tiles: Vec::new(),
            marks: Vec::new(),
            draws_in_flight: 0,
            reported: 0,
            suspect: false,
            cached_tokens: None,
            trimmed_tokens: 0,
        }
    }

    pub fn generated(&self) -> &[TokenId] {
        &self.history.tokens[self.prompt.tokens.len()..]
    }

    pub fn usage(&self) -> Usage {
        Usage {
            prompt_tokens: self.prompt.tokens.len(),
            completion_tokens: self.generated().len(),
            cached_tokens: self.cached_tokens.unwrap_or(0),
            trimmed_tokens: self.trimmed_tokens,
        }
    }

    pub fn seen(&self) -> usize {
        self.state.as_ref().map_or(0, |state| state.extent.seen)
    }

    /// How many tokens its state should have seen, counting one that is still being drawn.
    pub fn target(&self) -> usize {
        self.final_target().min(self.history.tokens.len() + self.draws_in_flight)
    }

    pub fn remaining(&self) -> usize {
        self.target() - self.seen()
    }

    pub fn is_decoding(&self) -> bool {
        self.remaining() == 1 && self.seen() >= self.prompt.tokens.len()
    }

    /// Whether its state lacks room for the tokens that it has to read.
    pub fn is_full(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.capacity < self.target().min(self.history.window.cap))
    }

    /// Room for every token that it has and the next, so that a prompt is never copied while it is read.
    pub fn wanted_capacity(&self) -> usize {
        (self.target() + 1).min(self.final_target()).next_multiple_of(CAPACITY_STEP).min(self.max_entries)
    }

    /// How many tokens may come from another state: drawing needs the last one's logits, and scoring needs them all.
    pub fn reuse_limit(&self) -> usize {
        let unscored = self.prompt_logprobs.is_some() && self.reported < self.prompt.tokens.len();
        if unscored { self.reported } else { self.history.tokens.len() - 1 }
    }

    /// The tiles with a slot at or after `seen`, with their indices.
    pub fn tiles_after(&self, seen: usize) -> impl Iterator<Item = (usize, &Tile)> {
        self.prompt.tiles.iter().enumerate().filter(move |(_, tile)| reaches(tile, seen))
    }

    /// The points after which a later request could no longer get back to the end of a recent message.
    pub fn snapshot_points(&self, can_rewind: bool) -> Vec<usize> {
        let inside = 1..self.prompt.tokens.len();
        let boundaries = self.prompt.boundaries.iter().copied().filter(|boundary| inside.contains(boundary));
        let mut points: Vec<_> = boundaries.rev().take(SAVED_BOUNDARIES).collect();
        if points.is_empty() {
            points.push(inside.end - 1);
        }
        if can_rewind {
            points.iter_mut().for_each(|point| *point = self.history.window.next_trim(*point));
        } else {
            points.push(self.prompt.preamble);
            points.retain(|point| inside.contains(point));
        }
        points.sort_unstable();
        points.dedup();
        points
    }

    pub fn unpin_tiles_before(&mut self, seen: usize, cache: &mut Cache, ledger: &mut Ledger) {
        for index in self.pinned_tiles.extract_if(.., |index| !reaches(&self.prompt.tiles[*index], seen)) {
            cache.unpin(ledger, self.prompt.tiles[index].key);
        }
    }

    /// Hands all that it holds to the cache. A step that overran a stop token is part of the history, and so harmless.
    pub fn release(&mut self, cache: &mut Cache, ledger: &mut Ledger) {
        self.unpin_tiles_before(usize::MAX, cache, ledger);
        match self.state.take() {
            Some(state) if state.extent.seen <= self.history.tokens.len() => cache.insert(ledger, state, &self.history),
            Some(state) => ledger.free(state),
            None => {}
        }
    }

    /// The last token of a reply is never read.
    fn final_target(&self) -> usize {
        self.prompt.tokens.len().saturating_add(self.reply_limit.saturating_sub(1))
    }
}

fn reaches(tile: &Tile, seen: usize) -> bool {
    tile.slots.last().is_some_and(|slot| slot.end > seen)
}
