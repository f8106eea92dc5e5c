//! Notices a step that does not end, which the worker itself cannot.

use std::time::Duration;

use super::control::Control;
use crate::Health;

pub(super) fn run(control: &Control, stall_timeout: Duration) {
    if stall_timeout.is_zero() {
        return;
    }
    let mut state = control.lock();
    loop {
        state = match (control.health(), state.heartbeat) {
            (Health::Dead(_), _) => return,
            (Health::Ready, Some(heartbeat)) => match stall_timeout.checked_sub(heartbeat.elapsed()) {
                Some(left) => control.wait_for(state, left),
                None => {
                    tracing::error!(?stall_timeout, "the worker is stuck in a step");
                    control.set_thread_health(&mut state, Health::Stuck);
                    state
                }
            },
            _ => control.wait(state),
        };
    }
}
