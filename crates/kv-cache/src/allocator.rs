//! Gives blocks to sequences, and caches the full blocks that they compute.

use tailrace_types::{Action, BLOCK_SIZE, BlockId, KvCacheSpec, LayerGroup, NO_BLOCK, PoolSize, Unit};

use crate::{
    allocation::{Allocation, Room},
    digest::Symbol,
    group::Group,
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

    /// Unpins all that a sequence holds, last block first, so that a cached block is never evicted before its children.
    pub fn free(&mut self, allocation: Allocation) {
        allocation.units().rev().for_each(|unit| self.unpin(unit));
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
