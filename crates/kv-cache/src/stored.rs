//! Which units a prefix has on disk, and their keys.
//!
//! A unit's key is its kind and the digest of every symbol up to its last row, chained block by block.

use tailrace_types::{BLOCK_SIZE, KvCacheSpec, LayerGroup, NO_BLOCK, Unit};

use crate::{
    allocation::Allocation,
    allocator::KvAllocator,
    digest::{Digest, Symbol},
};

const FULL: &str = "full";
const SLIDING: &str = "sliding";
const RECURRENT: &str = "recurrent";

/// A unit in memory, with its key on disk.
#[derive(Debug, Clone, Copy)]
pub struct StoredUnit {
    pub key: Digest,
    pub unit: Unit,
    version: u64,
}

/// The digests of a list of symbols' prefixes.
struct Prefixes<'a> {
    symbols: &'a [Symbol],
    /// The root, and then one for each whole block so far.
    chain: Vec<Digest>,
}

impl Prefixes<'_> {
    /// The key of the unit whose last row is entry `end - 1`.
    fn key(&mut self, kind: &str, end: usize) -> Digest {
        let index = (end - 1) / BLOCK_SIZE;
        while self.chain.len() <= index {
            let last = self.chain.len() - 1;
            self.chain.push(self.chain[last].then(&self.symbols[last * BLOCK_SIZE..][..BLOCK_SIZE]));
        }
        self.chain[index].then(&self.symbols[index * BLOCK_SIZE..end]).labelled(kind)
    }
}

/// Where each block of a prefix of `entries` ends, from block `first` on.
fn block_ends(first: usize, entries: usize) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    (first..entries.div_ceil(BLOCK_SIZE)).map(move |index| (index, entries.min((index + 1) * BLOCK_SIZE)))
}

/// The longest prefix of `symbols`, of more than `least` entries, for which `exists` finds all that a sequence needs.
pub fn longest_stored(
    spec: KvCacheSpec,
    root: Digest,
    symbols: &[Symbol],
    least: usize,
    exists: &impl Fn(Digest) -> bool,
) -> Option<usize> {
    let mut prefixes = Prefixes { symbols, chain: vec![root] };
    let mut has = |kind, end| exists(prefixes.key(kind, end));
    let whole = (1..=symbols.len() / BLOCK_SIZE).take_while(|blocks| has(FULL, blocks * BLOCK_SIZE)).count();
    (least + 1..=symbols.len().min((whole + 1) * BLOCK_SIZE - 1)).rev().find(|&entries| {
        let mut window = block_ends((entries + 1).saturating_sub(spec.window) / BLOCK_SIZE, entries).rev();
        has(FULL, entries)
            && (spec.can_rewind() || has(RECURRENT, entries))
            && (spec.sliding_block_bytes == 0 || window.all(|(_, end)| has(SLIDING, end)))
    })
}

impl KvAllocator {
    /// What to write to disk so that a sequence can resume after `entries`, first block first. Without `checkpointed`
    /// it is only the whole full blocks.
    pub fn units_to_store(&self, allocation: &Allocation, entries: usize, checkpointed: bool) -> Vec<StoredUnit> {
        let entries = if checkpointed { entries } else { entries / BLOCK_SIZE * BLOCK_SIZE };
        let mut prefixes = Prefixes { symbols: &allocation.symbols, chain: vec![allocation.root] };
        let mut units = self.blocks_to_store(allocation, &mut prefixes, LayerGroup::Full, 0, entries);
        if checkpointed && entries > 0 {
            let first = self.first_visible(entries);
            units.extend(self.blocks_to_store(allocation, &mut prefixes, LayerGroup::Sliding, first, entries));
            let (parent, symbols) = allocation.edge((entries - 1) / BLOCK_SIZE, entries);
            let snapshot = self.recurrent.tree.child(parent, symbols).map(Unit::Recurrent);
            units.extend(snapshot.map(|unit| self.stored(prefixes.key(RECURRENT, entries), unit)));
        }
        units
    }

    /// What an allocation from `match_for_restore` must import to hold all of `symbols`.
    pub fn units_to_restore(&self, allocation: &Allocation, symbols: &[Symbol]) -> Vec<StoredUnit> {
        let entries = symbols.len();
        let mut prefixes = Prefixes { symbols, chain: vec![allocation.root] };
        let mut units =
            self.blocks_to_store(allocation, &mut prefixes, LayerGroup::Full, allocation.whole_blocks, entries);
        units.extend(self.blocks_to_store(allocation, &mut prefixes, LayerGroup::Sliding, 0, entries));
        units.extend(allocation.slot.map(|slot| self.stored(prefixes.key(RECURRENT, entries), Unit::Recurrent(slot))));
        units
    }

    /// Whether a unit still holds what its key says. It may even have been freed since, if nothing has reused it.
    pub fn is_intact(&self, stored: &StoredUnit) -> bool {
        self.stored(stored.key, stored.unit).version == stored.version
    }

    fn blocks_to_store(
        &self,
        allocation: &Allocation,
        prefixes: &mut Prefixes<'_>,
        group: LayerGroup,
        first: usize,
        entries: usize,
    ) -> Vec<StoredUnit> {
        let kind = if group == LayerGroup::Full { FULL } else { SLIDING };
        let stored = |(index, end)| {
            let block = *allocation.tables.of(group).get::<usize>(index).filter(|block| **block != NO_BLOCK)?;
            Some(self.stored(prefixes.key(kind, end), Unit::Block(group, block)))
        };
        block_ends(first, entries).filter_map(stored).collect()
    }

    fn stored(&self, key: Digest, unit: Unit) -> StoredUnit {
        let (group, id) = self.locate(unit);
        StoredUnit { key, unit, version: group.pool.version(id) }
    }
}
