//! Reading and writing whole blocks and recurrent states.

use std::ops::Range;

use tailrace_mlx::{Array, Dtype};
use tailrace_types::{BLOCK_SIZE, LayerGroup, SlotId, Unit};

use super::{KvCache, LayerCache, States, extend_runs};

/// One array's share of one unit.
#[derive(Debug, Clone, Copy)]
pub(super) struct Piece {
    pub heads: usize,
    pub rows: usize,
    pub width: usize,
    pub dtype: Dtype,
}

impl Piece {
    pub fn head_bytes(&self) -> usize {
        self.rows * self.width * self.dtype.size()
    }

    /// The shape of an array with the pieces of `count` units.
    pub fn shape(&self, count: usize) -> [usize; 4] {
        [1, self.heads, count * self.rows, self.width]
    }
}

impl KvCache {
    /// Whether two units are blocks of one group, or both recurrent states.
    pub fn are_alike(a: Unit, b: Unit) -> bool {
        group_of(a) == group_of(b)
    }

    pub fn copy(&mut self, from: Unit, to: Unit) {
        assert!(Self::are_alike(from, to), "cannot copy {from:?} to {to:?}");
        let pieces = self.read(&[from]);
        self.write(&[to], &pieces);
    }

    /// Makes it the state before any token.
    pub fn reset(&mut self, slot: SlotId) {
        let unit = Unit::Recurrent(slot);
        let zeros: Vec<_> = self.pieces(unit).iter().map(|it| self.store.zeros(&it.shape(1), it.dtype)).collect();
        self.write(&[unit], &zeros);
    }

    pub(super) fn pieces(&mut self, unit: Unit) -> Vec<Piece> {
        let piece =
            |array: &Array, rows| Piece { heads: array.dim(1), rows, width: array.dim(3), dtype: array.dtype() };
        let Some(group) = group_of(unit) else {
            let pieces = self.states().map(|states| match states {
                States::Table(table) => piece(table, 1),
                States::Stacks(stacks) => Piece { heads: 1, rows: 1, width: stacks.size(), dtype: stacks.dtype() },
            });
            return pieces.collect();
        };
        self.arrays_of(group).into_iter().map(|array| piece(array, BLOCK_SIZE)).collect()
    }

    /// For each array, a copy of the units' rows one after another. The units are alike.
    pub(super) fn read(&mut self, units: &[Unit]) -> Vec<Array> {
        let store = self.store.clone();
        let runs = self.rows(units);
        let mut copies = Vec::new();
        let mut arrays: Vec<&Array> = Vec::new();
        match group_of(units[0]) {
            Some(group) => arrays.extend(self.arrays_of(group).into_iter().map(|array| &*array)),
            None => self.states().for_each(|states| match states {
                States::Table(table) => arrays.push(table),
                States::Stacks(stacks) => copies.push(stacks.read_rows(&runs)),
            }),
        }
        if arrays.is_empty() { copies } else { store.read_rows(&arrays, &runs) }
    }

    /// The reverse of [`Self::read`].
    pub(super) fn write(&mut self, units: &[Unit], sources: &[Array]) {
        let store = self.store.clone();
        let runs = self.rows(units);
        let mut arrays = Vec::new();
        match group_of(units[0]) {
            Some(group) => arrays = self.arrays_of(group),
            None => self.states().zip(sources).for_each(|(states, source)| match states {
                States::Table(table) => arrays.push(table),
                States::Stacks(stacks) => stacks.write_rows(&runs, source),
            }),
        }
        if !arrays.is_empty() {
            store.write_rows(&mut arrays, &runs, sources);
        }
    }

    fn rows(&mut self, units: &[Unit]) -> Vec<Range<usize>> {
        assert!(units.iter().all(|&unit| Self::are_alike(unit, units[0])), "{units:?} are not alike");
        self.touch(*units.iter().max().expect("there is a unit"));
        let mut runs = Vec::new();
        for &unit in units {
            let rows = match unit {
                Unit::Block(_, id) => id as usize * BLOCK_SIZE..(id as usize + 1) * BLOCK_SIZE,
                Unit::Recurrent(slot) => slot as usize..slot as usize + 1,
            };
            extend_runs(&mut runs, rows);
        }
        runs
    }

    fn states(&mut self) -> impl Iterator<Item = &mut States> {
        let layers = self.layers.iter_mut().filter_map(|layer| match layer {
            LayerCache::Recurrent { conv, matrices } => Some([conv, matrices]),
            LayerCache::Kv(_) => None,
        });
        layers.flatten()
    }
}

fn group_of(unit: Unit) -> Option<LayerGroup> {
    match unit {
        Unit::Block(group, _) => Some(group),
        Unit::Recurrent(_) => None,
    }
}
