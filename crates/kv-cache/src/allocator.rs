//! Gives blocks to sequences, caches what they compute, and evicts.

use tailrace_types::{Action, BLOCK_SIZE, BlockId, KvCacheSpec, LayerGroup, NO_BLOCK, PoolSize, SlotId, Unit};

use crate::{
    allocation::{Allocation, Room},
    digest::Symbol,
    group::Group,
    tree::Parent,
};

/// The books of the pool. Sliding blocks and recurrent states hang in trees of their own, under the full blocks.
#[derive(Debug)]
pub struct KvAllocator {
    /// For the next plan.
    pub actions: Vec<Action>,
    pub(crate) spec: KvCacheSpec,
    /// How far back sliding layers keep entries, if there are any.
    pub(crate) window: Option<usize>,
    pub(crate) caching: bool,
    pub(crate) full: Group,
    pub(crate) sliding: Group,
    pub(crate) recurrent: Group,
    /// Counts uses, to order them.
    clock: u64,
}

impl KvAllocator {
    /// Without `caching`, no block is shared or outlives its sequence.
    pub fn new(spec: KvCacheSpec, size: PoolSize, caching: bool) -> Self {
        Self {
            actions: Vec::new(),
            spec,
            window: (spec.sliding_block_bytes > 0).then_some(spec.window),
            caching,
            full: Group::new(size.full_blocks),
            sliding: Group::new(size.sliding_blocks),
            recurrent: Group::new(size.recurrent_slots),
            clock: 0,
        }
    }

    /// Whether a sequence can resume from any cached entry, and not only where `checkpoint` was called.
    pub fn resumes_anywhere(&self) -> bool {
        self.window.is_none() && self.spec.can_rewind()
    }

    /// The layer groups that the model has.
    pub(crate) fn groups(&self) -> impl Iterator<Item = LayerGroup> + use<> {
        [LayerGroup::Full].into_iter().chain(self.window.map(|_| LayerGroup::Sliding))
    }

    /// The first sliding block that the token after `entries` can see.
    pub(crate) fn first_visible(&self, entries: usize) -> usize {
        self.window.map_or(0, |window| (entries + 1).saturating_sub(window) / BLOCK_SIZE)
    }

    /// How long a table must be. A sliding one holds a steady number of blocks, or others would take what it gives back.
    pub(crate) fn table_len(&self, group: LayerGroup, left_behind: usize, room: Room) -> usize {
        let reserved = room.reserved.div_ceil(BLOCK_SIZE);
        match self.window.filter(|_| group == LayerGroup::Sliding) {
            Some(window) => {
                reserved.min(room.next.div_ceil(BLOCK_SIZE).max(left_behind + window.div_ceil(BLOCK_SIZE) + 1))
            }
            None => reserved,
        }
    }

    fn missing(&self, allocation: &Allocation, group: LayerGroup, room: Room) -> usize {
        self.table_len(group, allocation.left_behind, room).saturating_sub(allocation.tables.of(group).len())
    }

