//! The scheduler's interface, and the order in which a step is planned.

use std::collections::{BTreeMap, VecDeque};

use tailrace_types::{EngineError, Plan, Request, Sampling, SequenceId, TokenId};

use crate::{
    cache::PrefixCache,
    limits::Limits,
    sequence::{OnDisk, Sequence},
    stats::Stats,
    step::{PlanBuilder, StepRecord, Turn},
};

/// Each `plan` is followed, in order, by a `commit`, unless `fail` voids it. One step may be planned ahead.
#[derive(Debug)]
pub struct Scheduler {
    pub(crate) limits: Limits,
    /// Oldest first, running or not.
    pub(crate) sequences: BTreeMap<SequenceId, Sequence>,
    pub(crate) cache: PrefixCache,
    pub(crate) in_flight: VecDeque<StepRecord>,
    /// Only the totals are kept up to date.
    pub(crate) totals: Stats,
    /// Whether a shorter prompt went ahead of the oldest in the last step.
    pub(crate) oldest_overtaken: bool,
    /// Whether the last step was for suspects.
    pub(crate) ran_suspects: bool,
}

#[derive(Debug)]
pub struct Step {
    pub plan: Plan,
    /// The sequences that leave the queue for the first time.
    pub started: Vec<SequenceId>,
}

/// What a sequence's next token depends on.
#[derive(Debug, Clone, Copy)]
pub struct SamplingContext<'a> {
    pub sampling: &'a Sampling,
    pub prompt: &'a [TokenId],
    pub generated: &'a [TokenId],
    pub logprobs: Option<usize>,
}

impl Scheduler {
    /// With `has_disk`, the caller carries out `take_disk_requests` and passes the answers to `disk_reply`.
    pub fn new(limits: Limits, has_disk: bool) -> Self {
        Self {
            sequences: BTreeMap::new(),
            cache: PrefixCache::new(&limits, has_disk),
            in_flight: VecDeque::new(),
            totals: Stats::default(),
            oldest_overtaken: false,
            ran_suspects: false,
            limits,
        }
    }

    /// Queues a request, whose constraint and drafts are the caller's to handle. Ids ascend: a lower one is older, and has priority.
    /// Requests that one client sent together share a `group`.
    pub fn add(&mut self, id: SequenceId, group: SequenceId, request: Request) -> Result<(), EngineError> {
        self.limits.check(&request.prompt)?;
        let limit = request.prompt.tokens.len() - 1;
        self.sequences.insert(id, Sequence::new(request, group, &self.limits));
        self.probe_disk(id, limit);
        Ok(())
    }

    /// Ends a sequence without an event, and caches what it has computed. Does nothing if it has already ended.
    pub fn cancel(&mut self, id: SequenceId) {
        self.sequences.entry(id).and_modify(|sequence| sequence.ended = true);
        self.release_if_done(id);
        self.cache.enforce_budget();
    }

    pub fn cancel_all(&mut self) {
        Vec::from_iter(self.sequences.keys().copied()).into_iter().for_each(|id| self.cancel(id));
    }

    /// `None` means that there is nothing to do until the next `commit`, `add` or `disk_reply`. A plan may have no chunks.
    pub fn plan(&mut self) -> Option<Step> {
        if !self.in_flight.is_empty() && !self.can_look_ahead() {
            return None;
        }
        let mut builder = PlanBuilder::default();
        if self.in_flight.is_empty() {
            for sequence in self.sequences.values_mut().filter(|it| it.history.has_outgrown_short_context()) {
                self.cache.release(sequence);
                sequence.history.lengthen();
                sequence.on_disk = OnDisk::Nothing;
            }
        }
        if let Some(disk) = &mut self.cache.disk {
            builder.record.exports = disk.export(&mut self.cache.allocator, self.limits.model.kv_cache);
        }
        // Not done when the last chunk of a tile is planned: an eviction in that plan would come before the chunk.
        for sequence in self.sequences.values_mut() {
            self.cache.unpin_tiles_before(sequence, sequence.num_computed_tokens());
        }

        for turn in self.turns() {
            self.import_reads(turn, &mut builder);
            if self.grow(turn, &mut builder) {
                self.admit(turn, &mut builder);
            }
            self.fill_batch(turn, &mut builder);
            if !builder.record.involved.is_empty() {
                self.ran_suspects = matches!(turn, Turn::Suspects(_));
                break;
            }
        }
        self.request_reads();
        self.cache.enforce_budget();

        let PlanBuilder { chunks, started, mut record } = builder;
        let plan = Plan { actions: std::mem::take(&mut self.cache.allocator.actions), chunks };
        if plan.actions.is_empty() && plan.chunks.is_empty() && record.involved.is_empty() {
            return None;
        }
        record.note_written(&plan);
        self.in_flight.push_back(record);
        Some(Step { plan, started })
    }

