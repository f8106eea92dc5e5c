//! The handle through which other threads reach the worker.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
};

use tailrace_scheduler::Limits;
use tailrace_types::{EngineError, ModelInfo, Request};

use crate::{
    Config, DiskCache, EventStream, Health, Runner, Stats,
    shared::{Lease, Shared},
    watchdog, worker,
};

/// MLX walks and frees graphs recursively, so the worker gets more stack than a main thread has.
const WORKER_STACK_BYTES: usize = 64 << 20;

/// Clones share one worker, which stops when the last handle and stream are gone.
#[derive(Clone)]
pub struct Engine {
    config: Config,
    lease: Arc<Lease>,
    worker: Arc<Mutex<Option<JoinHandle<()>>>>,
}

impl Engine {
    /// Returns at once, while `load` runs on the new worker thread.
    pub fn start(config: Config, load: impl FnOnce() -> Result<Box<dyn Runner>, String> + Send + 'static) -> Self {
        Self::start_with_disk(config, None, load)
    }

    pub fn start_with_disk(
        config: Config,
        disk: Option<DiskCache>,
        load: impl FnOnce() -> Result<Box<dyn Runner>, String> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::new());
        let for_worker = Arc::clone(&shared);
        let for_watchdog = Arc::clone(&shared);
        let spawned = thread::Builder::new()
            .name("watchdog".into())
            .spawn(move || watchdog::run(&for_watchdog, config.stall_timeout))
            .and_then(|_| {
                let builder = thread::Builder::new().name("worker".into()).stack_size(WORKER_STACK_BYTES);
                builder.spawn(move || worker::run(&for_worker, config, disk, load))
            });
        if let Err(error) = &spawned {
            shared.set_health(&mut shared.lock(), Health::Dead(format!("cannot start the worker thread: {error}")));
        }
        Self { config, lease: Arc::new(Lease(shared)), worker: Arc::new(Mutex::new(spawned.ok())) }
    }

    /// Queues all of the requests or none, and returns their streams in order.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Vec<EventStream>, EngineError> {
        let shared = self.shared();
        let limits = self.limits()?;
        requests.iter().try_for_each(|request| limits.check(&request.prompt))?;

        let mut inbox = shared.lock();
        self.require_ready()?;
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
            let (client, stream) = EventStream::open(id, group, Arc::clone(&self.lease));
            inbox.clients.insert(id, client);
            inbox.arrived.push((id, group, request));
            streams.push(stream);
        }
        shared.notify();
        Ok(streams)
    }

    /// `None` until the model has loaded.
    pub fn info(&self) -> Option<&ModelInfo> {
        self.shared().limits.get().map(Limits::model)
    }

    /// Fails unless the model is ready.
    pub fn limits(&self) -> Result<&Limits, EngineError> {
        self.require_ready()?;
        Ok(self.shared().limits.get().expect("a model that is ready has limits"))
    }

    pub fn health(&self) -> Health {
        self.shared().health()
    }

    /// Waits for the load to end.
    pub async fn ready(&self) -> Result<(), EngineError> {
        self.shared().health.subscribe().wait_for(|health| *health != Health::Loading).await.ok();
        self.require_ready()
    }

    /// Waits for the load to end.
    pub fn blocking_ready(&self) -> Result<(), EngineError> {
        let mut inbox = self.shared().lock();
        while self.health() == Health::Loading {
            inbox = self.shared().wait(inbox);
        }
        self.require_ready()
    }

    /// Waits for the worker to end, for whatever reason, and returns the reason.
    pub async fn dead(&self) -> String {
        self.shared().health.subscribe().wait_for(|health| matches!(health, Health::Dead(_))).await.ok();
        self.health().to_string()
    }

    pub fn stats(&self) -> Stats {
        let inbox = self.shared().lock();
        let running = inbox.stats.running.min(inbox.clients.len());
        Stats { running, waiting: inbox.clients.len() - running, ..inbox.stats }
    }

    /// Blocks until the step under way has ended, the disk cache is written, open requests have failed and the model is dropped.
    /// A worker that is loading or stuck is told to stop, but not waited for.
    pub fn shutdown(&self) {
        let shared = self.shared();
        shared.stop();
        let mut inbox = shared.lock();
        while self.health() == Health::Ready {
            inbox = shared.wait(inbox);
        }
        drop(inbox);
        if matches!(self.health(), Health::Dead(_))
            && let Some(worker) = self.worker.lock().unwrap_or_else(PoisonError::into_inner).take()
        {
            worker.join().ok();
        }
    }

    fn shared(&self) -> &Shared {
        &self.lease.0
    }

    fn require_ready(&self) -> Result<(), EngineError> {
        match self.health() {
            Health::Ready => Ok(()),
            health => Err(EngineError::Unavailable(health.to_string())),
        }
    }
}
