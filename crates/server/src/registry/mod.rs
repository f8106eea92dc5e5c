//! The server's models: each request gets the one that it names, loaded if need be, within one memory limit.

mod catalog;
mod lifecycle;
mod names;
mod policy;
mod slot;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use tailrace_engine::{Health, Stats, Worker};
use tokio::sync::{Notify, SetOnce};

use crate::{ApiError, counters::Totals, latencies::Latencies, pipeline::Ticket};
pub use catalog::{Catalog, Kind, Loaded, Loader, ModelDetails, ModelSpec, ModelState, ModelStatus};
use names::{Name, Names};
use slot::Slot;

pub(crate) struct Registry {
    pub worker: Worker,
    models: Vec<ModelSpec>,
    room: usize,
    names: Names,
    /// One for each model.
    slots: Mutex<Vec<Slot>>,
    /// Calls for a review of what should be loaded.
    changed: Notify,
    /// Why the server's only model has died.
    last_failure: SetOnce<String>,
}

/// A request's place in a model's queue, and then its hold on the model.
struct Hold {
    registry: Arc<Registry>,
    model: usize,
    round: u64,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.registry.update(self.model, |slot| slot.leave(self.round));
    }
}

/// One model's part of the metrics.
#[derive(Default)]
pub(crate) struct Figures {
    /// `None` if it is the only model.
    pub name: Option<String>,
    /// Zero while it is not loaded, but for the requests that wait.
    pub stats: Stats,
    pub totals: Totals,
    pub latencies: Option<Arc<Latencies>>,
    pub is_loaded: bool,
    pub loads: u64,
    pub memory_bytes: usize,
}

impl Registry {
    /// Loads nothing yet.
    pub fn start(catalog: Catalog) -> Arc<Self> {
        let Catalog { worker, models, room } = catalog;
        let registry = Arc::new(Self {
            worker,
            room,
            names: Names::new(&models),
            slots: Mutex::new(models.iter().map(Slot::new).collect()),
            models,
            changed: Notify::new(),
            last_failure: SetOnce::new(),
        });
        tokio::spawn(registry.clone().supervise());
        registry
    }

    pub async fn load_default(self: &Arc<Self>) -> Result<(), String> {
        self.hold(0).await.map(drop)
    }

    pub fn health(&self) -> Health {
        self.last_failure.get().map_or_else(|| self.worker.health(), |reason| Health::Dead(reason.clone()))
    }

    /// Waits until no model is left to serve, and returns the reason.
    pub async fn dead(&self) -> String {
        tokio::select! {
            reason = self.worker.dead() => reason,
            reason = self.last_failure.wait() => reason.clone(),
        }
    }

    /// Waits for the model to be loaded. It stays so while the ticket lives.
    pub async fn acquire(self: &Arc<Self>, name: Option<&str>, kind: Kind) -> Result<(Loaded, Ticket), ApiError> {
        let name = self.names.resolve(name, kind)?;
        if self.names.listed.len() > 1 {
            tracing::Span::current().record("model", &name.text);
        }
        let (loaded, hold) = self.hold(name.model).await.map_err(|reason| {
            ApiError::unavailable(format!("cannot load {}: {reason}", name.text)).with_code("model_load_failed")
        })?;
        let latencies = self.lock()[name.model].latencies.clone();
        Ok((loaded, Ticket::new(name.text.clone(), name.adapter, latencies).holding(hold)))
    }

    async fn hold(self: &Arc<Self>, model: usize) -> Result<(Loaded, Hold), String> {
        self.models[model].loader.as_ref().map_err(String::clone)?;
        let (round, outcome) = self.update(model, Slot::join);
        let hold = Hold { registry: self.clone(), model, round };
        Ok((outcome.wait().await.clone()?, hold))
    }

    /// Has a model unloaded once it is idle, unless another request comes first. No name, or an unknown one, means the
    /// default.
    pub fn unload(&self, name: Option<&str>) {
        let model = name.and_then(|name| self.names.find(name)).map_or(0, |name| name.model);
        self.update(model, |slot| slot.is_dismissed = true);
    }

    pub fn has_several(&self) -> bool {
        self.models.len() > 1
    }

    /// The default comes first.
    pub fn statuses(&self) -> Vec<ModelStatus> {
        self.names.listed.iter().map(|name| self.describe(name)).collect()
    }

    pub fn status(&self, name: &str) -> Option<ModelStatus> {
        self.names.find(name).map(|name| self.describe(name))
    }

    fn describe(&self, name: &Name) -> ModelStatus {
        let spec = &self.models[name.model];
        let slot = &self.lock()[name.model];
        ModelStatus {
            name: name.text.clone(),
            parent: name.adapter.map(|_| spec.name.clone()),
            kind: spec.kind,
            state: slot.state(),
            memory_bytes: spec.memory_bytes,
            expires: slot.time_left(spec).and_then(|left| SystemTime::now().checked_add(left)),
            error: slot.failure.as_ref().map(|(_, reason)| reason.clone()),
            details: slot.details.clone(),
        }
    }

    pub fn figures(&self) -> Vec<Figures> {
        let figures = |(slot, spec): (&Slot, &ModelSpec)| {
            let stats = slot.stats.as_ref().map(|read| read()).unwrap_or_default();
            let mut totals = slot.totals;
            totals += stats;
            Figures {
                name: self.has_several().then(|| spec.name.clone()),
                stats: Stats { waiting: stats.waiting + slot.waiting(), ..stats },
                totals,
                latencies: Some(slot.latencies.clone()),
                is_loaded: slot.stats.is_some(),
                loads: slot.loads,
                memory_bytes: spec.memory_bytes,
            }
        };
        self.lock().iter().zip(&self.models).map(figures).collect()
    }

    fn update<T>(&self, model: usize, change: impl FnOnce(&mut Slot) -> T) -> T {
        let result = change(&mut self.lock()[model]);
        self.changed.notify_one();
        result
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Slot>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
