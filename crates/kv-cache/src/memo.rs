//! Remembers a small value for each token of recent prefixes, for longer than their blocks stay cached.

use std::collections::HashMap;

use tailrace_types::{BLOCK_SIZE, BlockId};

use crate::{
    digest::{Digest, Symbol},
    group::Group,
    tree::Parent,
};

#[derive(Debug)]
pub struct PrefixMemo<T> {
    group: Group,
    values: HashMap<BlockId, Vec<T>>,
    capacity: usize,
    clock: u64,
}

/// The longest prefix that a memo has of some symbols.
pub struct Recalled<'a, T> {
    /// One for each of its symbols.
    pub values: Vec<&'a T>,
    /// Whether something that was recorded goes on from there.
    pub continues: bool,
}

impl<T: Clone + Default> PrefixMemo<T> {
    /// It forgets the least recently recorded beyond this many blocks.
    pub fn new(blocks: usize) -> Self {
        Self { group: Group::new(blocks), values: HashMap::new(), capacity: blocks * BLOCK_SIZE, clock: 0 }
    }

    /// The most symbols of one prefix that it keeps.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// `update` is given each symbol's index, with the value that it had or the default.
    pub fn record(&mut self, root: Digest, symbols: &[Symbol], mut update: impl FnMut(usize, &mut T)) {
        let mut path = Vec::new();
        for rows in symbols[..symbols.len().min(self.capacity)].chunks(BLOCK_SIZE) {
            let block = self.pin(Parent::after(root, &path), rows);
            let values = self.values.get_mut(&block).expect("a recorded block has values");
            (path.len() * BLOCK_SIZE..).zip(&mut values[..rows.len()]).for_each(|(index, value)| update(index, value));
            path.push(block);
        }
        for block in path.into_iter().rev() {
            self.clock += 1;
            self.group.pool.unpin(block, self.clock);
        }
    }

    pub fn recall(&self, root: Digest, symbols: &[Symbol]) -> Recalled<'_, T> {
        let tree = &self.group.tree;
        let (blocks, len) = tree.walk(root, symbols);
        let values = blocks.iter().flat_map(|block| &self.values[block]).take(len).collect();
        let continues = match blocks.last() {
            Some(last) if !len.is_multiple_of(BLOCK_SIZE) => tree.rows(*last) > len % BLOCK_SIZE,
            _ => tree.children(Parent::after(root, &blocks)).next().is_some(),
        };
        Recalled { values, continues }
    }

    /// A block that holds these rows. A new one starts with the values of the rows that it shares with another.
    fn pin(&mut self, parent: Parent, rows: &[Symbol]) -> BlockId {
        let nearest = self.group.tree.nearest(parent, rows);
        if let Some((block, _)) = nearest.filter(|(_, shared)| *shared == rows.len()) {
            self.group.pool.pin(block);
            return block;
        }
        let mut values = nearest.map_or(Vec::new(), |(block, shared)| self.values[&block][..shared].to_vec());
        values.resize(rows.len(), T::default());
        if self.group.pool.free() == 0 {
            // A parent is unpinned after its children, so this is a leaf.
            let (_, oldest) = self.group.pool.least_recent().expect("one prefix never pins every block");
            self.group.remove(oldest);
        }
        let block = self.group.pool.allocate(1, None)[0];
        self.group.insert(parent, rows, block);
        self.values.insert(block, values);
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_tail_is_forgotten_first() {
        let root = Digest::root("");
        let text = |first: u32, len: u32| Vec::from_iter((first..first + len).map(Symbol::token));
        let mut memo = PrefixMemo::<usize>::new(4);
        let recall = |memo: &PrefixMemo<usize>, symbols: &[Symbol]| {
            let Recalled { values, continues } = memo.recall(root, symbols);
            (values.len(), values.last().map(|value| **value), continues)
        };
        memo.record(root, &text(0, 150), |index, value| *value = index);
        assert_eq!(recall(&memo, &text(0, 200)), (150, Some(149), false));
        assert_eq!(recall(&memo, &[text(0, 70), text(9, 9)].concat()), (70, Some(69), true));
        memo.record(root, &text(1000, 100), |_, _| {});
        assert_eq!(recall(&memo, &text(0, 200)), (128, Some(127), false));
        memo.record(root, &text(2000, 999), |_, _| {});
        assert_eq!([0, 1000, 2000].map(|first| recall(&memo, &text(first, 999)).0), [0, 0, 256]);
    }
}
