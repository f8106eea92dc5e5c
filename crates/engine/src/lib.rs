//! The worker thread that owns the model, and the handle through which the async side reaches it.

mod config;
mod constraints;
mod disk;
mod handle;
mod health;
mod runner;
mod shared;
mod stream;
#[cfg(feature = "testing")]
pub mod testing;
mod watchdog;
mod worker;

pub use config::Config;
pub use disk::DiskCache;
pub use handle::Engine;
pub use health::Health;
pub use runner::{Runner, SampleRow, StepError};
pub use stream::EventStream;
pub use tailrace_scheduler::{Limits, MemoryUse, OffloadUse, Stats};
pub use tailrace_types::StepOutput;
