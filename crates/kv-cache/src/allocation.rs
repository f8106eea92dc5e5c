//! What one sequence holds.

use std::sync::Arc;

use tailrace_types::{BLOCK_SIZE, BlockId, BlockTables, LayerGroup, NO_BLOCK, SlotId, Unit};

use crate::{
    digest::{Digest, Symbol},
    tree::Parent,
};

/// A running sequence's blocks and recurrent state, pinned until it is given to `KvAllocator::free`.
#[derive(Debug)]
pub struct Allocation {
    pub(crate) root: Digest,
    /// One for each entry that is known to have been written.
    pub(crate) symbols: Vec<Symbol>,
    /// How many leading full blocks are whole, and in the tree.
    pub(crate) whole_blocks: usize,
    /// How many leading sliding blocks the window has left behind.
    pub(crate) left_behind: usize,
    pub(crate) tables: BlockTables,
    pub(crate) slot: Option<SlotId>,
    /// Copies of the recurrent state, each with its entry count, that wait for their entries to be committed.
    pub(crate) snapshots: Vec<(usize, SlotId)>,
}

/// What a sequence needs room for, in entries.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    /// Its whole prompt, so that a prefill never stalls half way.
    pub reserved: usize,
    /// As far as its next token. Sliding layers reserve no more than a window beyond this.
    pub next: usize,
}

impl Allocation {
    pub fn tables(&self) -> &BlockTables {
        &self.tables
    }

    pub fn slot(&self) -> Option<SlotId> {
        self.slot
    }

    pub fn committed(&self) -> usize {
        self.symbols.len()
    }

    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    /// Everything that it pins.
    pub fn units(&self) -> impl DoubleEndedIterator<Item = Unit> {
        let blocks = |group| {
            let held = self.tables.of(group).iter().filter(|block| **block != NO_BLOCK);
            held.map(move |block| Unit::Block(group, *block))
        };
        let slots = self.slot.into_iter().chain(self.snapshots.iter().map(|(_, slot)| *slot));
        slots.map(Unit::Recurrent).chain(blocks(LayerGroup::Sliding)).chain(blocks(LayerGroup::Full))
    }

    pub(crate) fn table_mut(&mut self, group: LayerGroup) -> &mut Vec<BlockId> {
        Arc::make_mut(match group {
            LayerGroup::Full => &mut self.tables.full,
            LayerGroup::Sliding => &mut self.tables.sliding,
        })
    }

    /// Where block `index` hangs in the tree, with its symbols among the first `entries`.
    pub(crate) fn edge(&self, index: usize, entries: usize) -> (Parent, &[Symbol]) {
        let rows = index * BLOCK_SIZE..entries.min((index + 1) * BLOCK_SIZE);
        (Parent::after(self.root, &self.tables.full[..index]), &self.symbols[rows])
    }
}
