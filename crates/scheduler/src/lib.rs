//! Decides what each step computes and what stays in memory. It is pure: no clock, channel, array or environment.
//!
//! `docs/scheduler.md` walks through a worked case.

mod admit;
mod batch;
mod cache;
mod commit;
mod encodings;
mod failure;
mod fairness;
mod history;
mod ledger;
mod limits;
mod scheduler;
mod sequence;
mod stats;
mod step;
mod window;

pub use limits::{Config, Limits};
pub use scheduler::{Drawing, Scheduler, Step};
pub use stats::{MemoryUse, OffloadUse, Stats};

/// Names a request. The caller picks ids in ascending order: a lower one is older and has priority.
pub type SequenceId = u64;