    /// Preempting, trimming, finding a fault and going on after drafts all need to know how the step in flight ended.
    fn can_look_ahead(&self) -> bool {
        let needs_result = |sequence: &Sequence| sequence.needs_trim() || sequence.history.has_outgrown_short_context();
        self.in_flight.len() == 1
            && self.in_flight[0].chunks.iter().all(|chunk| chunk.drafts.is_empty())
            && self.sequences.values().all(|sequence| sequence.suspect.is_none())
            && self.sequences.values().all(|sequence| sequence.running.is_none() || !needs_result(sequence))
            && self.cache.allocator.can_allocate(self.running().filter_map(|(_, sequence)| sequence.wanted_room()))
            && self.displaced().is_none()
    }

    /// For the step last planned, in order: each sequence that samples, with its drafts. It has one more row than those.
    pub fn sampling_sequences(&self) -> impl Iterator<Item = (SequenceId, &[TokenId])> {
        let chunks = self.in_flight.back().into_iter().flat_map(|record| &record.chunks);
        chunks.filter(|chunk| chunk.sampled_rows > 0).map(|chunk| (chunk.sequence, chunk.drafts.as_slice()))
    }

    /// `None` if the sequence has ended, as it may have since a step was planned ahead for it.
    pub fn sampling_context(&self, id: SequenceId) -> Option<SamplingContext<'_>> {
        self.sequences.get(&id).filter(|sequence| !sequence.ended).map(|sequence| SamplingContext {
            sampling: &sequence.sampling,
            prompt: &sequence.prompt().tokens,
            generated: sequence.history.generated(),
            logprobs: sequence.logprobs,
        })
    }

    pub fn stats(&self) -> Stats {
        Stats {
            running: self.running().count(),
            waiting: self.sequences.values().filter(|sequence| sequence.running.is_none()).count(),
            kv_cache_bytes: self.cache.used_bytes(),
            kv_cache_budget: self.limits.model.kv_cache.pool_bytes(&self.limits.model.pool),
            prefix_cache_bytes: self.cache.evictable_bytes(),
            ..self.totals
        }
    }

    /// Panics if the books of the KV cache are wrong. It is slow, and meant for tests.
    pub fn check_integrity(&self) {
        let running = self.sequences.values().filter_map(|sequence| sequence.running.as_ref());
        self.cache.allocator.check_integrity(running.map(|running| &running.allocation));
        for (id, sequence) in self.running() {
            let Some(running) = sequence.running.as_ref().filter(|running| running.restore.is_none()) else { continue };
            let committed = sequence.history.position(running.allocation.committed(), running.trims);
            assert!(
                running.allocation.symbols() == sequence.history.entries(committed),
                "the entries of sequence {id}"
            );
        }
    }

    /// Oldest first.
    pub(crate) fn running(&self) -> impl Iterator<Item = (SequenceId, &Sequence)> + Clone {
        let all = self.sequences.iter().map(|(id, sequence)| (*id, sequence));
        all.filter(|(_, sequence)| sequence.running.is_some() && !sequence.ended)
    }

    /// Sends a sequence back to the queue, to be recomputed from whatever the cache still has by then.
    pub(crate) fn preempt(&mut self, id: SequenceId) {
        self.totals.preemptions += 1;
        self.cache.release(self.sequences.get_mut(&id).expect("the sequence is running"));
    }

    pub(crate) fn release_if_done(&mut self, id: SequenceId) {
        let has_ended = self.sequences.get(&id).is_some_and(|sequence| sequence.ended);
        if has_ended && self.in_flight.iter().all(|record| !record.involved.contains(&id)) {
            self.cache.release(&mut self.sequences.remove(&id).expect("the sequence was just seen"));
        }
    }
}
