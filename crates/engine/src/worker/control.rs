//! What the worker thread shares with its handles and its watchdog. The lock is never held across a step.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::sync::watch;

use crate::{Health, Served};

pub(super) const SHUT_DOWN: &str = "the engine was shut down";

pub(super) type Load = Box<dyn FnOnce() -> Result<Box<dyn Served>, String> + Send>;

pub(super) enum Job {
    Load(Arc<Status>, Load),
    Call(Box<dyn FnOnce() + Send>),
}

/// One model, as other threads see it.
pub(super) struct Status {
    /// Written only under the lock.
    pub health: watch::Sender<Health>,
    pub is_stopping: AtomicBool,
    /// Called after the health has changed, so no request can slip in once it has run.
    pub on_failure: Box<dyn Fn(&Health) + Send + Sync>,
}

pub(crate) struct Control {
    /// Of the thread itself, which is never `Loading`.
    pub(super) health: watch::Sender<Health>,
    state: Mutex<State>,
    /// Signals news, a change of health, and the first heartbeat after a rest.
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub jobs: VecDeque<Job>,
    /// Every model that is not dead.
    pub models: Vec<Arc<Status>>,
    /// Whether an idle model may have work now.
    pub has_news: bool,
    /// When the step under way began.
    pub heartbeat: Option<Instant>,
    pub is_closing: bool,
}

impl Status {
    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }
}

impl Control {
    pub(super) fn new() -> Self {
        Self { health: watch::Sender::new(Health::Ready), state: Mutex::default(), changed: Condvar::new() }
    }

    /// Has every model look for work. The caller must hold no lock that an `on_failure` takes.
    pub fn wake(&self) {
        self.lock().has_news = true;
        self.notify();
    }

    /// A panic under the lock must not stop the others from reporting it.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn wait<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn wait_for<'a>(&self, state: MutexGuard<'a, State>, timeout: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    pub(super) fn notify(&self) {
        self.changed.notify_all();
    }

    pub(super) fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Anything but `Ready` fails the model's open requests.
    pub(super) fn set_health(&self, state: &mut State, model: &Arc<Status>, health: Health) {
        model.health.send_replace(health.clone());
        if health != Health::Ready {
            (model.on_failure)(&health);
        }
        if matches!(health, Health::Dead(_)) {
            state.models.retain(|other| !Arc::ptr_eq(other, model));
        }
        self.notify();
    }

    /// The models share the thread's health, except that one which is loading only dies with it.
    pub(super) fn set_thread_health(&self, state: &mut State, health: Health) {
        self.health.send_replace(health.clone());
        for model in state.models.clone() {
            if model.health() != Health::Loading || matches!(health, Health::Dead(_)) {
                self.set_health(state, &model, health.clone());
            }
        }
        self.notify();
    }

    /// Tells every model to stop, and the thread to end after them.
    pub(super) fn close(&self) {
        let mut state = self.lock();
        state.is_closing = true;
        state.models.iter().for_each(|model| model.is_stopping.store(true, Relaxed));
        drop(state);
        self.wake();
    }
}
