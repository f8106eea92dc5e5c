//! Chooses each step's drafts, from how often such guesses have come true and what verifying them has cost.
//!
//! `docs/speculation.md` has a worked case.

mod acceptance;
mod costs;
mod lookup;
mod model;
mod ngrams;
mod stream;

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use acceptance::Acceptance;
use costs::{Costs, Timed};
use stream::Stream;
use tailrace_scheduler::Scheduler;
use tailrace_types::{Plan, Request, TokenId};

use crate::{Drafting, Runner, StepError, constraints::Constraints, shared::RequestId};

/// For one sequence in one step.
const MOST_DRAFTS: usize = 15;
/// The share of the time that may go on guesses of which none is worth verifying.
const PROBING_SHARE: f32 = 0.01;
/// In steps. It bounds the harm of one timing that was disturbed.
const LONGEST_REST: u64 = 64;

pub(crate) struct Speculator {
    drafting: Drafting,
    streams: HashMap<RequestId, Stream>,
    /// Over all requests.
    acceptance: Acceptance,
    costs: Costs,
    /// For each step in flight, what to record with its time.
    in_flight: VecDeque<Option<Timed>>,
    /// The step at which the draft model last ran.
    last_pass: u64,
    /// No guesses are made before this step.
    rests_until: u64,
}

/// What drafting for a step needs to reach.
pub(crate) struct Stepping<'a> {
    pub scheduler: &'a mut Scheduler,
    pub constraints: &'a mut Constraints,
    pub runner: &'a mut dyn Runner,
}

impl Speculator {
    pub fn new(drafting: Drafting) -> Self {
        Self {
            drafting,
            streams: HashMap::new(),
            acceptance: Acceptance::default(),
            costs: Costs::default(),
            in_flight: VecDeque::new(),
            last_pass: 0,
            rests_until: 0,
        }
    }

    /// Takes the request's prediction and drafter.
    pub fn insert(&mut self, id: RequestId, request: &mut Request) {
        if self.drafting != Drafting::Off || request.drafter.is_some() {
            self.streams.insert(id, Stream::new(request, self.acceptance.as_prior()));
        }
    }

    pub fn remove(&mut self, id: RequestId) {
        self.streams.remove(&id);
    }

    /// Whether to wait for the step in flight, so that the next can carry drafts. It judges by the guesses of one token
    /// ago, so a batch with nothing worth verifying keeps its look-ahead.
    pub fn would_draft(&mut self, scheduler: &Scheduler, constraints: &mut Constraints) -> bool {
        let Some(batch) = self.decoding(scheduler) else { return false };
        let start = Instant::now();
        if self.has_own_drafter(&batch) {
            return true;
        } else if !self.refresh(&batch, scheduler, constraints) {
            return false;
        }
        let rows = scheduler.spare_rows();
        let pays =
            self.lengths(&batch, rows, 0).iter().any(|&length| length > 0) || self.is_worth_a_pass(&batch, rows, 0);
        if !pays {
            self.rest(start.elapsed());
        }
        pays
    }

    /// Is called for every plan, before it is submitted.
    pub fn add_drafts(&mut self, plan: &mut Plan, mut stepping: Stepping<'_>) -> Result<(), StepError> {
        let Some(batch) = self.decoding(stepping.scheduler) else {
            self.in_flight.push_back(None);
            return Ok(());
        };
        self.index(&batch, stepping.scheduler);
        let rows = stepping.scheduler.spare_rows();
        let start = Instant::now();
        let mut drafting = Duration::ZERO;
        if self.in_flight.is_empty() && self.has_own_drafter(&batch) {
            for (index, id) in batch.iter().enumerate() {
                let drafter = self.streams.get_mut(id).and_then(|stream| stream.own_drafter.as_mut());
                let (Some(drafter), Some(context)) = (drafter, stepping.scheduler.sampling_context(*id)) else {
                    continue;
                };
                let drafts = drafter.propose(context.prompt, context.generated, MOST_DRAFTS);
                stepping.attach(plan, index, drafts);
            }
        } else if self.in_flight.is_empty() && self.refresh(&batch, stepping.scheduler, stepping.constraints) {
            let passes;
            (passes, drafting) = self.run_model(&batch, plan, &mut stepping)?;
            for (index, length) in self.lengths(&batch, rows, passes).into_iter().enumerate() {
                let (guesses, _) = self.streams[&batch[index]].best();
                stepping.attach(plan, index, guesses[..length].iter().map(|guess| guess.token).collect());
            }
            if stepping.scheduler.spare_rows() == rows {
                self.rest(start.elapsed().saturating_sub(drafting));
            }
        }
        let drafts = rows - stepping.scheduler.spare_rows();
        self.in_flight.push_back(Some(Timed { sequences: batch, drafts, drafting }));
        Ok(())
    }

