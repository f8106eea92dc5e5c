//! Reference counts, free blocks, and the order in which cached blocks are evicted.

use std::collections::{BTreeMap, BTreeSet};

use tailrace_types::BlockId;

/// A block is free, pinned by sequences, or cached with no sequence and so evictable.
#[derive(Debug)]
pub(crate) struct BlockPool {
    capacity: usize,
    /// Every block that has ever been used. Those beyond have never been written, and may not be resident.
    blocks: Vec<Block>,
    free: BTreeSet<BlockId>,
    /// The evictable blocks, by when they were last used.
    lru: BTreeMap<u64, BlockId>,
}

#[derive(Debug, Default)]
struct Block {
    refs: usize,
    cached: bool,
    last_used: u64,
    version: u64,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, blocks: Vec::new(), free: BTreeSet::new(), lru: BTreeMap::new() }
    }

    pub fn used(&self) -> usize {
        self.blocks.len() - self.free.len()
    }

    pub fn free(&self) -> usize {
        self.capacity - self.used()
    }

    pub fn evictable(&self) -> usize {
        self.lru.len()
    }

    pub fn available(&self) -> usize {
        self.free() + self.evictable()
    }

    pub fn refs(&self, id: BlockId) -> usize {
        self.blocks[id as usize].refs
    }

    /// It changes whenever rows that were written may be written again.
    pub fn version(&self, id: BlockId) -> u64 {
        self.blocks[id as usize].version
    }

    pub fn least_recent(&self) -> Option<(u64, BlockId)> {
        self.lru.first_key_value().map(|(time, id)| (*time, *id))
    }

    /// Pins `count` free blocks. They follow `after`, or each other, where they can: a run needs no gather.
    pub fn allocate(&mut self, count: usize, after: Option<BlockId>) -> Vec<BlockId> {
        // New blocks become resident, so a run may use them only while few old ones are free.
        let may_grow = self.free.len() < count + self.blocks.len() / 4;
        let is_free = |pool: &Self, id: &BlockId| {
            pool.free.contains(id) || may_grow && *id as usize == pool.blocks.len() && pool.blocks.len() < pool.capacity
        };
        let mut next = after.map(|id| id + 1).filter(|id| is_free(self, id)).or_else(|| self.first_run(count));
        let mut take = || {
            let lowest = self.free.first().copied().unwrap_or(self.blocks.len() as BlockId);
            let id = next.filter(|id| is_free(self, id)).unwrap_or(lowest);
            if !self.free.remove(&id) {
                assert!(self.blocks.len() < self.capacity, "the caller made room");
                self.blocks.push(Block::default());
            }
            self.blocks[id as usize].refs = 1;
            self.invalidate(id);
            next = Some(id + 1);
            id
        };
        (0..count).map(|_| take()).collect()
    }

    /// The start of the first run of `count` free blocks, counting new ones if the free ones would not do anyway.
    fn first_run(&self, count: usize) -> Option<BlockId> {
        let mut run = 0..0;
        for &id in &self.free {
            run = if id == run.end { run.start } else { id }..id + 1;
            if run.len() >= count {
                return Some(run.start);
            }
        }
        let top = self.blocks.len() as BlockId;
        Some(if run.end == top { run.start } else { top })
    }

    pub fn pin(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.refs == 0 {
            self.lru.remove(&block.last_used).expect("the block is cached");
        }
        block.refs += 1;
    }

    /// `now` must differ on every call.
    pub fn unpin(&mut self, id: BlockId, now: u64) {
        let block = &mut self.blocks[id as usize];
        block.refs -= 1;
        block.last_used = now;
        match (block.refs, block.cached) {
            (0, true) => drop(self.lru.insert(now, id)),
            (0, false) => drop(self.free.insert(id)),
            _ => {}
        }
    }

    /// The block must be pinned.
    pub fn cache(&mut self, id: BlockId) {
        self.blocks[id as usize].cached = true;
    }

    /// Frees a cached block, or if it is pinned, lets it be freed.
    pub fn uncache(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if std::mem::take(&mut block.cached) && block.refs == 0 {
            self.lru.remove(&block.last_used);
            self.free.insert(id);
        }
    }

    pub fn invalidate(&mut self, id: BlockId) {
        self.blocks[id as usize].version += 1;
    }

    pub fn invalidate_all(&mut self) {
        self.blocks.iter_mut().for_each(|block| block.version += 1);
    }

    /// `pins` counts each block's holders, and `is_cached` tells whether the tree has it.
    pub fn check_integrity(&self, pins: &BTreeMap<BlockId, usize>, is_cached: impl Fn(BlockId) -> bool) {
        assert!(self.blocks.len() <= self.capacity && pins.keys().all(|id| (*id as usize) < self.blocks.len()));
        for (id, block) in (0..).zip(&self.blocks) {
            assert_eq!(block.refs, pins.get(&id).copied().unwrap_or(0), "references to block {id}");
            assert_eq!(block.cached, is_cached(id), "whether block {id} is cached");
            assert_eq!(self.free.contains(&id), block.refs == 0 && !block.cached, "whether block {id} is free");
            let is_evictable = self.lru.get(&block.last_used) == Some(&id);
            assert_eq!(is_evictable, block.refs == 0 && block.cached, "whether block {id} is evictable");
        }
        assert_eq!(self.lru.len() + self.free.len() + pins.len(), self.blocks.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_come_in_runs_and_old_ones_are_used_before_the_pool_grows() {
        let mut pool = BlockPool::new(20);
        assert_eq!(pool.allocate(10, None), Vec::from_iter(0..10));
        [1, 4, 5, 6].into_iter().for_each(|id| pool.unpin(id, id.into()));
        assert_eq!(pool.allocate(2, None), [4, 5]);
        assert_eq!(pool.allocate(1, Some(5)), [6]);
        assert_eq!(pool.allocate(2, None), [10, 11]);
        [3, 7, 8].into_iter().for_each(|id| pool.unpin(id, id.into()));
        assert_eq!(pool.allocate(1, Some(11)), [1]);
        assert_eq!(pool.allocate(11, None), [12, 13, 14, 15, 16, 17, 18, 19, 3, 7, 8]);
    }
}
