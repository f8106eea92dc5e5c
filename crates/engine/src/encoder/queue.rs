//! An encoder's open requests, and the ragged batches that their inputs are packed into.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
};

use tailrace_types::{EncoderInfo, EncoderInput, EngineError};
use tokio::sync::oneshot;

use crate::{MemoryUse, Served, Stats, StepError};

/// Runs one batch at a time on a device. It is made on the worker thread and never leaves it.
pub trait EncoderRunner {
    fn info(&self) -> &EncoderInfo;

    fn batch_size(&self) -> BatchSize;

    /// Begins a batch, in place of any that is under way.
    fn start(&mut self, inputs: &[&EncoderInput]) -> Result<(), StepError>;

    /// Does a short part of the batch, and returns its outputs after the last. `waits` leaves the device idle.
    fn advance(&mut self, waits: bool) -> Result<Option<Vec<Vec<f32>>>, StepError>;

    fn memory(&self) -> MemoryUse;
}

/// The most that a batch holds. An input with more tokens is a batch by itself.
#[derive(Debug, Clone, Copy)]
pub struct BatchSize {
    pub tokens: usize,
    pub inputs: usize,
}

type Reply = oneshot::Sender<Result<Vec<Vec<f32>>, EngineError>>;
type JobId = u64;

/// One request.
pub(super) struct Job {
    inputs: Vec<EncoderInput>,
    /// Of its first inputs.
    outputs: Vec<Vec<f32>>,
    reply: Reply,
}

impl Job {
    pub fn new(inputs: Vec<EncoderInput>, reply: Reply) -> Self {
        Self { inputs, outputs: Vec::new(), reply }
    }
}

pub(super) struct Queue {
    runner: Box<dyn EncoderRunner>,
    arrivals: mpsc::Receiver<Job>,
    jobs: BTreeMap<JobId, Job>,
    next_id: JobId,
    /// The next batch begins with the first job from here on.
    turn: JobId,
    /// The job of each input of the batch under way.
    batch: Vec<JobId>,
    stats: Arc<Mutex<Stats>>,
}

pub(super) fn lock(stats: &Mutex<Stats>) -> MutexGuard<'_, Stats> {
    stats.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Queue {
    pub fn new(runner: Box<dyn EncoderRunner>, arrivals: mpsc::Receiver<Job>, stats: Arc<Mutex<Stats>>) -> Self {
        lock(&stats).memory = runner.memory();
        Self { runner, arrivals, jobs: BTreeMap::new(), next_id: 0, turn: 0, batch: Vec::new(), stats }
    }

    /// Jobs add an input each in turn, so a small request never waits for the end of a large one.
    fn start_batch(&mut self) -> Result<(), StepError> {
        let size = self.runner.batch_size();
        let in_turn = self.jobs.range(self.turn..).chain(self.jobs.range(..self.turn));
        let mut waiting: Vec<_> = in_turn.map(|(&id, job)| (id, job.inputs[job.outputs.len()..].iter())).collect();
        let mut inputs = Vec::new();
        let mut tokens = 0;
        let mut passed_over = None;
        while !waiting.is_empty() {
            waiting.retain_mut(|(id, rest)| {
                let Some(input) = rest.next() else { return false };
                let fits =
                    inputs.is_empty() || inputs.len() < size.inputs && tokens + input.tokens.len() <= size.tokens;
                if fits {
                    tokens += input.tokens.len();
                    inputs.push(input);
                    self.batch.push(*id);
                } else {
                    passed_over.get_or_insert(*id);
                }
                fits
            });
        }
        self.turn = passed_over.unwrap_or(self.next_id);
        let mut stats = lock(&self.stats);
        stats.running = self.jobs.keys().filter(|id| self.batch.contains(id)).count();
        stats.encoder_batches += 1;
        stats.encoder_inputs += inputs.len() as u64;
        stats.prompt_tokens += tokens as u64;
        drop(stats);
        self.runner.start(&inputs)
    }

    fn work(&mut self, is_contended: bool) -> Result<(), StepError> {
        if self.batch.is_empty() {
            self.start_batch()?;
        }
        let Some(outputs) = self.runner.advance(is_contended)? else { return Ok(()) };
        for (id, output) in std::mem::take(&mut self.batch).into_iter().zip(outputs) {
            if !output.iter().all(|value| value.is_finite()) {
                self.fail(id, "the model's output is not a number; try --dtype bf16 or --dtype f32");
            } else if let Some(job) = self.jobs.get_mut(&id) {
                job.outputs.push(output);
            }
        }
        Ok(())
    }

    fn fail(&mut self, id: JobId, cause: &str) {
        if let Some(job) = self.jobs.remove(&id) {
            job.reply.send(Err(EngineError::Failed(cause.into()))).ok();
        }
    }

    /// Answers the jobs that are done, and forgets those whose clients have left.
    fn sweep(&mut self) {
        for (_, job) in
            self.jobs.extract_if(.., |_, job| job.outputs.len() == job.inputs.len() || job.reply.is_closed())
        {
            job.reply.send(Ok(job.outputs)).ok();
        }
        if !self.batch.iter().any(|id| self.jobs.contains_key(id)) {
            self.batch.clear();
            lock(&self.stats).running = 0;
        }
    }
}

impl Served for Queue {
    fn step(&mut self, is_contended: bool) -> Result<bool, StepError> {
        for job in self.arrivals.try_iter() {
            self.jobs.insert(self.next_id, job);
            self.next_id += 1;
        }
        self.sweep();
        let has_work = !self.jobs.is_empty();
        match if has_work { self.work(is_contended) } else { Ok(()) } {
            Ok(()) => {}
            Err(StepError::Failed(cause) | StepError::CacheLost(cause)) => {
                tracing::warn!(?cause, "a batch failed");
                std::mem::take(&mut self.batch).into_iter().for_each(|id| self.fail(id, &cause));
            }
            Err(fatal) => return Err(fatal),
        }
        lock(&self.stats).memory = self.runner.memory();
        self.sweep();
        Ok(has_work)
    }
}
