//! What a generator's handles share with the worker. The lock is never held across a step.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use tailrace_scheduler::{DiskReply, Limits};
use tailrace_types::{EngineError, Event, Request};
use tokio::sync::mpsc;

use crate::{Health, Stats, worker::Control};

pub(crate) type RequestId = u64;

pub(crate) struct Shared {
    /// Set once the model has loaded.
    pub limits: OnceLock<Limits>,
    inbox: Mutex<Inbox>,
    control: Arc<Control>,
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub next_id: RequestId,
    /// In order of id. Each with its own id, and the first id of its batch.
    pub arrived: Vec<(RequestId, RequestId, Request)>,
    pub cancelled: Vec<RequestId>,
    pub disk_replies: Vec<DiskReply>,
    /// Every request whose stream is open and has not ended.
    pub clients: HashMap<RequestId, Client>,
    pub stats: Stats,
}

pub(crate) struct Client {
    /// The first id of its batch.
    pub group: RequestId,
    /// Unbounded, so that the worker never waits for a reader. The length of the reply bounds it.
    pub events: mpsc::UnboundedSender<Event>,
    pub submitted: Instant,
    pub queue_time: Arc<OnceLock<Duration>>,
}

impl Inbox {
    /// The open requests, counting no more than `most` of a batch, so that one large batch cannot fill the queue.
    pub fn open_requests(&self, most: usize) -> usize {
        let mut sizes = HashMap::<_, usize>::new();
        self.clients.values().for_each(|client| *sizes.entry(client.group).or_default() += 1);
        sizes.into_values().map(|size| size.min(most)).sum()
    }

    pub fn note_started(&self, ids: &[RequestId]) {
        for client in ids.iter().filter_map(|id| self.clients.get(id)) {
            client.queue_time.get_or_init(|| client.submitted.elapsed());
        }
    }
}

impl Shared {
    pub fn new(control: Arc<Control>) -> Self {
        Self { limits: OnceLock::new(), inbox: Mutex::default(), control }
    }

    /// A panic under the lock must not stop the others from reporting it.
    pub fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The inbox must not be locked.
    pub fn wake(&self) {
        self.control.wake();
    }

    pub fn fail_open_requests(&self, health: &Health) {
        let inbox = &mut *self.lock();
        inbox.arrived.clear();
        for (id, client) in inbox.clients.drain() {
            client.events.send(Event::Failed(EngineError::Unavailable(health.to_string()))).ok();
            inbox.cancelled.push(id);
        }
    }
}
