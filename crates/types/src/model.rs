//! What the rest of the server needs to know of a loaded model.

use crate::{LayerGroup, Unit};

#[derive(Debug, Clone, PartialEq)]
pub struct ModelInfo {
    /// Rows of the output layer, which may be more than the tokenizer has.
    pub vocab_size: usize,
    /// The longest sequence that the model was trained for.
    pub context_length: usize,
    /// LongRoPE's original context. A longer sequence has other frequencies in all its entries, so it shares none with
    /// a shorter one, and a reply that outgrows this length is computed again.
    pub short_context: Option<usize>,
    /// The most tokens in an image whose tokens see each other both ways, and which no chunk may therefore cut. Zero
    /// if images are causal.
    pub bidirectional_tokens: usize,
    /// False for a text model, and for a vision model loaded without its tower.
    pub takes_images: bool,
    pub kv_cache: KvCacheSpec,
    pub pool: PoolSize,
    /// True on a GPU with its own memory. The prefix cache may then fill the pool by default.
    pub has_own_memory: bool,
    /// The most sequences in a step: the setting, or else what the memory plan chose.
    pub max_sequences: usize,
    /// The size of one row of a tile's encoding.
    pub bytes_per_feature: usize,
    /// Making one row of a tile's encoding costs about as much as prefilling this many tokens.
    pub tokens_per_feature: usize,
}

/// The rows of logits that the memory plan has room for. Drafts take those that a step's sequences leave.
pub fn logit_rows(max_sequences: usize) -> usize {
    max_sequences.max(16)
}

/// How much the pixels of recent images may take beside a pool of this size.
pub fn recent_tile_bytes(pool_bytes: usize) -> usize {
    (pool_bytes / 16).min(256 << 20)
}

/// The same for the pixels of queued and running requests.
pub fn open_tile_bytes(pool_bytes: usize) -> usize {
    (pool_bytes / 8).min(2 << 30)
}

/// What a model keeps for a sequence, summed over layers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KvCacheSpec {
    pub full_block_bytes: usize,
    /// Zero when no layer has a window. A window that is no shorter than the context counts as none.
    pub sliding_block_bytes: usize,
    /// The largest window, or zero.
    pub window: usize,
    /// One recurrent state. A model that has any cannot rewind.
    pub recurrent_bytes: usize,
}

impl KvCacheSpec {
    /// Whether a sequence can be cut back to any of its prefixes whose blocks are still there.
    pub fn can_rewind(&self) -> bool {
        self.recurrent_bytes == 0
    }

    pub fn unit_bytes(&self, unit: Unit) -> usize {
        match unit {
            Unit::Block(LayerGroup::Full, _) => self.full_block_bytes,
            Unit::Block(LayerGroup::Sliding, _) => self.sliding_block_bytes,
            Unit::Recurrent(_) => self.recurrent_bytes,
        }
    }

    /// The size of a whole pool, encodings included.
    pub fn pool_bytes(&self, pool: &PoolSize) -> usize {
        pool.full_blocks * self.full_block_bytes
            + pool.sliding_blocks * self.sliding_block_bytes
            + pool.recurrent_slots * self.recurrent_bytes
            + pool.encoding_bytes
    }
}

/// How the memory plan shares out what is left after weights and scratch. It never changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PoolSize {
    pub full_blocks: usize,
    pub sliding_blocks: usize,
    pub recurrent_slots: usize,
    pub encoding_bytes: usize,
}
