//! One sequence's KV cache, with its recurrent state if it has any. Only this file and the ops know the layout.

use std::rc::Rc;

use tailrace_mlx::{Array, Dtype};
use tailrace_ops::{Attention, KvCopy, LayerCache, Ops, Rope};
use tailrace_types::StateSpec;

/// The shape of one layer's KV cache or recurrent state.
#[derive(Debug, Clone)]
pub enum LayerCacheSpec {
    /// A windowed layer keeps every entry too, so that it can rewind to any shared prefix.
    Kv {
        heads: usize,
        key_dim: usize,
        value_dim: Option<usize>,
        rope: Option<Rc<Rope>>,
    },
    Recurrent {
        conv: [usize; 2],
        matrices: [usize; 3],
    },
}

impl LayerCacheSpec {
    pub(crate) fn of(attention: &Attention) -> Self {
        let value_dim = (!attention.latent).then_some(attention.value_dim);
        Self::Kv { heads: attention.kv_heads, key_dim: attention.key_dim, value_dim, rope: attention.rope.clone() }
    }

    pub fn total(layers: &[Self], ops: &Ops) -> StateSpec {
        let mut total = StateSpec::default();
        for layer in layers {
            match *layer {
                Self::Kv { heads, key_dim, value_dim, .. } => {
                    total.bytes_per_entry += heads * (key_dim + value_dim.unwrap_or(0)) * ops.dtype().size();
                }
                Self::Recurrent { conv, matrices } => {
                    total.recurrent_bytes += conv.iter().product::<usize>() * ops.activation_dtype().size()
                        + matrices.iter().product::<usize>() * Dtype::F32.size();
                }
            }
        }
        total
    }

    pub(crate) fn allocate(&self, ops: &Ops, capacity: usize) -> LayerCache {
        match *self {
            Self::Kv { heads, key_dim, value_dim, .. } => {
                let entries = |dim| ops.zeros(&[1, heads, capacity, dim], ops.dtype());
                LayerCache::Kv { keys: entries(key_dim), values: value_dim.map(entries) }
            }
            Self::Recurrent { conv: [history, channels], matrices: [heads, rows, columns] } => LayerCache::Recurrent {
                conv: ops.zeros(&[1, 1, history, channels], ops.activation_dtype()),
                matrices: ops.zeros(&[1, heads, rows, columns], Dtype::F32),
            },
        }
    }
}

/// An entry is one token's keys and values. Positions follow `kv_len`, not the number of tokens computed: a trim closes
/// the gap that it leaves, so a sequence never reaches a position that the model was not trained on.
pub struct KvCache {
    layers: Vec<LayerCache>,
    /// How far the position moves after each entry: one for text, and for an image laid out in two dimensions, its
    /// longer side after its last token.
    advances: Vec<u16>,
    position: i32,
    capacity: usize,
}

impl KvCache {
    pub fn new(ops: &Ops, specs: &[LayerCacheSpec], capacity: usize) -> Self {
        let layers = specs.iter().map(|spec| spec.allocate(ops, capacity)).collect();
        Self { layers, advances: Vec::new(), position: 0, capacity }
    }

    pub fn kv_len(&self) -> usize {
        self.advances.len()
    }

    pub fn layers(&mut self) -> &mut [LayerCache] {
        &mut self.layers
    }

    /// Counts one more entry, and returns the position that it starts from.
    pub fn advance(&mut self, by: u16) -> i32 {
        self.advances.push(by);
        self.position += i32::from(by);
        self.position - i32::from(by)
    }

    pub fn fork(&self, ops: &Ops, entries: usize, capacity: usize) -> Self {
        self.check_rewind(entries);
        let head = |array: &Array, head, capacity| {
            ops.copy_kv(array, &KvCopy { head, tail: 0..0, capacity, rope_shift: None })
        };
        let whole = |array: &Array| head(array, array.dim(2), array.dim(2));
        let copy = |layer: &LayerCache| match layer {
            LayerCache::Kv { keys, values } => LayerCache::Kv {
                keys: head(keys, entries, capacity),
                values: values.as_ref().map(|values| head(values, entries, capacity)),
            },
            LayerCache::Recurrent { conv, matrices } => {
                LayerCache::Recurrent { conv: whole(conv), matrices: whole(matrices) }
            }
        };
        let advances = self.advances[..entries].to_vec();
        Self { layers: self.layers.iter().map(copy).collect(), position: distance(&advances), advances, capacity }
    }

    pub fn rewind(&mut self, entries: usize) {
        self.check_rewind(entries);
        self.position -= distance(&self.advances[entries..]);
        self.advances.truncate(entries);
    }

    pub fn resize(&mut self, ops: &Ops, specs: &[LayerCacheSpec], capacity: usize) {
        self.capacity = capacity;
        self.trim(ops, specs, self.kv_len(), 0);
    }

    /// Removes the `drop` entries after the first `keep`, and rotates the later keys to their new positions.
    pub fn trim(&mut self, ops: &Ops, specs: &[LayerCacheSpec], keep: usize, drop: usize) {
        let tail = keep + drop..self.kv_len();
        let shift = distance(&self.advances[keep..tail.start]);
        for (layer, spec) in self.layers.iter_mut().zip(specs) {
            let LayerCacheSpec::Kv { rope, .. } = spec else { continue };
            let kv_copy = KvCopy { head: keep, tail: tail.clone(), capacity: self.capacity, rope_shift: None };
            let rope_shift = rope.as_deref().filter(|_| shift > 0).map(|rope| (rope, -shift));
            let (keys, values) = layer.arrays_mut();
            *keys = ops.copy_kv(keys, &KvCopy { rope_shift, ..kv_copy.clone() });
            if let Some(values) = values {
                *values = ops.copy_kv(values, &kv_copy);
            }
        }
        self.advances.drain(keep..tail.start);
        self.position -= shift;
    }

    fn check_rewind(&self, entries: usize) {
        let is_recurrent = self.layers.iter().any(|layer| matches!(layer, LayerCache::Recurrent { .. }));
        let kv_len = self.kv_len();
        assert!(
            entries == kv_len || entries < kv_len && !is_recurrent,
            "a KV cache of {kv_len} entries cannot rewind to {entries}"
        );
    }
}

fn distance(advances: &[u16]) -> i32 {
    advances.iter().copied().map(i32::from).sum()
}
