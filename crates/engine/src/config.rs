//! The engine's settings.

use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    /// The most prompt tokens in one step.
    pub prefill_chunk_size: usize,
    /// How many requests may be open, besides those that can run, before the next is refused.
    pub max_queue: usize,
    /// The most entries that a sequence keeps. `None` never trims.
    pub max_kv_size: Option<usize>,
    /// The most tokens in a prompt and its reply together.
    pub max_model_len: Option<usize>,
    /// Zero turns the prefix cache off. `None` suits the device.
    pub prefix_cache_bytes: Option<usize>,
    /// A step that takes longer marks the engine as stuck. Zero never does. A shared worker has its own.
    pub stall_timeout: Duration,
}
