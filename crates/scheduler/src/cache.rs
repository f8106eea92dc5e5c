//! The prefix cache as sequences see it: where one can start, and what it leaves behind.

use tailrace_kv_cache::{Hit, KvAllocator, PrefixMemo};
use tailrace_types::{BLOCK_SIZE, Logprobs};

use crate::{
    disk::Disk,
    encodings::Encodings,
    history::Position,
    limits::Limits,
    misses::SeenPrefixes,
    sequence::{Sequence, reaches},
};

/// The books of one block take about 1 KiB of host memory, however small the block is.
const MAX_REMEMBERED_BLOCKS: usize = 1 << 16;
/// To tell an eviction from a cold start, tokens are remembered for this many times as long as their blocks can be.
const SEEN_PER_CACHED: usize = 4;
const FEWEST_SEEN_BLOCKS: usize = 1 << 11;
const LOGPROB_BLOCKS: usize = (32 << 10) / BLOCK_SIZE;

#[derive(Debug)]
pub(crate) struct PrefixCache {
    pub allocator: KvAllocator,
    pub encodings: Encodings,
    pub seen: SeenPrefixes,
    pub disk: Option<Disk>,
    /// Of recent prompts that asked for them. A first token has none.
    logprobs: PrefixMemo<Option<Logprobs>>,
    budget: usize,
}

impl PrefixCache {
    pub fn new(limits: &Limits, has_disk: bool) -> Self {
        let budget = limits.prefix_cache_bytes();
        let pool = limits.model.pool;
        let blocks = pool.full_blocks.min(budget / limits.model.kv_cache.full_block_bytes.max(1));
        Self {
            allocator: KvAllocator::new(limits.kv_cache(), pool, budget > 0),
            encodings: Encodings::new(pool.encoding_bytes),
            seen: SeenPrefixes::new((blocks * SEEN_PER_CACHED).clamp(FEWEST_SEEN_BLOCKS, MAX_REMEMBERED_BLOCKS)),
            disk: (has_disk && budget > 0).then(Disk::default),
            logprobs: PrefixMemo::new(LOGPROB_BLOCKS),
            budget,
        }
    }

    pub fn is_on(&self) -> bool {
        self.budget > 0
    }

    pub fn used_bytes(&self) -> usize {
        self.allocator.used_bytes() + self.encodings.used_bytes()
    }

    pub fn evictable_bytes(&self) -> usize {
        self.allocator.evictable_bytes() + self.encodings.evictable_bytes()
    }

    /// How many tokens may come from the cache. Sampling needs the last one's logits, and a log-probability that is
    /// not remembered needs those of the token before.
    pub fn reuse_limit(&self, sequence: &Sequence) -> usize {
        let last = sequence.history.len() - 1;
        match sequence.needs_prompt_logprobs() {
            true => self.known_logprobs(sequence).len().max(sequence.reported).min(last),
            false => last,
        }
    }

    /// The remembered log-probabilities of a prompt's tokens after the first.
    pub fn known_logprobs(&self, sequence: &Sequence) -> Vec<&Logprobs> {
        let symbols = sequence.history.symbols(0..self.rememberable_logprobs(sequence));
        self.logprobs.recall(sequence.logprobs_root(), &symbols).values.into_iter().flatten().collect()
    }

    /// Past a trim they also depend on what was kept, so they are not remembered.
    pub fn rememberable_logprobs(&self, sequence: &Sequence) -> usize {
        sequence.prompt().tokens.len().min(sequence.history.window.cap).min(self.logprobs.capacity())
    }

    /// The furthest position within `limit` tokens that the cache can resume from.
    pub fn lookup(&self, sequence: &Sequence, limit: usize) -> (Hit, Position) {
        let history = &sequence.history;
        let cached = history
            .resumable(limit)
            .filter(|(end, _)| end.trims == 0 || self.allocator.has_root(history.root(end.trims)));
        let mut hits = cached.filter_map(|(end, least)| {
            let hit = self.allocator.match_prefix(history.root(end.trims), &history.entries(end));
            let position = history.position(hit.entries(), end.trims);
            (end.trims == 0 || hit.entries() >= least).then_some((hit, position))
        });
        hits.next().expect("any sequence can start from nothing")
    }

