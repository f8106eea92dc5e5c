//! The worker thread that owns the models, and the handles through which the async side reaches them.

mod config;
mod constraints;
mod disk;
mod encoder;
mod handle;
mod health;
mod runner;
mod served;
mod shared;
mod speculation;
mod stepper;
mod stream;
#[cfg(feature = "testing")]
pub mod testing;
mod worker;

pub use config::Config;
pub use disk::DiskCache;
pub use encoder::{BatchSize, EncoderEngine, EncoderRunner};
pub use handle::Engine;
pub use health::Health;
pub use runner::{DraftRow, Drafting, Runner, SampleRow, StepError};
pub use served::Served;
pub use stream::EventStream;
pub use tailrace_scheduler::{Limits, MemoryUse, OffloadUse, Stats};
pub use tailrace_types::StepOutput;
pub use worker::{Lease, Worker, give_way};
