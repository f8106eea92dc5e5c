//! The thread that owns MLX and every loaded model, and the handles through which other threads reach it.

mod control;
mod turns;
mod watchdog;

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use tailrace_types::EngineError;
use tokio::sync::watch;

use crate::{Health, Served};
pub(crate) use control::Control;
use control::{Job, Status};
pub use turns::give_way;

/// MLX walks and frees graphs recursively, so the worker gets more stack than a main thread has.
const STACK_BYTES: usize = 64 << 20;

/// Clones share one thread, which ends when the last of them, and the last lease, is gone.
#[derive(Clone)]
pub struct Worker(Arc<Thread>);

struct Thread {
    control: Arc<Control>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.control.close();
    }
}

impl Worker {
    /// A step that outlasts `stall_timeout` marks every model as stuck, unless that is zero. `release_memory` runs on the
    /// thread after a model has been dropped or has failed to load, and must not panic.
    pub fn start(stall_timeout: Duration, release_memory: fn()) -> Self {
        let control = Arc::new(Control::new());
        let for_worker = Arc::clone(&control);
        let for_watchdog = Arc::clone(&control);
        let spawned = thread::Builder::new()
            .name("watchdog".into())
            .spawn(move || watchdog::run(&for_watchdog, stall_timeout))
            .and_then(|_| {
                let builder = thread::Builder::new().name("worker".into()).stack_size(STACK_BYTES);
                builder.spawn(move || turns::run(&for_worker, release_memory))
            });
        if let Err(error) = &spawned {
            let health = Health::Dead(format!("cannot start the worker thread: {error}"));
            control.set_thread_health(&mut control.lock(), health);
        }
        Self(Arc::new(Thread { control, handle: Mutex::new(spawned.ok()) }))
    }

    /// Returns at once. Loads run on the thread, one at a time. `on_failure` should fail the model's open requests: it
    /// is called whenever the model gets stuck or dies.
    pub fn load(
        &self,
        load: impl FnOnce() -> Result<Box<dyn Served>, String> + Send + 'static,
        on_failure: impl Fn(&Health) + Send + Sync + 'static,
    ) -> Lease {
        let control = self.control();
        let mut state = control.lock();
        let health = Some(self.health()).filter(|health| matches!(health, Health::Dead(_))).unwrap_or(Health::Loading);
        let status = Arc::new(Status {
            health: watch::Sender::new(health),
            is_stopping: AtomicBool::new(state.is_closing),
            on_failure: Box::new(on_failure),
        });
        if status.health() == Health::Loading {
            state.models.push(status.clone());
            state.jobs.push_back(Job::Load(status.clone(), Box::new(load)));
            control.notify();
        }
        Lease(Arc::new(Held { worker: self.clone(), status }))
    }

    /// Runs other work that uses MLX on the thread, and blocks until it is done. `None` if it panics or never runs.
    pub fn call<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (sender, result) = mpsc::channel();
        let job = Job::Call(Box::new(move || drop(sender.send(work()))));
        let mut state = self.control().lock();
        if matches!(self.health(), Health::Dead(_)) {
            return None;
        }
        state.jobs.push_back(job);
        drop(state);
        self.control().notify();
        result.recv().ok()
    }

    /// `Ready`, `Stuck`, or `Dead` once the device is lost or the thread has ended.
    pub fn health(&self) -> Health {
        self.control().health()
    }

    /// Waits until no model can run again, and returns the reason.
    pub async fn dead(&self) -> String {
        death(&self.control().health).await
    }

    /// Blocks until the step under way has ended, disk caches are written, open requests have failed and the models are
    /// dropped. A thread that is loading or stuck is told to stop, but not waited for.
    pub fn shutdown(&self) {
        let control = self.control();
        control.close();
        let mut state = control.lock();
        while state.models.iter().any(|model| model.health() == Health::Ready) {
            state = control.wait(state);
        }
        let is_ending = state.models.is_empty();
        drop(state);
        if is_ending && let Some(handle) = self.0.handle.lock().unwrap_or_else(PoisonError::into_inner).take() {
            handle.join().ok();
        }
    }

    pub(crate) fn control(&self) -> &Arc<Control> {
        &self.0.control
    }
}

/// One model on a worker. Clones share it, and it is unloaded when the last is gone.
#[derive(Clone)]
pub struct Lease(Arc<Held>);

struct Held {
    worker: Worker,
    status: Arc<Status>,
}

impl Held {
    fn stop(&self) {
        self.status.is_stopping.store(true, Relaxed);
        self.worker.control().wake();
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Lease {
    pub fn worker(&self) -> &Worker {
        &self.0.worker
    }

    /// Has an idle model stepped again.
    pub fn wake(&self) {
        self.worker().control().wake();
    }

    /// Unloads the model now, failing its open requests. Once it is dead, its memory is freed before any new load.
    pub fn stop(&self) {
        self.0.stop();
    }

    pub fn health(&self) -> Health {
        self.0.status.health()
    }

    pub fn require_ready(&self) -> Result<(), EngineError> {
        match self.health() {
            Health::Ready => Ok(()),
            health => Err(EngineError::Unavailable(health.to_string())),
        }
    }

    /// Waits for the load to end.
    pub async fn ready(&self) -> Result<(), EngineError> {
        self.0.status.health.subscribe().wait_for(|health| *health != Health::Loading).await.ok();
        self.require_ready()
    }

    /// Waits for the load to end.
    pub fn blocking_ready(&self) -> Result<(), EngineError> {
        let control = self.worker().control();
        let mut state = control.lock();
        while self.health() == Health::Loading {
            state = control.wait(state);
        }
        self.require_ready()
    }

    /// Waits until the model is stuck or dead.
    pub async fn unavailable(&self) -> EngineError {
        let mut changes = self.0.status.health.subscribe();
        let failed = changes.wait_for(|health| matches!(health, Health::Stuck | Health::Dead(_))).await;
        EngineError::Unavailable(failed.map(|health| health.to_string()).unwrap_or_default())
    }

    /// Waits for the model to end, for whatever reason, and returns the reason.
    pub async fn dead(&self) -> String {
        death(&self.0.status.health).await
    }
}

async fn death(health: &watch::Sender<Health>) -> String {
    health.subscribe().wait_for(|health| matches!(health, Health::Dead(_))).await.ok();
    health.borrow().to_string()
}
