//! The sequences in one step, and where they lie in the KV cache.

use std::ops::Range;

use tailrace_mlx::Array;
use tailrace_types::{AdapterId, BlockTables, SequenceId, SlotId};

use crate::{Attention, ImageMask, KvCache, Uncommitted};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// This row of [`Batch::last_sampled`]. If that is [`crate::NO_TOKEN`], any row of the table is embedded.
    Sampled(usize),
}

/// A ragged batch: the sequences' tokens lie one after another.
pub struct Batch<'a> {
    pub cache: &'a mut KvCache,
    pub sequences: Vec<BatchSequence>,
    /// Empty when the input is not text.
    pub tokens: Vec<Token>,
    /// Time, row and column of each token. They are equal for text.
    pub positions: Vec<[i32; 3]>,
    /// What `sample` returned in the step before.
    pub last_sampled: Option<Array>,
    /// Lets CUDA capture the step as a graph, and replay that for later such steps with as many sequences.
    ///
    /// Each sequence must have one token, and the step must call no stock op: both are checked. It should also call the
    /// same ops with the same weights every time. If it does not, the result is the captured step's, which is wrong but
    /// safe: a graph keeps its weights alive, and each replay checks the tokens and the KV cache.
    pub allow_cuda_graph: bool,
    /// What the recurrent ops leave for [`crate::Ops::commit`].
    pub uncommitted: Uncommitted,
}

#[derive(Debug, Clone, Default)]
pub struct BatchSequence {
    /// A hint of whose tables these are, for a form that keeps them on the device.
    pub id: SequenceId,
    /// Its tokens among the batch's. Never empty.
    pub rows: Range<usize>,
    /// Entries in its KV cache before this step.
    pub kv_len: usize,
    /// No other sequence of the batch uses a block that this one writes.
    pub tables: BlockTables,
    pub recurrent: Option<SlotId>,
    /// Its last tokens are guesses, so recurrent ops read its state but do not write it.
    pub has_drafts: bool,
    /// For hidden states that are [`crate::HiddenStates::of_batch`].
    pub adapter: Option<AdapterId>,
    /// The entries of each image, among those of this step, for [`crate::Attention::images`].
    pub images: Vec<Range<usize>>,
}

impl<'a> Batch<'a> {
    pub fn new(cache: &'a mut KvCache) -> Self {
        Self {
            cache,
            sequences: Vec::new(),
            tokens: Vec::new(),
            positions: Vec::new(),
            last_sampled: None,
            allow_cuda_graph: false,
            uncommitted: Uncommitted::default(),
        }
    }

    pub fn token_count(&self) -> usize {
        self.positions.len()
    }
}

impl BatchSequence {
    /// Entries in its KV cache after this step.
    pub fn end(&self) -> usize {
        self.kv_len + self.rows.len()
    }

    /// The ranges of entries within which `attention` looks both ways.
    pub(crate) fn bidirectional(&self, attention: &Attention) -> &[Range<usize>] {
        if attention.images == ImageMask::Causal { &[] } else { &self.images }
    }

    pub(crate) fn slot(&self) -> SlotId {
        self.recurrent.expect("a sequence of a recurrent model has a slot")
    }
}
