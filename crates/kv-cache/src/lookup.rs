//! Finds the longest cached prefix, and starts a sequence from it.

use tailrace_types::{Action, BLOCK_SIZE, BlockId, BlockTables, LayerGroup, NO_BLOCK, SlotId, Unit};

use crate::{
    allocation::{Allocation, Room},
    allocator::KvAllocator,
    digest::{Digest, Symbol},
    tree::Parent,
};

/// A follow-up turn often differs from the cached reply in no more than the tokens that end it.
const EXPENDABLE_ROWS: usize = 2;

/// A prefix from which a sequence can resume. It is valid until the allocator changes.
#[derive(Debug, Clone)]
pub struct Hit {
    root: Digest,
    symbols: Vec<Symbol>,
    /// The last block of each may hold more than the prefix, and is then not shared.
    full: Vec<BlockId>,
    sliding: Vec<BlockId>,
    snapshot: Option<SlotId>,
    /// How many entries the full layers have. It is more than `entries` where a window or a snapshot is missing.
    pub matched: usize,
}

impl Hit {
    pub fn empty(root: Digest) -> Self {
        Self { root, symbols: Vec::new(), full: Vec::new(), sliding: Vec::new(), snapshot: None, matched: 0 }
    }

    pub fn entries(&self) -> usize {
        self.symbols.len()
    }

    fn left_behind(&self) -> usize {
        self.sliding.iter().take_while(|block| **block == NO_BLOCK).count()
    }

    /// The blocks to share, and the one of which only some rows match.
    fn blocks(&self, group: LayerGroup) -> (&[BlockId], Option<BlockId>) {
        let blocks = if group == LayerGroup::Full { &self.full } else { &self.sliding };
        match blocks.split_last() {
            Some((last, whole)) if !self.entries().is_multiple_of(BLOCK_SIZE) => (whole, Some(*last)),
            _ => (blocks, None),
        }
    }
}

impl KvAllocator {
    pub fn has_root(&self, root: Digest) -> bool {
        self.full.tree.children(Parent::Root(root)).next().is_some()
    }

    pub fn match_prefix(&self, root: Digest, symbols: &[Symbol]) -> Hit {
        let (full, matched) = self.full.tree.walk(root, symbols);
        let resumed = (0..full.len()).rev().find_map(|last| self.resume_in(root, &symbols[..matched], &full[..=last]));
        Hit { matched, ..resumed.unwrap_or(Hit::empty(root)) }
    }

    /// The longest prefix that ends in the last of `full`, and for which every kind of layer has what it needs.
    fn resume_in(&self, root: Digest, symbols: &[Symbol], full: &[BlockId]) -> Option<Hit> {
        let last = full.len() - 1;
        let edge = |index: usize| {
            let rows = index * BLOCK_SIZE..symbols.len().min((index + 1) * BLOCK_SIZE);
            (Parent::after(root, &full[..index]), &symbols[rows])
        };
        let (parent, mut rows) = edge(last);
        let mut last_sliding = None;
        if self.window.is_some() {
            let (block, shared) = self.sliding.tree.nearest(parent, rows)?;
            last_sliding = Some(block);
            rows = &rows[..shared];
        }
        let mut snapshot = None;
        if !self.spec.can_rewind() {
            self.recurrent.tree.children(parent).next()?;
            let saved = |len: usize| Some((len, self.recurrent.tree.child(parent, &rows[..len])?));
            let (len, slot) = (1..=rows.len()).rev().find_map(saved)?;
            snapshot = Some(slot);
            rows = &rows[..len];
        }
        let entries = last * BLOCK_SIZE + rows.len();
        let mut sliding = Vec::new();
        if let Some(last_sliding) = last_sliding {
            sliding.resize(self.first_visible(entries), NO_BLOCK);
            for (parent, rows) in (sliding.len()..last).map(edge) {
                sliding.push(self.sliding.tree.child(parent, rows)?);
            }
            sliding.resize(full.len(), last_sliding);
        }
        Some(Hit {
            root,
            symbols: symbols[..entries].to_vec(),
            full: full.to_vec(),
            sliding,
            snapshot,
            matched: entries,
        })
    }

