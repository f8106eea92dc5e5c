//! Dropping entries from the middle of a sequence.

use std::ops::Range;

use tailrace_mlx::Array;
use tailrace_types::{BLOCK_SIZE, BlockId, LayerGroup, NO_BLOCK, Trim, Unit};

use super::{KvCache, LayerCache, LayerCacheSpec, extend_runs, row_of};

/// Rows to read, and the rows that they go to.
#[derive(Default)]
struct Moves {
    from: Vec<Range<usize>>,
    to: Vec<Range<usize>>,
}

impl KvCache {
    /// The dropped tokens spanned `distance` positions, so the keys after them rotate back by that much.
    pub fn trim(&mut self, trim: &Trim, distance: i32) {
        let groups =
            [(LayerGroup::Full, self.bytes.full_block_bytes), (LayerGroup::Sliding, self.bytes.sliding_block_bytes)];
        for (group, _) in groups.into_iter().filter(|&(_, bytes)| bytes > 0) {
            let from = trim.from.of(group);
            let to = trim.to.of(group);
            if let Some(&highest) = from.iter().chain(to.iter()).filter(|&&block| block != NO_BLOCK).max() {
                self.touch(Unit::Block(group, highest));
            }
            let dropped = trim.tokens.len();
            self.move_rows(group, &Moves::new(from, to, 0..trim.keep, 0), 0);
            self.move_rows(group, &Moves::new(from, to, trim.keep + dropped..trim.kv_len, dropped), -distance);
        }
    }

    /// Works a layer at a time, to bound the memory that the copies take.
    fn move_rows(&mut self, group: LayerGroup, moves: &Moves, shift: i32) {
        if moves.from.is_empty() {
            return;
        }
        let store = &self.store;
        for (layer, spec) in self.layers.iter_mut().zip(&self.specs) {
            let (LayerCache::Kv(layer), LayerCacheSpec::Kv { key_dim, rope, .. }) = (layer, spec) else { continue };
            if layer.group != group {
                continue;
            }
            let mut copies = store.read_rows(&layer.arrays().collect::<Vec<_>>(), &moves.from).into_iter();
            let mut keys = layer.keys.map(|_| copies.next().expect("each array was read"));
            if let Some(rope) = rope.as_deref().filter(|_| shift != 0) {
                assert!(rope.first + 2 * rope.pairs() <= *key_dim, "trim: the rotation is wider than a key");
                keys = store.shift_keys(keys, rope, shift);
            }
            let sources: Vec<Array> = keys.arrays().into_iter().cloned().chain(copies).collect();
            store.write_rows(&mut layer.arrays_mut().collect::<Vec<_>>(), &moves.to, &sources);
        }
    }
}

impl Moves {
    /// Of `entries` to `drop` places lower, leaving out any that are absent or in place already.
    fn new(from: &[BlockId], to: &[BlockId], entries: Range<usize>, drop: usize) -> Self {
        let mut moves = Self::default();
        for entry in entries {
            if from[entry / BLOCK_SIZE] == NO_BLOCK || to[(entry - drop) / BLOCK_SIZE] == NO_BLOCK {
                continue;
            }
            let source = row_of(from, entry);
            let target = row_of(to, entry - drop);
            if drop > 0 || source != target {
                extend_runs(&mut moves.from, source..source + 1);
                extend_runs(&mut moves.to, target..target + 1);
            }
        }
        moves
    }
}
