//! Finds blocks for a sequence whose oldest entries are dropped. Its keys turn to new positions, so it can share none.

use std::ops::Range;

use tailrace_types::{BLOCK_SIZE, BlockId, BlockTables, LayerGroup, NO_BLOCK, Unit};

use crate::{allocation::Allocation, allocator::KvAllocator, digest::Digest};

impl KvAllocator {
    /// Moves a sequence, all of whose entries are committed, under `root` without the entries in `dropped`. Returns
    /// its old tables, or `None` if there is no room.
    ///
    /// Blocks are rewritten in place unless they are shared, or hold some of the first `preserved` entries and there is
    /// room to leave them in the cache.
    pub fn trim(
        &mut self,
        allocation: &mut Allocation,
        dropped: Range<usize>,
        root: Digest,
        preserved: usize,
    ) -> Option<BlockTables> {
        let old = allocation.tables.clone();
        let entries = allocation.committed() - dropped.len();
        let left_behind = self.first_visible(entries);
        let kept = |group| if group == LayerGroup::Full { 0 } else { left_behind }..entries.div_ceil(BLOCK_SIZE);
        let must_move = |this: &Self, group, index: usize| {
            let block = old.of(group)[index];
            block == NO_BLOCK || this.of(group).pool.refs(block) > 1
        };
        let mut moves = Vec::new();
        for group in self.groups() {
            let (mut moved, rest): (Vec<_>, Vec<_>) = kept(group).partition(|index| must_move(self, group, *index));
            let spare = self.of(group).pool.available().checked_sub(moved.len())?;
            let is_cached = |index: usize| self.of(group).tree.edge(old.of(group)[index]).is_some();
            moved.extend(
                rest.into_iter().filter(|&index| index * BLOCK_SIZE < preserved && is_cached(index)).take(spare),
            );
            moved.sort_unstable();
            moves.push((group, moved));
        }

        let mut given_up = Vec::new();
        for (group, moved) in moves {
            let unit = |block: BlockId| Unit::Block(group, block);
            let mut fresh = self.take(unit, moved.len(), None).into_iter();
            let mut table = vec![NO_BLOCK; kept(group).end];
            for index in kept(group) {
                table[index] = match moved.binary_search(&index) {
                    Ok(_) => fresh.next().expect("each block that moves has a new one"),
                    Err(_) => {
                        self.discard(unit(old.of(group)[index]));
                        old.of(group)[index]
                    }
                };
            }
            let unused = old.of(group).iter().enumerate().filter(|(index, block)| table.get(*index) != Some(block));
            given_up.extend(unused.filter(|(_, block)| **block != NO_BLOCK).map(|(_, block)| unit(*block)));
            *allocation.table_mut(group) = table;
        }
        given_up.into_iter().rev().for_each(|unit| self.unpin(unit));
        allocation.symbols.drain(dropped);
        allocation.root = root;
        allocation.whole_blocks = 0;
        allocation.left_behind = left_behind;
        Some(old)
    }
}
