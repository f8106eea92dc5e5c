//! The reader's end of one request.

use std::{
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tailrace_types::Event;
use tokio::sync::mpsc;

use crate::{
    Lease,
    shared::{Client, RequestId, Shared},
};

/// A request's events: the last is `Finished` or `Failed`, and then comes `None`. Dropping it cancels the request.
pub struct EventStream {
    id: RequestId,
    events: mpsc::UnboundedReceiver<Event>,
    queue_time: Arc<OnceLock<Duration>>,
    shared: Arc<Shared>,
    _lease: Lease,
}

impl EventStream {
    pub(crate) fn open(id: RequestId, group: RequestId, shared: Arc<Shared>, lease: Lease) -> (Client, Self) {
        let (sender, events) = mpsc::unbounded_channel();
        let queue_time = Arc::default();
        let client = Client { group, events: sender, submitted: Instant::now(), queue_time: Arc::clone(&queue_time) };
        (client, Self { id, events, queue_time, shared, _lease: lease })
    }

    /// Loses no event if the future is dropped.
    pub async fn recv(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_recv(context)
    }

    /// Panics inside an async task.
    pub fn blocking_recv(&mut self) -> Option<Event> {
        self.events.blocking_recv()
    }

    /// How long the request waited to start. Known by its first event, unless that is `Failed`.
    pub fn queue_time(&self) -> Option<Duration> {
        self.queue_time.get().copied()
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        let mut inbox = self.shared.lock();
        if inbox.clients.remove(&self.id).is_none() {
            return;
        }
        // The server gives a request's memory to the next as soon as it hangs up, and a step may take seconds. So one
        // that the worker has not seen yet is freed now.
        match inbox.arrived.binary_search_by_key(&self.id, |(id, ..)| *id) {
            Ok(index) => {
                let unseen = inbox.arrived.remove(index);
                drop((inbox, unseen));
            }
            Err(_) => inbox.cancelled.push(self.id),
        }
    }
}

impl std::fmt::Debug for EventStream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "EventStream({})", self.id)
    }
}
