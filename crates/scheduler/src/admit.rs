//! Who gets memory: running sequences grow first, then the queue is admitted in order.

use std::collections::BTreeMap;

use tailrace_types::StateId;

use crate::{
    Scheduler, SequenceId, cache::Evict, failure::Turn, history::Extent, ledger::State, sequence::Sequence, step::Draft,
};

/// A prompt waits for another's prefill only if that saves it this many tokens, or all of them.
const WORTH_WAITING: usize = 64;

/// A follow-up turn often differs from the cached reply in no more than the tokens that end it.
const EXPENDABLE_TAIL: usize = 2;

/// A state, cached or running, that holds the head of a waiting sequence.
#[derive(Debug, Clone, Copy)]
struct Source {
    id: StateId,
    reusable: Extent,
    /// How many of the tokens that it has seen are of no use.
    surplus: usize,
    /// Its size, if it is in the cache.
    cached_bytes: Option<usize>,
}

impl Scheduler {
    /// Enlarges full states at the cost of the cache, then of newer sequences. False if memory is short.
    ///
    /// A sequence with none newer pauses and keeps its state. The oldest never has to: its limits assume it is alone.
    pub(crate) fn grow(&mut self, turn: Turn, draft: &mut Draft) -> bool {
        let full = self.running().filter(|(id, sequence)| sequence.is_full() && turn.includes(*id, sequence));
        let mut roomy = true;
        for id in full.map(|(id, _)| id).collect::<Vec<_>>() {
            let sequence = &self.sequences[&id];
            let Some(state) = &sequence.state else { continue };
            let capacity = sequence.wanted_capacity();
            let growth = self.ledger.spec.bytes(capacity) - self.ledger.bytes(state);
            while self.cache.available(&self.ledger) < growth {
                roomy = false;
                let Some((_, victim)) = self.victim(id + 1) else { return false };
                self.preempt(victim);
            }
            self.cache.make_room(&mut self.ledger, growth, Evict::Tail);
            let state = self.sequences.get_mut(&id).and_then(|sequence| sequence.state.as_mut());
            self.ledger.resize(state.expect("only newer sequences were pre-empted"), capacity);
            draft.record.involved.insert(id);
        }
        roomy
    }

    /// Nothing overtakes a sequence that waits for memory, so a large one cannot starve.
    pub(crate) fn admit(&mut self, turn: Turn, draft: &mut Draft) {
        let mut queue = self.queue();
        queue.retain(|(_, id)| turn.admits(*id));
        // A group with nothing running takes the place of a sequence from one that has several.
        if let (Some(&(0, first)), Turn::Everyone) = (queue.first(), turn) {
            while self.room_for(first).is_none()
                && let Some((2.., victim)) = self.victim(0)
            {
                self.preempt(victim);
            }
        }
        for (_, id) in queue {
            let Some((source, spare)) = self.room_for(id) else { return };
            if !self.gains_by_waiting(id, &self.sequences[&id], source.map_or(0, |source| source.reusable.seen)) {
                self.start(id, source, spare, draft);
            }
        }
    }

    /// If a waiting sequence can start: where its head comes from, and the bytes that would be left.
    fn room_for(&self, id: SequenceId) -> Option<(Option<Source>, usize)> {
        if self.running().count() == self.limits.config.max_sequences {
            return None;
        }
        let sequence = &self.sequences[&id];
        let spare =
            self.cache.available(&self.ledger).checked_sub(self.ledger.spec.bytes(sequence.wanted_capacity()))?;
        let source = self.best_source(sequence);
        let reused = source.map_or(0, |source| source.reusable.seen);
        Some((source, spare.checked_sub(self.unpinned_tile_bytes(sequence, reused))?))
    }

    /// The longest match. Among equals, the one that wastes least, and a cached one before a running one.
    fn best_source(&self, sequence: &Sequence) -> Option<Source> {
        if !self.cache.is_on() {
            return None;
        }
        let running = self.running().filter_map(|(_, other)| Some((other.state.as_ref()?, &other.history, None)));
        let cached = self.cache.prefixes().map(|old| (&old.state, &old.history, Some(self.ledger.bytes(&old.state))));
        let (limit, can_rewind) = (sequence.reuse_limit(), self.ledger.spec.can_rewind());
        let sources = running.chain(cached).map(|(state, history, cached_bytes)| {
            let reusable = sequence.history.reusable(state, history, limit, can_rewind);
            Source { id: state.id, reusable, surplus: state.extent.seen - reusable.seen, cached_bytes }
        });
        sources
            .filter(|source| source.reusable.seen > 0)
            .max_by_key(|source| (source.reusable.seen, std::cmp::Reverse(source.surplus)))
    }