    /// Whether `allocate` would succeed for all of these together.
    pub fn can_allocate<'a>(&self, wanted: impl Iterator<Item = (&'a Allocation, Room)> + Clone) -> bool {
        self.groups().all(|group| {
            let missing = wanted.clone().map(|(allocation, room)| self.missing(allocation, group, room));
            missing.sum::<usize>() <= self.of(group).pool.available()
        })
    }

    /// Gives a sequence all the blocks that it lacks, or none.
    pub fn allocate(&mut self, allocation: &mut Allocation, room: Room) -> bool {
        let fits = self.can_allocate([(&*allocation, room)].into_iter());
        for group in self.groups().filter(|_| fits) {
            self.append(allocation, group, self.missing(allocation, group, room));
        }
        fits
    }

    /// Makes room for as many of `entries` as it can, and returns how many that is.
    pub fn allocate_up_to(&mut self, allocation: &mut Allocation, mut entries: usize) -> usize {
        for group in self.groups() {
            let most = allocation.tables.of(group).len() + self.of(group).pool.available();
            entries = entries.min(most.saturating_mul(BLOCK_SIZE));
        }
        self.allocate(allocation, Room { reserved: entries, next: entries });
        entries
    }

    /// Gives back the blocks past `entries`, as after rejected drafts.
    pub fn truncate(&mut self, allocation: &mut Allocation, entries: usize) {
        for group in self.groups() {
            while allocation.tables.of(group).len() > entries.div_ceil(BLOCK_SIZE) {
                let block = allocation.table_mut(group).pop().expect("the table is not empty");
                self.unpin(Unit::Block(group, block));
            }
        }
    }

    pub(crate) fn append(&mut self, allocation: &mut Allocation, group: LayerGroup, count: usize) {
        if count > 0 {
            let last = allocation.tables.of(group).last().copied().filter(|block| *block != NO_BLOCK);
            let blocks = self.take(|id| Unit::Block(group, id), count, last);
            allocation.table_mut(group).extend(blocks);
        }
    }

    /// Pins `count` units of one kind, evicting if need be. They must be available.
    pub(crate) fn take(
        &mut self,
        kind: impl Fn(BlockId) -> Unit,
        count: usize,
        after: Option<BlockId>,
    ) -> Vec<BlockId> {
        loop {
            let pool = &mut self.locate_mut(kind(0)).0.pool;
            if pool.free() >= count {
                return pool.allocate(count, after);
            }
            let (_, oldest) = pool.least_recent().expect("the caller checked what is available");
            self.uncache(kind(oldest));
        }
    }

    /// Records that the next entries have been written, and offers their full blocks to other sequences.
    pub fn commit(&mut self, allocation: &mut Allocation, symbols: &[Symbol]) {
        allocation.symbols.extend(symbols);
        if !self.caching {
            return;
        }
        let entries = allocation.committed();
        for index in allocation.whole_blocks..entries.div_ceil(BLOCK_SIZE) {
            let own = allocation.tables.full[index];
            let (parent, symbols) = allocation.edge(index, entries);
            let cached = self.full.insert(parent, symbols, own);
            if symbols.len() == BLOCK_SIZE {
                allocation.whole_blocks += 1;
                // Another sequence computed the same block first. Sharing it keeps every cached block's parent pinned.
                if cached != own {
                    self.full.pool.pin(cached);
                    self.unpin(Unit::Block(LayerGroup::Full, own));
                    allocation.table_mut(LayerGroup::Full)[index] = cached;
                }
            }
        }
    }

    /// Gives back the sliding blocks that no later token can see.
    pub fn slide(&mut self, allocation: &mut Allocation) {
        while allocation.left_behind < self.first_visible(allocation.committed()) {
            let index = allocation.left_behind;
            let block = std::mem::replace(&mut allocation.table_mut(LayerGroup::Sliding)[index], NO_BLOCK);
            self.unpin(Unit::Block(LayerGroup::Sliding, block));
            allocation.left_behind += 1;
        }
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

    /// Unpins all that a sequence holds, last block first, so that a cached block is never evicted before its children.
    pub fn free(&mut self, allocation: Allocation) {
        allocation.units().rev().for_each(|unit| self.unpin(unit));
    }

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

    /// Pinned or cached.
    pub fn used_bytes(&self) -> usize {
        self.bytes(|group| group.pool.used())
    }

    /// Cached, and held by no sequence.
    pub fn evictable_bytes(&self) -> usize {
        self.bytes(|group| group.pool.evictable())
    }

    pub fn evictable_blocks(&self) -> usize {
        self.full.pool.evictable()
    }

    /// A later time than any before, on the scale of `least_recent`.
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn bytes(&self, count: impl Fn(&Group) -> usize) -> usize {
        count(&self.full) * self.spec.full_block_bytes
            + count(&self.sliding) * self.spec.sliding_block_bytes
            + count(&self.recurrent) * self.spec.recurrent_bytes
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

    pub(crate) fn refs(&self, unit: Unit) -> usize {
        let (group, id) = self.locate(unit);
        group.pool.refs(id)
    }

    pub(crate) fn pin(&mut self, unit: Unit) {
        let (group, id) = self.locate_mut(unit);
        group.pool.pin(id);
    }

    pub(crate) fn unpin(&mut self, unit: Unit) {
        let now = self.tick();
        let (group, id) = self.locate_mut(unit);
        group.pool.unpin(id, now);
    }

    pub(crate) fn touch(&mut self, unit: Unit) {
        self.pin(unit);
        self.unpin(unit);
    }

    pub(crate) fn of(&self, group: LayerGroup) -> &Group {
        self.locate(Unit::Block(group, 0)).0
    }

    pub(crate) fn locate(&self, unit: Unit) -> (&Group, BlockId) {
        match unit {
            Unit::Block(LayerGroup::Full, id) => (&self.full, id),
            Unit::Block(LayerGroup::Sliding, id) => (&self.sliding, id),
            Unit::Recurrent(id) => (&self.recurrent, id),
        }
    }

    pub(crate) fn locate_mut(&mut self, unit: Unit) -> (&mut Group, BlockId) {
        match unit {
            Unit::Block(LayerGroup::Full, id) => (&mut self.full, id),
            Unit::Block(LayerGroup::Sliding, id) => (&mut self.sliding, id),
            Unit::Recurrent(id) => (&mut self.recurrent, id),
        }
    }
}
