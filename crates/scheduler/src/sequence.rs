//! One request's progress. It closes the gap between the tokens that it has and those that have been computed.

use std::{collections::VecDeque, ops::Range};

use tailrace_kv_cache::{Allocation, Digest, Room, StoredUnit};
use tailrace_types::{CacheMiss, Logprobs, Prompt, Request, Sampling, SequenceId, Tile, TokenId, Usage};

use crate::{
    history::{History, Position},
    limits::Limits,
    window::Window,
};

/// A follow-up turn shares the prompt up to its last boundary, and an edit of the last message up to the one before.
const MARKED_BOUNDARIES: usize = 2;

#[derive(Debug)]
pub(crate) struct Sequence {
    /// The same for all the choices and prompts of one request.
    pub group: SequenceId,
    pub sampling: Sampling,
    pub stop_tokens: Vec<TokenId>,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub reply_limit: usize,

    pub history: History,
    /// No chunk may end inside one of its images.
    has_whole_images: bool,
    /// `None` while it waits.
    pub running: Option<Running>,
    /// It has finished or been cancelled, and only waits for its last step so that the cache gets that too.
    pub ended: bool,
    pub on_disk: OnDisk,
    /// Tokens that planned steps will sample.
    pub samples_in_flight: usize,
    /// Prompt tokens that have been computed and reported. Computing them again reports nothing.
    pub reported: usize,
    /// The progress that the client was last told of. Encoded tiles take it ahead of `reported`.
    pub progress: usize,
    /// Those of the reported prompt tokens after the first, if it asked for them.
    pub reported_logprobs: Vec<Logprobs>,
    /// It was in a step that failed. It runs only with the suspects of the same number, until it has sampled a token.
    pub suspect: Option<SequenceId>,
    /// `None` until it first runs.
    pub cached_tokens: Option<usize>,
    pub cache_miss: Option<CacheMiss>,
    pub trimmed_tokens: usize,
    /// Until a step with drafts fails.
    pub may_draft: bool,
    pub accepted_draft_tokens: usize,
    pub rejected_draft_tokens: usize,
}

#[derive(Debug)]
pub(crate) struct Running {
    pub allocation: Allocation,
    /// Counting the steps that have only been planned, and tokens that have since been trimmed.
    pub num_computed_tokens: usize,
    pub trims: usize,
    /// The ascending token counts, not yet committed, from which a later request should be able to resume.
    pub marks: Vec<usize>,
    /// The marks that have been cached.
    pub checkpoints: Vec<usize>,
    /// How many leading entries should stay in the cache when it is next trimmed.
    pub preserved: usize,
    /// Indices of the prompt's tiles whose encodings it still needs.
    pub pinned_tiles: Vec<usize>,
    /// It computes nothing until this is done.
    pub restore: Option<Restore>,
}

/// A prefix on its way from disk into a sequence's blocks.
#[derive(Debug)]
pub(crate) struct Restore {
    pub until: Position,
    /// How many tokens the cache in memory could have given it.
    pub in_memory: usize,
    pub unread: VecDeque<StoredUnit>,
    /// Asked for, but not yet imported.
    pub reading: Vec<StoredUnit>,
}

/// What the disk cache has of a sequence's prompt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnDisk {
    /// It does not start until the disk has answered.
    Unknown,
    Nothing,
    Prefix(Position),
}

impl Sequence {
    pub fn new(request: Request, group: SequenceId, limits: &Limits) -> Self {
        let window = Window::new(limits.cap(), request.prompt.preamble);
        Self {
            group,
            sampling: request.sampling,
            stop_tokens: request.stop_tokens,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            reply_limit: limits.reply_limit(&request.prompt, request.max_tokens),
            history: History::new(request.prompt, window, &request.cache_salt, limits.model.short_context),
            has_whole_images: limits.model.bidirectional_tokens > 0,
            running: None,
            ended: false,
            on_disk: OnDisk::Nothing,
            samples_in_flight: 0,
            reported: 0,
            progress: 0,
            reported_logprobs: Vec::new(),
            suspect: None,
            cached_tokens: None,
            cache_miss: None,
            trimmed_tokens: 0,
            may_draft: true,
            accepted_draft_tokens: 0,
            rejected_draft_tokens: 0,
        }
    }

    pub fn prompt(&self) -> &Prompt {
        &self.history.prompt
    }

