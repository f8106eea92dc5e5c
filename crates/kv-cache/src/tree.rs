//! A radix tree whose every edge is one block's symbols. Only a whole block has children.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    ops::Bound::{Excluded, Included, Unbounded},
    sync::Arc,
};

use tailrace_types::{BLOCK_SIZE, BlockId};

use crate::digest::{Digest, Symbol};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Parent {
    Root(Digest),
    Block(BlockId),
}

impl Parent {
    /// The parent of what follows these whole blocks.
    pub fn after(root: Digest, blocks: &[BlockId]) -> Self {
        blocks.last().map_or(Self::Root(root), |block| Self::Block(*block))
    }
}

#[derive(Debug, Default)]
pub(crate) struct RadixTree {
    children: HashMap<Parent, BTreeMap<Arc<[Symbol]>, BlockId>>,
    edges: HashMap<BlockId, (Parent, Arc<[Symbol]>)>,
}

impl RadixTree {
    pub fn edge(&self, block: BlockId) -> Option<(Parent, &[Symbol])> {
        self.edges.get(&block).map(|(parent, symbols)| (*parent, &**symbols))
    }

    /// How many symbols a block of the tree holds.
    pub fn rows(&self, block: BlockId) -> usize {
        self.edges[&block].1.len()
    }

    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.edges.keys().copied()
    }

    pub fn children(&self, parent: Parent) -> impl Iterator<Item = BlockId> {
        self.children.get(&parent).into_iter().flat_map(BTreeMap::values).copied()
    }

    pub fn child(&self, parent: Parent, symbols: &[Symbol]) -> Option<BlockId> {
        self.children.get(&parent)?.get(symbols).copied()
    }

    /// The child that shares most with `symbols`, and how much. In sorted order it is one of their two neighbours.
    pub fn nearest(&self, parent: Parent, symbols: &[Symbol]) -> Option<(BlockId, usize)> {
        let children = self.children.get(&parent)?;
        let before = children.range::<[Symbol], _>((Unbounded, Excluded(symbols))).next_back();
        let after = children.range::<[Symbol], _>((Included(symbols), Unbounded)).next();
        let shared = |edge: &[Symbol]| edge.iter().zip(symbols).take_while(|(a, b)| a == b).count();
        let neighbours = before.into_iter().chain(after).map(|(edge, block)| (*block, shared(edge)));
        neighbours.filter(|(_, shared)| *shared > 0).min_by_key(|(_, shared)| Reverse(*shared))
    }

    /// The blocks of the longest prefix of `symbols` that the tree has, and its length. The last may match in part.
    pub fn walk(&self, root: Digest, symbols: &[Symbol]) -> (Vec<BlockId>, usize) {
        let mut blocks = Vec::new();
        let mut len = 0;
        for rows in symbols.chunks(BLOCK_SIZE) {
            let Some((block, shared)) = self.nearest(Parent::after(root, &blocks), rows) else { break };
            blocks.push(block);
            len += shared;
            if shared < BLOCK_SIZE {
                break;
            }
        }
        (blocks, len)
    }

    pub fn insert(&mut self, parent: Parent, symbols: &[Symbol], block: BlockId) {
        let symbols: Arc<[Symbol]> = symbols.into();
        self.children.entry(parent).or_default().insert(symbols.clone(), block);
        self.edges.insert(block, (parent, symbols));
    }

    /// Leaves its children where they are. Does nothing if the block is not in the tree.
    pub fn remove(&mut self, block: BlockId) {
        let Some((parent, symbols)) = self.edges.remove(&block) else { return };
        let siblings = self.children.get_mut(&parent).expect("an edge has a parent");
        siblings.remove(&symbols);
        if siblings.is_empty() {
            self.children.remove(&parent);
        }
    }

    pub fn check_integrity(&self) {
        assert_eq!(self.children.values().map(BTreeMap::len).sum::<usize>(), self.edges.len());
        for (block, (parent, symbols)) in &self.edges {
            assert!((1..=BLOCK_SIZE).contains(&symbols.len()), "the length of block {block}");
            assert_eq!(self.child(*parent, symbols), Some(*block));
        }
    }
}
