//! The pool of KV blocks and recurrent states that all sequences share. Only this module and the ops know the layout.
//!
//! Every array is `[1, heads, rows, width]`. Block `b` is the rows `64 * b..64 * (b + 1)` of every head, so consecutive
//! blocks are one slice. A recurrent slot is one row.

mod check;
mod export;
mod spec;
mod stacks;
mod trim;
mod units;

use std::{any::Any, cell::Cell, ops::Range, rc::Rc};

pub use export::Exported;
pub use spec::{KvFormat, LayerCacheSpec};
pub(crate) use stacks::Stacks;
use tailrace_mlx::{Array, Dtype, Quantized};
use tailrace_types::{BLOCK_SIZE, BlockId, KvCacheSpec, LayerGroup, PoolSize, Unit};

use crate::{Storage, store::Store};

/// The portable form's arrays grow by at least this many blocks, and by at least a quarter, since growing copies them.
const GROWTH_BLOCKS: usize = 4;

/// Tuned ops write its arrays in place, and the portable form replaces them with updates that reuse their buffers. Both
/// need the only handle, so clone none of them.
pub struct KvCache {
    /// CUDA's graphs of steps over this pool. They hold its addresses, so they go with it, and before the store.
    pub(crate) graphs: Option<Box<dyn Any>>,
    /// Rows of the table that they embed from. A replay never calls `embed`, so `step` checks its tokens.
    pub(crate) replayed_vocab_size: Cell<Option<usize>>,
    store: Rc<dyn Store>,
    /// Of keys and values.
    dtype: Dtype,
    specs: Vec<LayerCacheSpec>,
    format: KvFormat,
    bytes: KvCacheSpec,
    size: PoolSize,
    /// One past the highest id that has been used, of each kind.
    used: PoolSize,
    pub(crate) layers: Vec<LayerCache>,
}

/// One layer's share of the pool.
#[derive(Debug)]
pub(crate) enum LayerCache {
    Kv(KvLayer),
    /// The convolution's last `[taps - 1, channels]` inputs in the activation type, oldest first, and the f32
    /// `[heads, rows, columns]` matrices.
    Recurrent {
        conv: States,
        matrices: States,
    },
}

/// Rows that no step has written may hold anything, NaN too.
#[derive(Debug)]
pub(crate) struct KvLayer {
    pub group: LayerGroup,
    /// With RoPE already applied.
    pub keys: Storage,
    /// Latent attention has none.
    pub values: Option<Storage>,
}

/// One part of the recurrent state of every slot.
#[derive(Debug)]
pub(crate) enum States {
    /// `[1, 1, slots, size]`, in the tuned forms.
    Table(Array),
    /// In the portable form.
    Stacks(Stacks),
}

impl KvCache {
    pub(crate) fn in_store(
        store: Rc<dyn Store>,
        dtype: Dtype,
        specs: &[LayerCacheSpec],
        format: KvFormat,
        size: PoolSize,
    ) -> Self {
        let is_reserved = store.reserves_pool();
        let storage = |heads: usize, blocks: usize, dim: usize| {
            let rows = if is_reserved { blocks * BLOCK_SIZE } else { 0 };
            let reserve = |(width, dtype)| store.reserve(&[1, heads, rows, width], dtype);
            let arrays: Vec<Array> = format.arrays(dim, dtype).into_iter().map(reserve).collect();
            match <[Array; 3]>::try_from(arrays) {
                Ok([words, scales, biases]) => {
                    Storage::Quantized(Quantized { words, scales, biases, bits: 8, group: KvFormat::group(dim) })
                }
                Err(mut arrays) => Storage::Dense(arrays.remove(0)),
            }
        };
        let states = |shape: &[usize], dtype: Dtype| match is_reserved {
            true => States::Table(store.reserve(&[1, 1, size.recurrent_slots, shape.iter().product()], dtype)),
            false => States::Stacks(Stacks::new(shape, dtype)),
        };
        let layer = |spec: &LayerCacheSpec| match *spec {
            LayerCacheSpec::Kv { heads, key_dim, value_dim, window, .. } => {
                let (group, blocks) = match window {
                    None => (LayerGroup::Full, size.full_blocks),
                    Some(_) => (LayerGroup::Sliding, size.sliding_blocks),
                };
                let keys = storage(heads, blocks, key_dim);
                LayerCache::Kv(KvLayer { group, keys, values: value_dim.map(|dim| storage(heads, blocks, dim)) })
            }
            LayerCacheSpec::Recurrent { conv, matrices } => LayerCache::Recurrent {
                conv: states(&conv, store.activation_dtype()),
                matrices: states(&matrices, Dtype::F32),
            },
        };
        Self {
            graphs: None,
            replayed_vocab_size: Cell::default(),
            store: store.clone(),
            dtype,
            specs: specs.to_vec(),
            format,
            bytes: LayerCacheSpec::bytes(specs, format, dtype, store.activation_dtype()),
            size,
            used: PoolSize::default(),
            layers: specs.iter().map(layer).collect(),
        }
    }

