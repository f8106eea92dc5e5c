//! A pool of blocks with the tree of those that are cached. The two change together.

use tailrace_types::BlockId;

use crate::{
    digest::Symbol,
    pool::BlockPool,
    tree::{Parent, RadixTree},
};

#[derive(Debug)]
pub(crate) struct Group {
    pub pool: BlockPool,
    pub tree: RadixTree,
}

impl Group {
    pub fn new(capacity: usize) -> Self {
        Self { pool: BlockPool::new(capacity), tree: RadixTree::default() }
    }

    /// Caches a pinned block that holds `symbols`, unless another has them all. Returns the one that stands for them.
    pub fn insert(&mut self, parent: Parent, symbols: &[Symbol], block: BlockId) -> BlockId {
        if self.tree.edge(block) == Some((parent, symbols)) {
            return block;
        }
        self.remove(block);
        match self.tree.nearest(parent, symbols) {
            Some((twin, shared)) if shared == symbols.len() => return twin,
            Some((shorter, shared)) if shared == self.tree.rows(shorter) && self.pool.refs(shorter) == 0 => {
                self.remove(shorter);
            }
            _ => {}
        }
        self.insert_new(parent, symbols, block);
        block
    }

    /// The same, when no child of `parent` has exactly these symbols.
    pub fn insert_new(&mut self, parent: Parent, symbols: &[Symbol], block: BlockId) {
        self.tree.insert(parent, symbols, block);
        self.pool.cache(block);
    }

    /// Takes a block out of the cache, if it is there.
    pub fn remove(&mut self, block: BlockId) {
        self.tree.remove(block);
        self.pool.uncache(block);
    }
}
