//! What changes about one model: where it is in its life, who holds it, and who waits for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::SetOnce;

use super::{
    catalog::{Loaded, ModelDetails, ModelSpec, ModelState, StatsReader},
    policy::{Occupant, Phase},
};
use crate::{counters::Totals, latencies::Latencies};

/// After a failed load, requests get its error for this long. Each new attempt may unload other models.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The model for a group of requests that waited together, or why its load failed.
pub(super) type Outcome = Arc<SetOnce<Result<Loaded, String>>>;

pub(super) struct Slot {
    pub phase: Phase,
    /// Present in the phase `Loaded`.
    pub loaded: Option<Loaded>,
    /// Whether new requests must wait, though the model is loaded.
    pub is_closed: bool,
    /// Whether to unload it as soon as it is idle.
    pub is_dismissed: bool,
    pub failure: Option<(Instant, String)>,
    pub details: ModelDetails,
    pub stats: Option<StatsReader>,
    /// These three outlast an unload. The totals are those of the loads that have ended.
    pub totals: Totals,
    pub latencies: Arc<Latencies>,
    pub loads: u64,
    users: usize,
    last_used: Instant,
    queue: Option<Queue>,
    /// Counts the queues that have been let in, which tells a request whether it still waits.
    round: u64,
}

struct Queue {
    since: Instant,
    length: usize,
    outcome: Outcome,
}

impl Slot {
    pub fn new(spec: &ModelSpec) -> Self {
        Self {
            phase: Phase::Unloaded,
            loaded: None,
            is_closed: false,
            is_dismissed: false,
            failure: spec.loader.as_ref().err().map(|reason| (Instant::now(), reason.clone())),
            details: spec.details.clone(),
            stats: None,
            totals: Totals::default(),
            latencies: Arc::new(Latencies::new()),
            loads: 0,
            users: 0,
            last_used: Instant::now(),
            queue: None,
            round: 0,
        }
    }

    /// Adds a request, which must later `leave` with the round that this returns. The outcome may be known at once.
    pub fn join(&mut self) -> (u64, Outcome) {
        let round = self.round;
        let since = Instant::now();
        let queue = self.queue.get_or_insert_with(|| Queue { since, length: 0, outcome: Outcome::default() });
        queue.length += 1;
        let outcome = queue.outcome.clone();
        self.is_dismissed = false;
        match &self.failure {
            Some((when, reason)) if when.elapsed() < RETRY_DELAY => self.answer(Err(reason.clone())),
            _ => self.admit(),
        }
        (round, outcome)
    }

    pub fn leave(&mut self, round: u64) {
        if let Some(queue) = self.queue.as_mut().filter(|_| round == self.round) {
            queue.length -= 1;
            self.queue.take_if(|queue| queue.length == 0);
            return;
        }
        self.users -= 1;
        if self.users == 0 {
            self.last_used = Instant::now();
        }
    }

    /// Lets in every request that waits, if the model takes any now.
    pub fn admit(&mut self) {
        if let Some(loaded) = self.loaded.as_ref().filter(|_| !self.is_closed && self.queue.is_some()) {
            self.answer(Ok(loaded.clone()));
        }
    }

    pub fn answer(&mut self, outcome: Result<Loaded, String>) {
        self.last_used = Instant::now();
        if let Some(queue) = self.queue.take() {
            self.users += queue.length;
            self.round += 1;
            _ = queue.outcome.set(outcome);
        }
    }

    pub fn waiting(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.length)
    }

    pub fn occupant(&self, spec: &ModelSpec) -> Occupant {
        Occupant {
            bytes: spec.memory_bytes,
            phase: self.phase,
            users: self.users,
            wanted_since: self.queue.as_ref().map(|queue| queue.since),
            last_used: self.last_used,
            idle_timeout: if self.is_dismissed { Some(Duration::ZERO) } else { spec.idle_timeout },
        }
    }

    /// How much longer it stays loaded, if no further request comes.
    pub fn time_left(&self, spec: &ModelSpec) -> Option<Duration> {
        let timeout = self.occupant(spec).idle_timeout.filter(|_| self.loaded.is_some())?;
        Some(if self.users > 0 { timeout } else { timeout.saturating_sub(self.last_used.elapsed()) })
    }

    pub fn state(&self) -> ModelState {
        match self.phase {
            Phase::Unloaded if self.failure.is_some() => ModelState::Failed,
            Phase::Unloaded => ModelState::Unloaded,
            Phase::Loading => ModelState::Loading,
            Phase::Loaded { .. } => ModelState::Loaded,
            Phase::Unloading => ModelState::Unloading,
        }
    }
}
