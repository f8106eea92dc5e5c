//! What the handles, the worker and the watchdog share. The lock is never held across a step.

use std::{
    collections::HashMap,
    sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use tailrace_scheduler::{DiskReply, Limits};
use tailrace_types::{EngineError, Event, Request};
use tokio::sync::{mpsc, watch};

use crate::{Health, Stats};

pub(crate) type RequestId = u64;

pub(crate) struct Shared {
    /// Set once the model has loaded.
    pub limits: OnceLock<Limits>,
    /// Written only under the lock, so that no request can slip in after its engine has failed.
    pub health: watch::Sender<Health>,
    inbox: Mutex<Inbox>,
    /// Signals new requests, replies from the disk, a change of health and the order to stop.
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub next_id: RequestId,
    /// Each with its own id, and the first id of its batch.
    pub arrived: Vec<(RequestId, RequestId, Request)>,
    pub cancelled: Vec<RequestId>,
    pub disk_replies: Vec<DiskReply>,
    /// Every request whose stream is open and has not ended.
    pub clients: HashMap<RequestId, Client>,
    /// When the worker last showed life, unless it is idle.
    pub heartbeat: Option<Instant>,
    pub stopping: bool,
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
    pub fn new() -> Self {
        Self {
            limits: OnceLock::new(),
            health: watch::Sender::new(Health::Loading),
            inbox: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// A panic under the lock must not stop the others from reporting it.
    pub fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait<'a>(&self, inbox: MutexGuard<'a, Inbox>) -> MutexGuard<'a, Inbox> {
        self.changed.wait(inbox).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait_for<'a>(&self, inbox: MutexGuard<'a, Inbox>, timeout: Duration) -> MutexGuard<'a, Inbox> {
        self.changed.wait_timeout(inbox, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn notify(&self) {
        self.changed.notify_all();
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Anything but `Ready` fails every open request.
    pub fn set_health(&self, inbox: &mut Inbox, health: Health) {
        self.health.send_replace(health.clone());
        if health != Health::Ready {
            inbox.arrived.clear();
            for (id, client) in inbox.clients.drain() {
                client.events.send(Event::Failed(EngineError::Unavailable(health.to_string()))).ok();
                inbox.cancelled.push(id);
            }
        }
        self.notify();
    }

    pub fn stop(&self) {
        self.lock().stopping = true;
        self.notify();
    }
}

/// Stops the worker once no handle or stream is left.
pub(crate) struct Lease(pub Arc<Shared>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.stop();
    }
}
