//! One step of work, as the scheduler hands it to the runner.
//!
//! The runner keeps nothing for a sequence: a plan says where everything is. Plans take effect strictly in order, so a
//! plan may reuse a block or a slot that the one before still reads.

use std::{ops::Range, sync::Arc};

use crate::{Logprobs, Prompt, Sampled, Tile, TileKey, TokenId};

/// Tokens in a block of the KV cache. It is also the tile of CUDA's attention.
pub const BLOCK_SIZE: usize = 64;

pub type SequenceId = u64;
/// An index into one layer group's blocks.
pub type BlockId = u32;
/// An index into the pool's recurrent states.
pub type SlotId = u32;

/// Stands in a sliding table for a block that the window has left behind.
pub const NO_BLOCK: BlockId = BlockId::MAX;

/// The layers that share a block table. All windowed layers form one group, under the largest of their windows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LayerGroup {
    Full,
    Sliding,
}

/// Entry `i` of a sequence is at row `i % BLOCK_SIZE` of block `table[i / BLOCK_SIZE]`.
///
/// A table may be longer than the entries need. It is the same `Arc` from step to step until it changes.
#[derive(Debug, Clone, Default)]
pub struct BlockTables {
    /// Filled in even when no layer has full attention; its blocks then take no memory.
    pub full: Arc<Vec<BlockId>>,
    /// Empty when no layer has a window. A block is there if any query of the chunk can see one of its entries.
    pub sliding: Arc<Vec<BlockId>>,
}

impl BlockTables {
    pub fn of(&self, group: LayerGroup) -> &Arc<Vec<BlockId>> {
        match group {
            LayerGroup::Full => &self.full,
            LayerGroup::Sliding => &self.sliding,
        }
    }
}

/// One block of a layer group, or one recurrent state, across all their layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unit {
    Block(LayerGroup, BlockId),
    Recurrent(SlotId),
}

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Carried out in order, before the chunks.
    pub actions: Vec<Action>,
    /// Run as one batch.
    pub chunks: Vec<Chunk>,
}

/// A change to what the runner holds.
#[derive(Debug, Clone)]
pub enum Action {
    /// The whole unit. Both are of the same kind.
    Copy {
        from: Unit,
        to: Unit,
    },
    /// Makes it the state before any token.
    ResetRecurrent {
        slot: SlotId,
    },
    Trim(Trim),
    /// The unit's bytes, as they are at this point of the plan, come back in `StepOutput::exported`. They have the same
    /// layout in every form and on every device. Rows past those written may hold anything.
    Export {
        unit: Unit,
    },
    /// Bytes that `Export` gave, maybe in another process.
    Import {
        unit: Unit,
        bytes: Arc<[u8]>,
    },
    /// Runs the vision tower, and keeps the result under the tile's key.
    Encode {
        tile: Tile,
    },
    /// Does nothing if the key is unknown.
    FreeEncoding {
        key: TileKey,
    },
}

/// Drops the entries `keep..keep + tokens.len()`. Later ones move down, their keys rotated to the new positions.
///
/// `to[i]` is `from[i]`, or a block that is nowhere in `from`; then the kept head is copied too. Entries whose block is
/// [`NO_BLOCK`] on either side are skipped.
#[derive(Debug, Clone)]
pub struct Trim {
    pub from: BlockTables,
    pub to: BlockTables,
    /// Entries before the trim.
    pub kv_len: usize,
    /// For the distance that the dropped tokens spanned, which images change.
    pub prompt: Arc<Prompt>,
    /// How many entries stay at the head.
    pub keep: usize,
    /// The tokens that this trim drops, as indices into the sequence's tokens (not entries).
    pub tokens: Range<usize>,
}

/// Tokens to append to one sequence.
#[derive(Debug, Clone)]
pub struct Chunk {
    /// For [`Input::LastSampled`], and as a hint of whose tables these are. A preempted sequence returns with others.
    pub sequence: SequenceId,
    /// They have room for the chunk. Blocks that it writes are its own; any other may be shared with other chunks.
    pub tables: BlockTables,
    pub recurrent: Option<SlotId>,
    /// Every tile with a slot inside the chunk must have been encoded.
    pub prompt: Arc<Prompt>,
    /// How many of the sequence's tokens came before this chunk, trimmed or not.
    pub start: usize,
    /// The tokens that trims have removed.
    pub trimmed: Range<usize>,
    /// The sequence is no longer than [`crate::ModelInfo::short_context`].
    pub is_short: bool,
    pub input: Input,
    /// Guesses at the tokens after `input`. Only with `sample`, and never with `prompt_logprobs`.
    ///
    /// A draft is accepted if the row before it sampled that very token and every earlier draft was accepted. Once the
    /// step has been waited for, a recurrent slot holds the state after `input` and the accepted drafts only.
    pub drafts: Vec<TokenId>,
    /// Whether a token is sampled after the last of `input`, and after each draft.
    pub sample: bool,
    /// Report the logprob of the prompt token that follows each of the chunk's, with this many of the likeliest tokens.
    pub prompt_logprobs: Option<usize>,
}

impl Chunk {
    /// Entries in the KV cache before this chunk.
    pub fn kv_len(&self) -> usize {
        self.start - self.trimmed.len()
    }

    /// Drafts included.
    pub fn token_count(&self) -> usize {
        self.input.token_count() + self.drafts.len()
    }

    /// How many tokens are sampled for it.
    pub fn sampled_rows(&self) -> usize {
        if self.sample { 1 + self.drafts.len() } else { 0 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Input {
    Tokens(Vec<TokenId>),
    /// The token sampled for this sequence by the step just before, which the host may not have seen yet.
    LastSampled,
}

impl Input {
    pub fn token_count(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::LastSampled => 1,
        }
    }
}

/// What a step gives back.
#[derive(Debug, Clone, Default)]
pub struct StepOutput {
    /// One for each sampled row. `None` where the logits were not numbers, or no token was allowed.
    pub sampled: Vec<Option<Sampled>>,
    /// One list for each chunk that asked, in the plan's order.
    pub prompt_logprobs: Vec<Vec<Logprobs>>,
    /// One for each `Export`, in order.
    pub exported: Vec<Vec<u8>>,
}