    /// For a prefix that will be restored from disk: only the whole full blocks that are here already.
    pub fn match_for_restore(&self, root: Digest, symbols: &[Symbol]) -> Hit {
        let (mut full, matched) = self.full.tree.walk(root, symbols);
        full.truncate(matched / BLOCK_SIZE);
        let sliding = vec![NO_BLOCK; self.first_visible(symbols.len())];
        Hit { root, symbols: symbols[..full.len() * BLOCK_SIZE].to_vec(), full, sliding, snapshot: None, matched }
    }

    pub fn can_open(&self, hit: &Hit, room: Room) -> bool {
        let fits = |group| {
            let pool = &self.of(group).pool;
            let (shared, _) = hit.blocks(group);
            let revived = shared.iter().filter(|block| **block != NO_BLOCK && pool.refs(**block) == 0).count();
            self.table_len(group, hit.left_behind(), room) - shared.len() + revived <= pool.available()
        };
        self.groups().all(fits) && (self.spec.can_rewind() || self.recurrent.pool.available() > 0)
    }

    /// Starts a sequence for which `can_open` holds. It shares whole blocks, and copies at most one in each group.
    pub fn open(&mut self, hit: &Hit, room: Room) -> Allocation {
        let mut allocation = Allocation {
            root: hit.root,
            symbols: hit.symbols.clone(),
            whole_blocks: hit.entries() / BLOCK_SIZE,
            left_behind: hit.left_behind(),
            tables: BlockTables::default(),
            slot: None,
            snapshots: Vec::new(),
        };
        // Everything is pinned before anything is evicted.
        for group in self.groups() {
            allocation.table_mut(group).extend(hit.blocks(group).0);
        }
        allocation.units().for_each(|unit| self.pin(unit));
        let mut sources = Vec::new();
        for group in self.groups() {
            let partial = hit.blocks(group).1;
            sources.push(partial.filter(|block| !self.take_over(&mut allocation, Unit::Block(group, *block))));
        }

        if !self.spec.can_rewind() {
            let snapshot = hit.snapshot.map(Unit::Recurrent);
            snapshot.inspect(|unit| self.touch(*unit));
            let slot = self.take(Unit::Recurrent, 1, None)[0];
            allocation.slot = Some(slot);
            match snapshot {
                Some(from) => self.copy(from, Unit::Recurrent(slot)),
                None => self.actions.push(Action::ResetRecurrent { slot }),
            }
        }
        self.allocate(&mut allocation, room);
        for (group, source) in self.groups().zip(sources) {
            if let Some(source) = source {
                let own = allocation.tables.of(group)[allocation.whole_blocks];
                self.copy(Unit::Block(group, source), Unit::Block(group, own));
            }
        }
        allocation
    }

    /// Continues in a partly matching block, if nobody else has a use for it. That saves a copy, and keeps a run whole.
    fn take_over(&mut self, allocation: &mut Allocation, unit: Unit) -> bool {
        let Unit::Block(layers, block) = unit else { return false };
        let (parent, symbols) = allocation.edge(allocation.whole_blocks, allocation.committed());
        let surplus = self.of(layers).tree.rows(block) - symbols.len();
        let expendable = if self.spec.can_rewind() { EXPENDABLE_ROWS } else { 0 };
        if surplus > expendable || self.refs(unit) > 0 || !self.children(unit).is_empty() {
            self.touch(unit);
            return false;
        }
        let (group, _) = self.locate_mut(unit);
        group.pool.pin(block);
        group.insert(parent, symbols, block);
        if surplus > 0 {
            group.pool.invalidate(block);
        }
        allocation.table_mut(layers).push(block);
        true
    }

    /// The source may just have been evicted, even to make the copy's own room. Nothing has overwritten it yet.
    fn copy(&mut self, from: Unit, to: Unit) {
        if from != to {
            self.actions.push(Action::Copy { from, to });
        }
    }
}