    /// The oldest step in flight has ended, `time` after the one before.
    pub fn step_ended(&mut self, time: Duration, looks_ahead: bool) {
        if let Some(step) = self.in_flight.pop_front().flatten() {
            self.costs.record_step(step, time, looks_ahead);
        }
    }

    pub fn steps_failed(&mut self) {
        self.in_flight.clear();
    }

    /// The sequences of the step last planned, if it has room for drafts.
    fn decoding(&self, scheduler: &Scheduler) -> Option<Vec<RequestId>> {
        let has_room = !self.streams.is_empty() && scheduler.spare_rows() > 0;
        has_room.then(|| scheduler.sampling_sequences().map(|(id, _)| id).collect())
    }

    fn has_own_drafter(&self, batch: &[RequestId]) -> bool {
        batch.iter().any(|id| self.streams.get(id).is_some_and(|stream| stream.own_drafter.is_some()))
    }

    /// A long prompt is indexed in its first plain step, so that the time does not count as guessing in vain.
    fn index(&mut self, batch: &[RequestId], scheduler: &Scheduler) {
        for &id in batch {
            if let (Some(stream), Some(context)) = (self.streams.get_mut(&id), scheduler.sampling_context(id)) {
                stream.lookup.index(context.prompt, context.generated);
            }
        }
    }

    /// Brings the guesses up to date. False if the step must be a plain one.
    fn refresh(&mut self, batch: &[RequestId], scheduler: &Scheduler, constraints: &mut Constraints) -> bool {
        self.costs.steps() >= self.rests_until
            && self.costs.has_baseline(batch)
            && batch.iter().all(|&id| {
                let (Some(stream), Some(context)) = (self.streams.get_mut(&id), scheduler.sampling_context(id)) else {
                    return false;
                };
                stream.refresh(context, || constraints.forced(id, context.generated), &mut self.acceptance);
                true
            })
    }

    /// After guessing in vain. With many long prompts on a fast GPU, doing so at every step would hold the device up.
    fn rest(&mut self, wasted: Duration) {
        let steps = self.costs.in_steps(wasted).unwrap_or(0.0) / PROBING_SHARE;
        self.rests_until = self.costs.steps() + LONGEST_REST.min(steps as u64);
    }

    fn lengths(&self, batch: &[RequestId], rows: usize, passes: usize) -> Vec<usize> {
        self.costs.choose(&self.chances(batch), rows, passes).lengths
    }

    fn chances(&self, batch: &[RequestId]) -> Vec<Vec<f32>> {
        batch.iter().map(|id| self.streams[id].best().1).collect()
    }
}

impl Stepping<'_> {
    /// Gives a chunk as many of these drafts as the vocabulary, the scheduler and its constraint allow.
    fn attach(&mut self, plan: &mut Plan, index: usize, mut drafts: Vec<TokenId>) {
        let id = plan.chunks[index].sequence;
        // A tokenizer, or a draft model, may have more tokens than the model has embeddings.
        let known = drafts.iter().take_while(|&&draft| (draft as usize) < self.runner.info().vocab_size).count();
        drafts.truncate(self.scheduler.reserve_drafts(plan, index, known));
        if let Some(context) = self.scheduler.sampling_context(id) {
            self.constraints.admit_drafts(id, context.generated, &mut drafts);
        }
        self.scheduler.set_drafts(plan, index, drafts);
    }
}
