//! Checking a batch and an op against the pool, once for every form. Kernels then trust every id and shape.

use tailrace_types::{BLOCK_SIZE, LayerGroup, Unit};

use super::{KvCache, LayerCacheSpec};
use crate::{Attention, BatchSequence};

impl KvCache {
    /// Panics unless every block and slot that the sequences use is inside the pool.
    pub(crate) fn admit(&mut self, sequences: &[BatchSequence]) {
        let spec = self.bytes;
        let groups = [
            (LayerGroup::Full, spec.full_block_bytes, usize::MAX),
            (LayerGroup::Sliding, spec.sliding_block_bytes, spec.window),
        ];
        for (group, _, window) in groups.into_iter().filter(|&(_, bytes, _)| bytes > 0) {
            let blocks = sequences.iter().flat_map(|sequence| {
                let first = (sequence.kv_len + 1).saturating_sub(window) / BLOCK_SIZE;
                let blocks = sequence.tables.of(group).get(first..sequence.end().div_ceil(BLOCK_SIZE));
                blocks.expect("a block table has no room for its tokens")
            });
            if let Some(&highest) = blocks.max() {
                self.touch(Unit::Block(group, highest));
            }
        }
        if spec.recurrent_bytes > 0 {
            let mut slots: Vec<_> = sequences.iter().map(BatchSequence::slot).collect();
            slots.sort_unstable();
            assert!(slots.is_sorted_by(|a, b| a < b), "two sequences share a recurrent slot");
            if let Some(&highest) = slots.last() {
                self.touch(Unit::Recurrent(highest));
            }
        }
    }

    pub(crate) fn expect_attention(&self, layer: usize, attention: &Attention) {
        let spec = &self.specs[layer];
        let fits = matches!(*spec, LayerCacheSpec::Kv { heads, key_dim, value_dim, window, .. }
            if (heads, key_dim) == (attention.kv_heads, attention.key_dim)
                && value_dim == (!attention.latent).then_some(attention.value_dim)
                && window.is_none_or(|kept| attention.window.is_some_and(|seen| seen <= kept)));
        assert!(fits, "attend: layer {layer} caches {spec:?}, which does not suit {attention:?}");
    }

    pub(crate) fn expect_conv(&self, layer: usize, shape: [usize; 2]) {
        let spec = &self.specs[layer];
        let fits = matches!(*spec, LayerCacheSpec::Recurrent { conv, .. } if conv == shape);
        assert!(fits, "conv: expected a history of {shape:?}, but layer {layer} caches {spec:?}");
    }

    pub(crate) fn expect_matrices(&self, op: &str, layer: usize, shape: [usize; 3]) {
        let spec = &self.specs[layer];
        let fits = matches!(*spec, LayerCacheSpec::Recurrent { matrices, .. } if matrices == shape);
        assert!(fits, "{op}: expected matrices of {shape:?}, but layer {layer} caches {spec:?}");
    }
}
