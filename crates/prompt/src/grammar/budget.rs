//! Bounds the work of writing one request's grammar, over all of its schemas together.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::refusal::{cannot_enforce, invalid, too_complex};
use crate::PromptError;

const MAX_BYTES: usize = 256 * 1024;
/// A step is about one subschema visited, or eight bytes copied. Steps bound memory, and most of the time.
const MAX_STEPS: usize = 2_000_000;
/// For the work that llguidance does not count.
const MAX_TIME: Duration = Duration::from_secs(3);

pub(super) struct Budget {
    steps: usize,
    deadline: Duration,
}

impl Budget {
    /// It must be spent on the thread that made it.
    pub fn new() -> Self {
        Self { steps: MAX_STEPS, deadline: thread_time() + MAX_TIME }
    }

    pub fn spend(&mut self, steps: usize) -> Result<(), PromptError> {
        let before = self.steps;
        self.steps = before.checked_sub(steps).ok_or_else(|| cannot_enforce(too_complex()))?;
        // Reading the clock is a system call.
        if before / 1024 == self.steps / 1024 { Ok(()) } else { self.check_time() }
    }

    pub fn check_time(&self) -> Result<(), PromptError> {
        if thread_time() > self.deadline { Err(cannot_enforce(too_complex())) } else { Ok(()) }
    }

    pub fn spend_bytes(&mut self, bytes: usize) -> Result<(), PromptError> {
        self.spend(1 + bytes / 8)
    }

    /// Takes in one schema, pattern, list or grammar.
    pub fn admit(&mut self, what: &str, bytes: usize) -> Result<(), PromptError> {
        if bytes > MAX_BYTES {
            return Err(invalid(format!("{what} has {bytes} bytes, but the limit is {MAX_BYTES}")));
        }
        self.spend_bytes(bytes)
    }
}

/// The CPU time of this thread. Unlike the wall clock, it does not blame a grammar for a busy machine.
pub(super) fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
