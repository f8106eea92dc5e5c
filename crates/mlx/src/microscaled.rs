//! MLX's floating-point quantisation modes: mxfp4, nvfp4 and mxfp8.

use crate::{
    Array,
    array::{to_int, to_list},
    bridge,
};

/// Small floats, with a byte of scale for each `group` along the last axis: E8M0 for groups of 32, and E4M3 for 16.
#[derive(Debug, Clone)]
pub struct Microscaled {
    /// E2M1 or E4M3 codes, as a little-endian bit stream in u32 words.
    pub words: Array,
    pub scales: Array,
    pub bits: usize,
    pub group: usize,
}

impl Microscaled {
    /// In bf16, which holds every such value exactly.
    pub fn dequantize(&self) -> Array {
        Array::wrap(bridge::dequantize(&to_list(self.arrays()), to_int(self.group), to_int(self.bits)))
    }

    /// As [`Array::quantized_matmul`], or with `indices` and whether they are sorted, as
    /// [`Array::gather_quantized_matmul`].
    pub fn multiply(&self, x: &Array, indices: Option<(&Array, bool)>) -> Array {
        let arrays = to_list(self.arrays());
        let group = to_int(self.group);
        let bits = to_int(self.bits);
        Array::wrap(match indices {
            None => bridge::quantized_matmul(&x.0, &arrays, group, bits),
            Some((indices, sorted)) => bridge::gather_quantized_matmul(&x.0, &arrays, group, bits, &indices.0, sorted),
        })
    }

    fn arrays(&self) -> [&Array; 2] {
        [&self.words, &self.scales]
    }
}