    /// Whether an older sequence is about to compute what this one would, as the first of `n` choices does.
    fn gains_by_waiting(&self, id: SequenceId, sequence: &Sequence, reused: usize) -> bool {
        let limit = sequence.reuse_limit();
        let mut older = self.running().take_while(|(other, _)| *other < id).map(|(_, other)| other);
        self.cache.is_on()
            && older.any(|other| {
                let shared = sequence.history.common_prefix(&other.history).min(limit).min(other.target());
                let promised = match self.ledger.spec.can_rewind() {
                    true => shared,
                    false => other.marks.iter().copied().rfind(|mark| *mark <= shared).unwrap_or(0),
                };
                let worthwhile = shared == limit || promised >= reused + WORTH_WAITING;
                worthwhile && promised > other.seen().max(reused)
            })
    }

    fn unpinned_tile_bytes(&self, sequence: &Sequence, seen: usize) -> usize {
        let tiles = sequence.tiles_after(seen).filter(|(_, tile)| !self.cache.encodings.is_pinned(tile.key));
        let distinct: BTreeMap<_, _> = tiles.map(|(_, tile)| (tile.key, self.limits.encoding_bytes(tile))).collect();
        distinct.values().sum()
    }

    /// `spare` is what the cache may still hold once the sequence has its memory.
    fn start(&mut self, id: SequenceId, source: Option<Source>, spare: usize, draft: &mut Draft) {
        let mut sequence = self.sequences.remove(&id).expect("the sequence is waiting");
        let reused = source.map_or(0, |source| source.reusable.seen);
        sequence.pinned_tiles = sequence.tiles_after(reused).map(|(index, _)| index).collect();
        for tile in sequence.pinned_tiles.iter().map(|index| &sequence.prompt.tiles[*index]) {
            self.cache.encodings.pin(&mut self.ledger, tile.key, self.limits.encoding_bytes(tile));
        }
        if self.cache.is_on() {
            sequence.marks = sequence.snapshot_points(self.ledger.spec.can_rewind());
            sequence.marks.retain(|mark| *mark >= reused);
        }

        let capacity = sequence.wanted_capacity();
        let expendable = |source: &Source| source.surplus <= EXPENDABLE_TAIL && !sequence.marks.contains(&reused);
        sequence.state = Some(match source {
            Some(source) if source.cached_bytes.is_some_and(|bytes| bytes > spare || expendable(&source)) => {
                self.take_over(source, capacity)
            }
            Some(source) => self.fork(source, capacity),
            None => {
                let bytes = self.ledger.spec.bytes(capacity);
                self.cache.make_room(&mut self.ledger, bytes, Evict::Whole);
                self.ledger.create(capacity)
            }
        });

        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(reused);
            self.totals.prompt_tokens += sequence.prompt.tokens.len() as u64;
            self.totals.cached_tokens += reused as u64;
            draft.started.push(id);
        }
        draft.record.involved.insert(id);
        self.sequences.insert(id, sequence);
    }

    fn take_over(&mut self, source: Source, capacity: usize) -> State {
        let mut state = self.cache.take(source.id).expect("the source is cached");
        self.ledger.rewind(&mut state, source.reusable);
        // Shrink before evicting, and grow after.
        let smaller = capacity.min(state.capacity);
        self.ledger.resize(&mut state, smaller);
        let growth = self.ledger.spec.bytes(capacity) - self.ledger.bytes(&state);
        self.cache.make_room(&mut self.ledger, growth, Evict::Whole);
        self.ledger.resize(&mut state, capacity);
        state
    }

    fn fork(&mut self, source: Source, capacity: usize) -> State {
        // Nearly all prompts share a few tokens, and that should not keep a stale prefix alive.
        if source.reusable.seen >= source.surplus {
            self.cache.touch(source.id);
        }
        let bytes = self.ledger.spec.bytes(capacity);
        self.cache.make_room(&mut self.ledger, bytes, Evict::Sparing(source.id));
        self.ledger.fork(source.id, source.reusable, capacity)
    }
}