    /// Records that a running sequence's first `tokens` have been computed, and caches the marks among them.
    pub fn advance(&mut self, sequence: &mut Sequence, tokens: usize) {
        let before = sequence.num_committed_tokens();
        let prompt_tokens = sequence.prompt().tokens.len();
        let running = sequence.running.as_mut().expect("the sequence is running");
        let allocation = &mut running.allocation;
        self.allocator.commit(allocation, &sequence.history.symbols(before..tokens));

        let trimmed = sequence.history.window.trimmed(running.trims).len();
        let passed = running.marks.partition_point(|mark| *mark <= tokens);
        for mark in running.marks.drain(..passed).collect::<Vec<_>>() {
            // A recurrent state is copied as the next chunk is planned, and that may be still to come.
            if mark == running.num_computed_tokens && allocation.slot().is_some() {
                running.marks.insert(0, mark);
                continue;
            }
            self.allocator.checkpoint(allocation, mark - trimmed);
            running.checkpoints.push(mark);
            running.preserved = running.preserved.max(mark - trimmed);
            if let Some(disk) = &mut self.disk {
                disk.offer(self.allocator.units_to_store(allocation, mark - trimmed, true));
            }
        }
        if let Some(disk) = self.disk.as_mut().filter(|_| tokens < prompt_tokens && running.trims == 0) {
            disk.offer(self.allocator.units_to_store(allocation, tokens, false));
        }
        self.allocator.slide(allocation);

        if self.is_on() && (before..tokens).contains(&(prompt_tokens - 1)) {
            self.seen.record(sequence, self.allocator.resumes_anywhere());
            self.remember_logprobs(sequence);
        }
    }

    fn remember_logprobs(&mut self, sequence: &mut Sequence) {
        let logprobs = std::mem::take(&mut sequence.reported_logprobs);
        if !logprobs.is_empty() {
            // A request that was cancelled has only some.
            let symbols = sequence.history.symbols(0..self.rememberable_logprobs(sequence).min(logprobs.len() + 1));
            self.logprobs.record(sequence.logprobs_root(), &symbols, |index, value| {
                *value = index.checked_sub(1).map(|before| logprobs[before].clone());
            });
        }
    }

    pub fn unpin_tiles_before(&mut self, sequence: &mut Sequence, tokens: usize) {
        let tiles = &sequence.history.prompt.tiles;
        let Some(running) = &mut sequence.running else { return };
        for index in running.pinned_tiles.extract_if(.., |index| !reaches(&tiles[*index], tokens)) {
            self.encodings.unpin(tiles[index].key, self.allocator.tick());
        }
    }

    /// Takes back all that a sequence holds, and keeps what it has computed. It must have no step in flight.
    pub fn release(&mut self, sequence: &mut Sequence) {
        let committed = sequence.num_committed_tokens();
        let Some(running) = sequence.running.as_mut().filter(|running| self.budget > 0 && running.restore.is_none())
        else {
            return self.free(sequence);
        };
        // It is ahead of its history if a stop token came among its drafts.
        if running.num_computed_tokens == committed {
            // Entries that a trim has just moved are not in the tree yet.
            self.allocator.commit(&mut running.allocation, &[]);
            self.allocator.checkpoint_end(&running.allocation);
            running.checkpoints.push(committed);
            if let Some(disk) = &mut self.disk {
                disk.offer(self.allocator.units_to_store(&running.allocation, running.allocation.committed(), true));
            }
        }
        self.seen.record(sequence, self.allocator.resumes_anywhere());
        self.free(sequence);
    }

    /// The same, but caches nothing more.
    pub fn free(&mut self, sequence: &mut Sequence) {
        self.unpin_tiles_before(sequence, usize::MAX);
        sequence.running.take().into_iter().for_each(|running| self.allocator.free(running.allocation));
    }

    /// The same, for a sequence whose entries may be NaN.
    pub fn purge(&mut self, sequence: &mut Sequence) {
        self.unpin_tiles_before(sequence, usize::MAX);
        sequence.running.take().into_iter().for_each(|running| self.allocator.purge(running.allocation));
    }

    /// Evicts what was used least recently, until the rest is within the cache's size.
    pub fn enforce_budget(&mut self) {
        while self.evictable_bytes() > self.budget || self.allocator.evictable_blocks() > MAX_REMEMBERED_BLOCKS {
            let block_used = self.allocator.least_recent().map_or(u64::MAX, |(used, _)| used);
            match self.encodings.least_recent().filter(|(used, _)| *used < block_used) {
                Some((_, key)) => self.encodings.discard(key, &mut self.allocator.actions),
                None => drop(self.allocator.evict()),
            }
        }
    }
}
