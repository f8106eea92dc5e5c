//! Notices a step that does not end, which the worker itself cannot.

use std::time::Duration;

use crate::{Health, shared::Shared};

pub(crate) fn run(shared: &Shared, stall_timeout: Duration) {
    if stall_timeout.is_zero() {
        return;
    }
    let mut inbox = shared.lock();
    loop {
        inbox = match (shared.health(), inbox.heartbeat) {
            (Health::Dead(_), _) => return,
            (Health::Ready, Some(heartbeat)) => match stall_timeout.checked_sub(heartbeat.elapsed()) {
                Some(left) => shared.wait_for(inbox, left),
                None => {
                    tracing::error!(?stall_timeout, "the worker is stuck in a step");
                    shared.set_health(&mut inbox, Health::Stuck);
                    inbox
                }
            },
            _ => shared.wait(inbox),
        };
    }
}
