//! Decides what each step computes and what stays in memory. It is pure: no clock, channel, file or array.
//!
//! `docs/scheduler.md` walks through a worked case.

mod admit;
mod batch;
mod cache;
mod commit;
mod disk;
mod drafts;
mod encodings;
mod failure;
mod fairness;
mod grow;
mod history;
mod limits;
mod misses;
mod restore;
mod scheduler;
mod sequence;
mod sharing;
mod stats;
mod step;
mod window;

pub use disk::{DiskReply, DiskRequest, Probe, StoredPrefix};
pub use limits::{Config, Limits};
pub use scheduler::{SamplingContext, Scheduler, Step};
pub use stats::{MemoryUse, OffloadUse, Stats};
pub use tailrace_kv_cache::Digest;
