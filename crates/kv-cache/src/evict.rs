//! Takes units out of the cache.

use tailrace_types::{BlockId, LayerGroup, Unit};

use crate::{allocation::Allocation, allocator::KvAllocator, group::Group, tree::Parent};

impl KvAllocator {
    /// Frees a sequence whose entries may be NaN. They leave the cache, unless a running sequence shares them.
    pub fn purge(&mut self, allocation: Allocation) {
        for unit in allocation.units() {
            if self.refs(unit) == 1 {
                self.discard(unit);
            }
        }
        self.free(allocation);
    }

    /// Forgets a unit whose contents are lost, and all that was cached after it.
    pub fn discard(&mut self, unit: Unit) {
        self.uncache(unit);
        let (group, id) = self.locate_mut(unit);
        group.pool.invalidate(id);
    }

    /// The unit that `evict` would free, and when it was last used.
    pub fn least_recent(&self) -> Option<(u64, Unit)> {
        let oldest =
            |group: &Group, kind: fn(BlockId) -> Unit| group.pool.least_recent().map(|(at, id)| (at, kind(id)));
        let full = oldest(&self.full, |id| Unit::Block(LayerGroup::Full, id));
        let sliding = oldest(&self.sliding, |id| Unit::Block(LayerGroup::Sliding, id));
        [full, sliding, oldest(&self.recurrent, Unit::Recurrent)].into_iter().flatten().min()
    }

    /// Frees the cached unit that was used least recently. False if there is none.
    pub fn evict(&mut self) -> bool {
        self.least_recent().map(|(_, unit)| self.uncache(unit)).is_some()
    }

    /// Forgets everything, once every allocation has been freed.
    pub fn clear(&mut self) {
        while self.evict() {}
        [&mut self.full, &mut self.sliding, &mut self.recurrent]
            .into_iter()
            .for_each(|group| group.pool.invalidate_all());
    }

    pub(crate) fn uncache(&mut self, unit: Unit) {
        let mut doomed = vec![unit];
        while let Some(unit) = doomed.pop() {
            doomed.extend(self.children(unit));
            let (group, id) = self.locate_mut(unit);
            group.remove(id);
        }
    }

    pub(crate) fn children(&self, unit: Unit) -> Vec<Unit> {
        let Unit::Block(LayerGroup::Full, block) = unit else { return Vec::new() };
        let parent = Parent::Block(block);
        let full = self.full.tree.children(parent).map(|id| Unit::Block(LayerGroup::Full, id));
        let sliding = self.sliding.tree.children(parent).map(|id| Unit::Block(LayerGroup::Sliding, id));
        full.chain(sliding).chain(self.recurrent.tree.children(parent).map(Unit::Recurrent)).collect()
    }
}