    pub fn usage(&self) -> Usage {
        Usage {
            prompt_tokens: self.prompt().tokens.len(),
            completion_tokens: self.history.generated().len(),
            cached_tokens: self.cached_tokens.unwrap_or(0),
            trimmed_tokens: self.trimmed_tokens,
            accepted_draft_tokens: self.accepted_draft_tokens,
            rejected_draft_tokens: self.rejected_draft_tokens,
            cache_miss: self.cache_miss,
        }
    }

    pub fn num_computed_tokens(&self) -> usize {
        self.running.as_ref().map_or(0, |running| running.num_computed_tokens)
    }

    /// The same, without the steps in flight.
    pub fn num_committed_tokens(&self) -> usize {
        let committed = |running: &Running| self.history.position(running.allocation.committed(), running.trims).tokens;
        self.running.as_ref().map_or(0, committed)
    }

    /// How many tokens are left to compute now, counting one that is still being sampled.
    pub fn remaining(&self) -> usize {
        self.target() - self.num_computed_tokens()
    }

    pub fn is_decoding(&self) -> bool {
        self.remaining() == 1 && self.num_computed_tokens() >= self.prompt().tokens.len()
    }

    pub fn needs_trim(&self) -> bool {
        let at_cap = |running: &Running| running.num_computed_tokens == self.history.window.next_trim(running.trims);
        self.running.as_ref().is_some_and(at_cap) && self.remaining() > 0
    }

    /// The room that it needs to go on from a position.
    pub fn room_at(&self, Position { tokens, trims }: Position) -> Room {
        let window = self.history.window;
        let entries = |tokens: usize| (tokens.min(self.target()) - window.trimmed(trims).len()).min(window.cap);
        Room { reserved: entries(usize::MAX), next: entries(self.uncut(tokens + 1).end) }
    }

    /// The nearest places on either side of `tokens` at which a chunk may end.
    pub fn uncut(&self, tokens: usize) -> Range<usize> {
        let mut slots = self.prompt().tiles.iter().filter(|_| self.has_whole_images).flat_map(|tile| &tile.slots);
        slots.find(|slot| slot.start < tokens && tokens < slot.end).cloned().unwrap_or(tokens..tokens)
    }

    /// Its blocks and the room that they should have, if it has something to compute.
    pub fn wanted_room(&self) -> Option<(&Allocation, Room)> {
        let running = self.running.as_ref().filter(|running| running.restore.is_none() && self.remaining() > 0)?;
        Some((
            &running.allocation,
            self.room_at(Position { tokens: running.num_computed_tokens, trims: running.trims }),
        ))
    }

    /// Whether it still lacks some of the prompt's log-probabilities.
    pub fn needs_prompt_logprobs(&self) -> bool {
        self.prompt_logprobs.is_some() && self.reported < self.prompt().tokens.len()
    }

    /// The root under which its prompt's log-probabilities are remembered.
    pub fn logprobs_root(&self) -> Digest {
        self.history.root(0).labelled(&format!("{:?}", self.prompt_logprobs))
    }

    /// The tiles with a slot at or after `tokens`, with their indices.
    pub fn tiles_after(&self, tokens: usize) -> impl Iterator<Item = (usize, &Tile)> {
        self.prompt().tiles.iter().enumerate().filter(move |(_, tile)| reaches(tile, tokens))
    }

    /// Where later requests are likely to leave this prompt: the ends of its system prompt and its last messages.
    pub fn likely_marks(&self) -> Vec<usize> {
        let prompt = self.prompt();
        let inside = 1..prompt.tokens.len();
        let boundaries = prompt.boundaries.iter().copied().filter(|boundary| inside.contains(boundary));
        let mut marks: Vec<_> = boundaries.rev().take(MARKED_BOUNDARIES).collect();
        if marks.is_empty() {
            marks.push(inside.end - 1);
        }
        marks.push(prompt.preamble);
        marks.retain(|mark| inside.contains(mark));
        marks.sort_unstable();
        marks.dedup();
        marks
    }

    /// The last token of a reply is never computed, and a short sequence stops where it must start again.
    pub fn final_target(&self) -> usize {
        let last = self.prompt().tokens.len().saturating_add(self.reply_limit.saturating_sub(1));
        last.min(self.history.short_limit().unwrap_or(usize::MAX))
    }

    fn target(&self) -> usize {
        self.final_target().min(self.history.len() + self.samples_in_flight)
    }
}

impl Running {
    pub fn add_mark(&mut self, mark: usize) {
        if let Err(index) = self.marks.binary_search(&mark) {
            self.marks.insert(index, mark);
        }
    }
}

pub(crate) fn reaches(tile: &Tile, tokens: usize) -> bool {
    tile.slots.last().is_some_and(|slot| slot.end > tokens)
}
