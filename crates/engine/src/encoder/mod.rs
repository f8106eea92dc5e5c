//! A model that embeds or reranks, on the worker thread, and the handle through which other threads reach it.

mod queue;

use std::sync::{Arc, Mutex, OnceLock, mpsc};

use tailrace_types::{EncoderInfo, EncoderInput, EngineError};
use tokio::sync::{Semaphore, oneshot};

use crate::{Lease, Served, Stats, Worker};
pub use queue::{BatchSize, EncoderRunner};
use queue::{Job, Queue};

/// Clones share one model, which is unloaded when the last is gone.
#[derive(Clone)]
pub struct EncoderEngine {
    info: Arc<OnceLock<EncoderInfo>>,
    lease: Lease,
    jobs: mpsc::Sender<Job>,
    max_requests: usize,
    /// A permit for each further request that may be open.
    places: Arc<Semaphore>,
    stats: Arc<Mutex<Stats>>,
}

impl EncoderEngine {
    /// Returns at once, while `load` runs on the worker thread.
    pub fn start(
        worker: &Worker,
        max_requests: usize,
        load: impl FnOnce() -> Result<Box<dyn EncoderRunner>, String> + Send + 'static,
    ) -> Self {
        let (jobs, arrivals) = mpsc::channel();
        let stats = Arc::default();
        let for_queue = Arc::clone(&stats);
        let info = Arc::new(OnceLock::new());
        let for_load = Arc::clone(&info);
        let served = move || -> Result<Box<dyn Served>, String> {
            let runner = load()?;
            for_load.get_or_init(|| runner.info().clone());
            Ok(Box::new(Queue::new(runner, arrivals, for_queue)))
        };
        let lease = worker.load(served, |_| {});
        let max_requests = max_requests.min(Semaphore::MAX_PERMITS);
        Self { info, lease, jobs, max_requests, places: Arc::new(Semaphore::new(max_requests)), stats }
    }

    /// Only once the lease has been ready.
    pub fn info(&self) -> &EncoderInfo {
        self.info.get().expect("the model has loaded")
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Refuses an input that the model cannot take. Its length is the caller's to limit.
    pub fn check(&self, input: &EncoderInput) -> Result<(), EngineError> {
        let vocab_size = self.info().vocab_size;
        match input.tokens.iter().find(|&&id| id as usize >= vocab_size) {
            Some(&id) => Err(EngineError::UnknownToken { id, vocab_size }),
            None if input.tokens.is_empty() => Err(EngineError::EmptyPrompt),
            None => Ok(()),
        }
    }

    /// An output for each input, all of which have passed [`Self::check`]. Dropping the future cancels the work.
    pub async fn encode(&self, inputs: Vec<EncoderInput>) -> Result<Vec<Vec<f32>>, EngineError> {
        self.lease.require_ready()?;
        let _place = self.places.try_acquire().map_err(|_| EngineError::QueueFull { waiting: self.stats().waiting })?;
        let (reply, outputs) = oneshot::channel();
        self.jobs.send(Job::new(inputs, reply)).ok();
        self.lease.wake();
        // If the model ends, the job is dropped unanswered, and the lease tells why.
        tokio::select! {
            biased;
            Ok(outputs) = outputs => outputs,
            error = self.lease.unavailable() => Err(error),
        }
    }

    /// A request is running while it has an input in the batch under way.
    pub fn stats(&self) -> Stats {
        let stats = *queue::lock(&self.stats);
        let open = self.max_requests - self.places.available_permits();
        let running = stats.running.min(open);
        Stats { running, waiting: open - running, ..stats }
    }
}
