//! The figures behind the metrics.

/// Gauges as of the last step, and totals since the start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    /// Queued or preempted.
    pub waiting: usize,
    /// Of every request that has started, cached tokens included.
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub cached_tokens: u64,
    pub trimmed_tokens: u64,
    pub preemptions: u64,
    /// Blocks, recurrent states and tile encodings, the prefix cache included.
    pub kv_cache_bytes: usize,
    pub kv_cache_budget: usize,
    /// The part of them that no running sequence holds.
    pub prefix_cache_bytes: usize,
    /// The part of `cached_tokens` that came from disk.
    pub restored_tokens: u64,
    /// Drafts that were verified, and those of them that became part of a reply.
    pub draft_tokens: u64,
    pub accepted_draft_tokens: u64,
    /// These two count only in a model that embeds or reranks.
    pub encoder_inputs: u64,
    pub encoder_batches: u64,
    /// The scheduler sees no device, so the engine fills this in.
    pub memory: MemoryUse,
}

/// Bytes on the device that the model runs on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemoryUse {
    pub weights: usize,
    /// In live arrays, weights included.
    pub active: usize,
    /// Freed, but kept for reuse.
    pub pooled: usize,
    pub peak: usize,
    pub limit: usize,
    /// Present when only some of the experts are in memory.
    pub offload: Option<OffloadUse>,
}

/// Totals over every layer. An expert counts once for each step that needs it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct OffloadUse {
    pub hits: u64,
    pub misses: u64,
    pub bytes_read: u64,
}
