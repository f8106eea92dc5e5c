//! The scheduler's interface, and the order in which a step is planned.

use std::collections::{BTreeMap, VecDeque};

use tailrace_types::{EngineError, Plan, Request, Sampling, TokenId};

use crate::{
    Limits, SequenceId, Stats,
    cache::Cache,
    failure::Turn,
    ledger::Ledger,
    sequence::Sequence,
    step::{Draft, Record},
};

/// Each `plan` is followed, in order, by a `commit`, unless `fail` voids it. One step may be planned ahead.
#[derive(Debug)]
pub struct Scheduler {
    pub(crate) limits: Limits,
    /// Oldest first, running or not.
    pub(crate) sequences: BTreeMap<SequenceId, Sequence>,
    pub(crate) ledger: Ledger,
    pub(crate) cache: Cache,
    pub(crate) in_flight: VecDeque<Record>,
    /// Only the totals are kept up to date.
    pub(crate) totals: Stats,
    /// Whether a shorter prompt went ahead of the oldest in the last step.
    pub(crate) oldest_overtaken: bool,
    /// Whether the last step ran a suspect alone.
    pub(crate) ran_alone: bool,
}

#[derive(Debug)]
pub struct Step {
    pub plan: Plan,
    /// The sequences that leave the queue for the first time.
    pub started: Vec<SequenceId>,
}

/// What a sequence's next token depends on.
#[derive(Debug, Clone, Copy)]
pub struct Drawing<'a> {
    pub sampling: &'a Sampling,
    pub prompt: &'a [TokenId],
    pub generated: &'a [TokenId],
    pub logprobs: Option<usize>,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            sequences: BTreeMap::new(),
            ledger: Ledger::new(limits.model.state, limits.model.state_budget),
            cache: Cache::new(limits.config.prefix_cache_bytes),
            in_flight: VecDeque::new(),
            totals: Stats::default(),
            oldest_overtaken: false,
            ran_alone: false,
            limits,
        }
    }

    /// Queues a request, whose constraint the caller steps. Those that one client sent together share a `group`.
    pub fn add(&mut self, id: SequenceId, group: SequenceId, request: Request) -> Result<(), EngineError> {
        self.limits.check(&request.prompt)?;
        self.sequences.insert(id, Sequence::new(request, group, &self.limits));
        Ok(())
    }

    /// Ends a sequence without an event, and caches what it has computed. Does nothing if it has already ended.
    pub fn cancel(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.release(&mut self.cache, &mut self.ledger);
        }
    }

    /// `None` means that there is nothing to do until the next `commit` or `add`. A plan may have no chunks.
    pub fn plan(&mut self) -> Option<Step> {
        let turns = self.turns()?;
        // Not done when the last chunk of a tile is planned: an eviction in that plan would come before the chunk.
        for sequence in self.sequences.values_mut() {
            sequence.unpin_tiles_before(sequence.seen(), &mut self.cache, &mut self.ledger);
        }

        let mut draft = Draft::default();
        for turn in turns {
            if self.grow(turn, &mut draft) {
                self.admit(turn, &mut draft);
            }
            self.fill_batch(turn, &mut draft);
            if !draft.record.involved.is_empty() {
                self.ran_alone = matches!(turn, Turn::Alone(_));
                break;
            }
        }

        let Draft { chunks, started, mut record } = draft;
        let plan = Plan { actions: std::mem::take(&mut self.ledger.actions), chunks };
        if plan.actions.is_empty() && plan.chunks.is_empty() {
            return None;
        }
        record.note_touched(&plan);
        self.in_flight.push_back(record);
        Some(Step { plan, started })
    }

    /// Whose tokens the step last planned draws, in order.
    pub fn draws(&self) -> impl Iterator<Item = SequenceId> {
        let reads = self.in_flight.back().into_iter().flat_map(|record| &record.reads);
        reads.filter(|read| read.draws).map(|read| read.sequence)
    }

    /// `None` if the sequence has ended, as it may have since a step was planned ahead for it.
    pub fn drawing(&self, id: SequenceId) -> Option<Drawing<'_>> {
        self.sequences.get(&id).map(|sequence| Drawing {
            sampling: &sequence.sampling,
            prompt: &sequence.prompt.tokens,
            generated: sequence.generated(),
            logprobs: sequence.logprobs,
        })
    }

    pub fn stats(&self) -> Stats {
        let running = self.running().count();
        Stats {
            running,
            waiting: self.sequences.len() - running,
            kv_cache_bytes: self.ledger.used,
            state_budget: self.ledger.budget,
            prefix_cache_bytes: self.cache.bytes(&self.ledger),
            ..self.totals
        }
    }

    /// Oldest first.
    pub(crate) fn running(&self) -> impl DoubleEndedIterator<Item = (SequenceId, &Sequence)> {
        self.sequences.iter().filter(|(_, sequence)| sequence.state.is_some()).map(|(id, sequence)| (*id, sequence))
    }

    /// Sends a sequence back to the queue, to be recomputed from whatever the cache still has by then.
    pub(crate) fn preempt(&mut self, id: SequenceId) {
        self.totals.preemptions += 1;
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.release(&mut self.cache, &mut self.ledger);
        }
    }
}
