//! Caches the places from which sliding and recurrent layers can resume.

use tailrace_types::{Action, BLOCK_SIZE, LayerGroup, SlotId, Unit};

use crate::{allocation::Allocation, allocator::KvAllocator};

impl KvAllocator {
    /// Whether a sequence can resume from any cached entry, and not only where `checkpoint` was called.
    pub fn resumes_anywhere(&self) -> bool {
        self.window.is_none() && self.spec.can_rewind()
    }

    /// Copies the recurrent state for a later `checkpoint`, as it is after `entries`. False if there is no room.
    pub fn snapshot(&mut self, allocation: &mut Allocation, entries: usize) -> bool {
        let Some(slot) = allocation.slot.filter(|_| self.recurrent.pool.available() > 0) else { return false };
        let copy = self.take(Unit::Recurrent, 1, None)[0];
        self.actions.push(Action::Copy { from: Unit::Recurrent(slot), to: Unit::Recurrent(copy) });
        allocation.snapshots.push((entries, copy));
        true
    }

    /// Caches what it takes to resume after `entries` committed entries: the window there, and the snapshot.
    /// Call it before `slide`.
    pub fn checkpoint(&mut self, allocation: &mut Allocation, entries: usize) {
        let snapshot = allocation.snapshots.extract_if(.., |(at, _)| *at == entries).last().map(|(_, slot)| slot);
        self.cache_resume_point(allocation, entries, snapshot);
        snapshot.into_iter().for_each(|slot| self.unpin(Unit::Recurrent(slot)));
    }

    /// The same for a sequence's last committed entry. Its own recurrent state is cached, so it must compute no more.
    pub fn checkpoint_end(&mut self, allocation: &Allocation) {
        self.cache_resume_point(allocation, allocation.committed(), allocation.slot);
    }

    fn cache_resume_point(&mut self, allocation: &Allocation, entries: usize, state: Option<SlotId>) {
        if !self.caching || entries == 0 {
            return;
        }
        let blocks = entries.div_ceil(BLOCK_SIZE);
        if self.window.is_some() {
            for index in self.first_visible(entries).max(allocation.left_behind)..blocks {
                let (parent, symbols) = allocation.edge(index, allocation.committed());
                let cached = self.sliding.insert(parent, symbols, allocation.tables.sliding[index]);
                self.touch(Unit::Block(LayerGroup::Sliding, cached));
            }
        }
        if let Some(state) = state {
            let (parent, symbols) = allocation.edge(blocks - 1, entries);
            match self.recurrent.tree.child(parent, symbols) {
                Some(twin) => self.touch(Unit::Recurrent(twin)),
                None => self.recurrent.insert_new(parent, symbols, state),
            }
        }
    }
}
