//! Checks the allocator's invariants, for tests.

use std::collections::BTreeMap;

use tailrace_types::{BLOCK_SIZE, LayerGroup, NO_BLOCK, Unit};

use crate::{allocation::Allocation, allocator::KvAllocator, tree::Parent};

impl KvAllocator {
    /// Panics unless the books agree with themselves and with `allocations`, which must be all that are open.
    pub fn check_integrity<'a>(&self, allocations: impl Iterator<Item = &'a Allocation>) {
        let mut pins = BTreeMap::<Unit, usize>::new();
        for allocation in allocations {
            allocation.units().for_each(|unit| *pins.entry(unit).or_default() += 1);
            self.check_allocation(allocation);
        }
        for group in [&self.full, &self.sliding, &self.recurrent] {
            let own = pins.iter().map(|(unit, count)| (self.locate(*unit), *count));
            let own = own.filter(|((of, _), _)| std::ptr::eq(*of, group)).map(|((_, id), count)| (id, count));
            group.pool.check_integrity(&own.collect(), |id| group.tree.edge(id).is_some());
            group.tree.check_integrity();
            for block in group.tree.blocks() {
                if let Some((Parent::Block(parent), _)) = group.tree.edge(block) {
                    assert_eq!(self.full.tree.rows(parent), BLOCK_SIZE, "only a whole block has children");
                    assert!(self.full.pool.refs(parent) >= group.pool.refs(block), "a pinned block's parent is pinned");
                }
            }
        }
    }

    fn check_allocation(&self, allocation: &Allocation) {
        for (index, block) in allocation.tables.full[..allocation.whole_blocks].iter().enumerate() {
            assert_eq!(self.full.tree.edge(*block), Some(allocation.edge(index, allocation.committed())));
        }
        for group in self.groups() {
            let table = allocation.tables.of(group);
            let absent = if group == LayerGroup::Sliding { allocation.left_behind } else { 0 };
            assert!(table.iter().enumerate().all(|(index, block)| (*block == NO_BLOCK) == (index < absent)));
            let mut writable = table.iter().skip(absent.max(allocation.committed() / BLOCK_SIZE));
            assert!(writable.all(|block| self.of(group).pool.refs(*block) == 1), "a block being written is not shared");
        }
    }
}