    /// Frees everything, and starts again.
    pub fn clear(&mut self) {
        self.graphs = None;
        self.layers.clear();
        *self = Self::in_store(self.store.clone(), self.dtype, &self.specs, self.format, self.size);
    }

    pub fn spec(&self) -> KvCacheSpec {
        self.bytes
    }

    /// The size of the blocks and slots above the highest that have been used.
    pub fn untouched_bytes(&self) -> usize {
        self.bytes.pool_bytes(&PoolSize { encoding_bytes: 0, ..self.size }) - self.bytes.pool_bytes(&self.used)
    }

    /// Every array that it holds now.
    pub fn arrays(&self) -> Vec<&Array> {
        let mut arrays = Vec::new();
        for layer in &self.layers {
            match layer {
                LayerCache::Kv(layer) => arrays.extend(layer.arrays()),
                LayerCache::Recurrent { conv, matrices } => {
                    for states in [conv, matrices] {
                        match states {
                            States::Table(table) => arrays.push(table),
                            States::Stacks(stacks) => arrays.extend(stacks.arrays()),
                        }
                    }
                }
            }
        }
        arrays
    }

    pub(crate) fn kv(&mut self, layer: usize) -> &mut KvLayer {
        let LayerCache::Kv(kv) = &mut self.layers[layer] else { panic!("layer {layer} is recurrent") };
        kv
    }

    /// The convolution's inputs, and the matrices.
    pub(crate) fn recurrent(&mut self, layer: usize) -> [&mut States; 2] {
        let LayerCache::Recurrent { conv, matrices } = &mut self.layers[layer] else {
            panic!("layer {layer} is not recurrent")
        };
        [conv, matrices]
    }

    /// Checks that the unit is inside the pool, and sees to it that the arrays reach it.
    fn touch(&mut self, unit: Unit) {
        let (id, count, used) = match unit {
            Unit::Block(LayerGroup::Full, id) => (id, self.size.full_blocks, &mut self.used.full_blocks),
            Unit::Block(LayerGroup::Sliding, id) => (id, self.size.sliding_blocks, &mut self.used.sliding_blocks),
            Unit::Recurrent(id) => (id, self.size.recurrent_slots, &mut self.used.recurrent_slots),
        };
        let needed = id as usize + 1;
        assert!(needed <= count, "{unit:?} is outside a pool of {count}");
        if needed > *used {
            *used = needed;
            if let (Unit::Block(group, _), false) = (unit, self.store.reserves_pool()) {
                self.grow(group, needed, count);
            }
        }
    }

    fn grow(&mut self, group: LayerGroup, needed: usize, most: usize) {
        for array in self.arrays_of(group) {
            let blocks = array.dim(2) / BLOCK_SIZE;
            if blocks < needed {
                let grown = needed.max(blocks + blocks / 4).next_multiple_of(GROWTH_BLOCKS).min(most);
                let room = Array::zeros(&[1, array.dim(1), (grown - blocks) * BLOCK_SIZE, array.dim(3)], array.dtype());
                // Waited for, so that only one array at a time exists twice.
                *array = Array::concatenate(&[array.clone(), room], 2).evaluated();
            }
        }
    }

    /// In the order of the layers, keys before values.
    fn arrays_of(&mut self, group: LayerGroup) -> Vec<&mut Array> {
        let layers = self.layers.iter_mut().filter_map(|layer| match layer {
            LayerCache::Kv(layer) if layer.group == group => Some(layer),
            _ => None,
        });
        layers.flat_map(KvLayer::arrays_mut).collect()
    }
}

impl KvLayer {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        std::iter::once(&self.keys).chain(&self.values).flat_map(Storage::arrays)
    }

    pub fn arrays_mut(&mut self) -> impl Iterator<Item = &mut Array> {
        std::iter::once(&mut self.keys).chain(&mut self.values).flat_map(Storage::arrays_mut)
    }
}

/// The row of the pool that holds a sequence's entry.
pub(crate) fn row_of(table: &[BlockId], entry: usize) -> usize {
    table[entry / BLOCK_SIZE] as usize * BLOCK_SIZE + entry % BLOCK_SIZE
}

/// The rows that hold some of a sequence's entries, in order and in as few runs as can be.
pub(crate) fn runs_of(table: &[BlockId], entries: Range<usize>) -> Vec<Range<usize>> {
    let mut runs = Vec::new();
    let mut entry = entries.start;
    while entry < entries.end {
        let count = (BLOCK_SIZE - entry % BLOCK_SIZE).min(entries.end - entry);
        let row = row_of(table, entry);
        extend_runs(&mut runs, row..row + count);
        entry += count;
    }
    runs
}

fn extend_runs(runs: &mut Vec<Range<usize>>, rows: Range<usize>) {
    match runs.last_mut() {
        Some(last) if last.end == rows.start => last.end = rows.end,
        _ => runs.push(rows),
    }
}
