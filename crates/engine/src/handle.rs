//! The handle through which other threads reach one generator.

use std::sync::Arc;

use tailrace_scheduler::Limits;
use tailrace_types::{EngineError, ModelInfo, Request};

use crate::{Config, DiskCache, EventStream, Health, Lease, Runner, Stats, Worker, shared::Shared, stepper::Stepper};

/// Clones share one model, which is unloaded when the last handle and stream are gone.
#[derive(Clone)]
pub struct Engine {
    config: Config,
    shared: Arc<Shared>,
    lease: Lease,
}

impl Engine {
    /// Returns at once, while `load` runs on a new worker thread.
    pub fn start(config: Config, load: impl FnOnce() -> Result<Box<dyn Runner>, String> + Send + 'static) -> Self {
        Self::start_on(&Worker::start(config.stall_timeout, || {}), config, None, load)
    }

    /// Beside the worker's other models.
    pub fn start_on(
        worker: &Worker,
        config: Config,
        disk: Option<DiskCache>,
        load: impl FnOnce() -> Result<Box<dyn Runner>, String> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::new(worker.control().clone()));
        let for_stepper = Arc::clone(&shared);
        let for_failure = Arc::clone(&shared);
        let lease = worker.load(
            move || Ok(Box::new(Stepper::load(for_stepper, config, disk, load)?)),
            move |health| for_failure.fail_open_requests(health),
        );
        Self { config, shared, lease }
    }

    /// Queues all of the requests or none, and returns their streams in order.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Vec<EventStream>, EngineError> {
        let shared = &self.shared;
        let limits = self.limits()?;
        requests.iter().try_for_each(|request| limits.check(&request.prompt))?;

        let mut inbox = shared.lock();
        self.lease.require_ready()?;
        // An idle engine takes a batch of any size, since a retry could do no better.
        let max_sequences = limits.model().max_sequences;
        let open = inbox.open_requests(max_sequences);
        if open > 0 && open + requests.len() > max_sequences.saturating_add(self.config.max_queue) {
            return Err(EngineError::QueueFull { waiting: inbox.clients.len().saturating_sub(max_sequences) });
        }
        let mut streams = Vec::with_capacity(requests.len());
        let group = inbox.next_id;
        for request in requests {
            let id = inbox.next_id;
            inbox.next_id += 1;
            let (client, stream) = EventStream::open(id, group, Arc::clone(shared), self.lease.clone());
            inbox.clients.insert(id, client);
            inbox.arrived.push((id, group, request));
            streams.push(stream);
        }
        drop(inbox);
        shared.wake();
        Ok(streams)
    }

    /// `None` until the model has loaded.
    pub fn info(&self) -> Option<&ModelInfo> {
        self.shared.limits.get().map(Limits::model)
    }

    /// Fails unless the model is ready.
    pub fn limits(&self) -> Result<&Limits, EngineError> {
        self.lease.require_ready()?;
        Ok(self.shared.limits.get().expect("a model that is ready has limits"))
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    pub fn health(&self) -> Health {
        self.lease.health()
    }

    /// Waits for the load to end.
    pub async fn ready(&self) -> Result<(), EngineError> {
        self.lease.ready().await
    }

    /// Waits for the load to end.
    pub fn blocking_ready(&self) -> Result<(), EngineError> {
        self.lease.blocking_ready()
    }

    /// Waits for the model to end, for whatever reason, and returns the reason.
    pub async fn dead(&self) -> String {
        self.lease.dead().await
    }

    pub fn stats(&self) -> Stats {
        let inbox = self.shared.lock();
        let running = inbox.stats.running.min(inbox.clients.len());
        Stats { running, waiting: inbox.clients.len() - running, ..inbox.stats }
    }

    /// Shuts the whole worker down: see [`Worker::shutdown`].
    pub fn shutdown(&self) {
        self.lease.worker().shutdown();
    }
}
