//! One sequence of a step, and where it lies in the KV cache.

use std::{ops::Range, sync::Arc};

use tailrace_types::{AdapterId, BLOCK_SIZE, BlockId, BlockTables, SequenceId, SlotId};

use crate::{Attention, ImageMask};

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

impl BatchSequence {
    /// Sequences of these lengths with no entries yet, one after another and each on blocks of its own.
    pub fn fresh(lengths: &[usize]) -> Vec<Self> {
        let mut rows = 0..0;
        let mut blocks: Range<BlockId> = 0..0;
        let sequence = |(id, &length): (_, &usize)| {
            rows = rows.end..rows.end + length;
            blocks = blocks.end..blocks.end + length.div_ceil(BLOCK_SIZE) as BlockId;
            let tables = BlockTables { full: Arc::new(blocks.clone().collect()), ..BlockTables::default() };
            Self { id, rows: rows.clone(), tables, ..Self::default() }
        };
        (0..).zip(lengths).map(sequence).collect()
    }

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
