//! Reading weights while the thread that loads them does other work.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

const POLL: Duration = Duration::from_millis(1);

/// Runs `read` on other threads, and until it ends has this one call `meanwhile` again and again.
pub(super) fn beside<T: Send>(meanwhile: Option<fn()>, read: impl FnOnce() -> T + Send) -> T {
    let Some(meanwhile) = meanwhile else { return read() };
    let (sender, receiver) = mpsc::channel();
    let outcome = rayon::in_place_scope(|scope| {
        scope.spawn(move |_| drop(sender.send(read())));
        loop {
            meanwhile();
            match receiver.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => break outcome,
            }
        }
    });
    outcome.expect("the scope passes a panic on")
}
