//! Starts waiting sequences in order, each from as much of its prompt as is cached.

use tailrace_kv_cache::Hit;
use tailrace_types::{BLOCK_SIZE, SequenceId};

use crate::{
    history::Position,
    scheduler::Scheduler,
    sequence::{OnDisk, Restore, Running, Sequence},
    step::{PlanBuilder, Turn},
};

/// A mark where two prompts part must save this many tokens.
const WORTH_A_MARK: usize = BLOCK_SIZE;

/// How a waiting sequence would start.
pub(crate) struct Start {
    hit: Hit,
    position: Position,
    /// How many tokens memory has, if the rest of `position` is on disk.
    in_memory: usize,
    limit: usize,
}

impl Scheduler {
    /// Nothing overtakes a sequence that waits for memory, so a large one cannot starve.
    pub(crate) fn admit(&mut self, turn: Turn, builder: &mut PlanBuilder) {
        while matches!(turn, Turn::Everyone)
            && self.in_flight.is_empty()
            && let Some(victim) = self.displaced()
        {
            self.preempt(victim);
        }
        for (_, id) in self.queue() {
            if !turn.admits(&self.sequences[&id]) {
                continue;
            }
            let Some(start) = self.room_for(&self.sequences[&id]) else { return };
            if !self.waits_for_older(id, start.in_memory, start.position.tokens) {
                self.start(id, start, builder);
            }
        }
    }

    /// `None` if there is no seat or no memory for it.
    pub(crate) fn room_for(&self, sequence: &Sequence) -> Option<Start> {
        if self.running().count() >= self.limits.model.max_sequences {
            return None;
        }
        let history = &sequence.history;
        let limit = self.cache.reuse_limit(sequence);
        let (mut hit, mut position) = self.cache.lookup(sequence, limit);
        let in_memory = position.tokens;
        if let OnDisk::Prefix(stored) = sequence.on_disk
            && (in_memory + 1..=limit).contains(&stored.tokens)
        {
            hit = self.cache.allocator.match_for_restore(history.root(stored.trims), &history.entries(stored));
            position = stored;
        }
        let tiles = sequence.tiles_after(position.tokens).map(|(_, tile)| (tile.key, self.limits.encoding_bytes(tile)));
        let fits = self.cache.allocator.can_open(&hit, sequence.room_at(position))
            && self.cache.encodings.can_pin(&tiles.collect());
        fits.then_some(Start { hit, position, in_memory, limit })
    }

    fn start(&mut self, id: SequenceId, start: Start, builder: &mut PlanBuilder) {
        let Start { hit, position, in_memory, limit } = start;
        let sequence = self.sequences.get_mut(&id).expect("the sequence is waiting");
        let cache = &mut self.cache;
        let tiles = || sequence.tiles_after(position.tokens);
        let sizes = tiles().map(|(_, tile)| (tile.key, self.limits.encoding_bytes(tile)));
        cache.encodings.pin(sizes, &mut cache.allocator.actions);
        let allocation = cache.allocator.open(&hit, sequence.room_at(position));
        let restore = (position.tokens > in_memory).then(|| {
            let unread = cache.allocator.units_to_restore(&allocation, &sequence.history.entries(position)).into();
            Restore { until: position, in_memory, unread, reading: Vec::new() }
        });
        let mut running = Running {
            allocation,
            num_computed_tokens: sequence.history.position(hit.entries(), position.trims).tokens,
            trims: position.trims,
            marks: Vec::new(),
            checkpoints: Vec::new(),
            preserved: hit.entries(),
            pinned_tiles: tiles().map(|(index, _)| index).collect(),
            restore,
        };
        if cache.is_on() {
            running.marks = sequence.likely_marks();
            running.marks.retain(|mark| *mark >= position.tokens);
            // Two prompts have parted here with nothing to resume from, and more are likely to.
            let parting = sequence.history.position(hit.matched, position.trims).tokens;
            if parting >= position.tokens + WORTH_A_MARK
                && running.marks.iter().all(|mark| mark.abs_diff(parting) >= WORTH_A_MARK)
            {
                running.add_mark(parting);
            }
        }
        let is_restoring = running.restore.is_some();
        sequence.running = Some(running);
        if !is_restoring {
            self.count_hit(id, limit, 0, builder);
        }
        builder.record.involved.insert(id);
    }

    /// Notes what the cache gave a sequence that is about to compute, `restored` tokens of it from disk.
    pub(crate) fn count_hit(&mut self, id: SequenceId, limit: usize, restored: usize, builder: &mut PlanBuilder) {
        let sequence = self.sequences.get_mut(&id).expect("the sequence is running");
        let hit = sequence.num_computed_tokens();
        if sequence.needs_prompt_logprobs() && hit > sequence.reported_logprobs.len() {
            let known = &self.cache.known_logprobs(sequence)[sequence.reported_logprobs.len()..hit];
            sequence.reported_logprobs.extend(known.iter().copied().cloned());
        }
        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(hit);
            sequence.cache_miss = self.cache.seen.explain(sequence, hit, limit);
            self.totals.prompt_tokens += sequence.prompt().tokens.len() as u64;
            self.totals.cached_tokens += hit as u64;
            self.totals.restored_tokens += restored as u64;
            builder.started.push(id);
        }
    }
}
