//! What a model needs cached, and how many bytes that takes.

use std::rc::Rc;

use tailrace_mlx::Dtype;
use tailrace_types::{BLOCK_SIZE, KvCacheSpec};

use crate::{Attention, Rope};

/// The shape of one layer's KV cache or recurrent state. Layers may all differ.
#[derive(Debug, Clone)]
pub enum LayerCacheSpec {
    Kv {
        heads: usize,
        key_dim: usize,
        /// Latent attention caches no values.
        value_dim: Option<usize>,
        /// A layer that has one is in the sliding group.
        window: Option<usize>,
        /// For moving keys to new positions.
        rope: Option<Rc<Rope>>,
    },
    Recurrent {
        /// `[taps - 1, channels]`.
        conv: [usize; 2],
        /// `[heads, rows, columns]`.
        matrices: [usize; 3],
    },
}

/// How keys and values are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvFormat {
    /// In the model's precision.
    Float,
    /// MLX's affine 8-bit format: `scale * code + bias`, with a scale and a bias in the model's precision for each group
    /// of one head's dimensions. A head is padded with zeros to whole groups.
    Affine8,
}

impl KvFormat {
    /// The dimensions in a group of [`Self::Affine8`], for heads of `dim`.
    pub fn group(dim: usize) -> usize {
        if dim.is_multiple_of(64) { 64 } else { 32 }
    }

    /// The width and type of each array that holds heads of `dim`.
    pub(super) fn arrays(self, dim: usize, dtype: Dtype) -> Vec<(usize, Dtype)> {
        let group = Self::group(dim);
        let groups = dim.div_ceil(group);
        match self {
            Self::Float => vec![(dim, dtype)],
            Self::Affine8 => vec![(groups * group / Dtype::U32.size(), Dtype::U32), (groups, dtype), (groups, dtype)],
        }
    }
}

impl LayerCacheSpec {
    pub fn of(attention: &Attention) -> Self {
        Self::Kv {
            heads: attention.kv_heads,
            key_dim: attention.key_dim,
            value_dim: (!attention.latent).then_some(attention.value_dim),
            window: attention.window,
            rope: attention.rope.clone(),
        }
    }

    /// For sequences of at most `length` entries, which a window of that size or more never leaves anything out of.
    pub fn within(mut self, length: usize) -> Self {
        if let Self::Kv { window, .. } = &mut self {
            *window = window.filter(|&window| window < length);
        }
        self
    }

    pub(crate) fn bytes(layers: &[Self], format: KvFormat, dtype: Dtype, activation_dtype: Dtype) -> KvCacheSpec {
        let mut total = KvCacheSpec::default();
        for layer in layers {
            match *layer {
                Self::Kv { heads, key_dim, value_dim, window, .. } => {
                    let arrays = [key_dim].into_iter().chain(value_dim).flat_map(|dim| format.arrays(dim, dtype));
                    let bytes = BLOCK_SIZE * heads * arrays.map(|(width, dtype)| width * dtype.size()).sum::<usize>();
                    if let Some(window) = window {
                        total.sliding_block_bytes += bytes;
                        total.window = total.window.max(window);
                    } else {
                        total.full_block_bytes += bytes;
                    }
                }
                Self::Recurrent { conv, matrices } => {
                    total.recurrent_bytes += conv.iter().product::<usize>() * activation_dtype.size()
                        + matrices.iter().product::<usize>() * Dtype::F32.size();
                }
            }
        }
        total
    }
}
