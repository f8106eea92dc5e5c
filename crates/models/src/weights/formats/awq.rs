//! AutoAWQ's GEMM layout: every tensor has the outputs last, and a word holds eight of them.

use std::ops::Range;

use anyhow::Result;
use tailrace_mlx::Dtype;

use super::{
    codes::{Codes, Grid, Repack, transposed},
    module::Module,
};
use crate::weights::tensor::Tensor;

/// Which nibble of a word each of its outputs is.
const NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The rows of a transposed matrix take a read for each column, so many are read at once.
pub const TRANSPOSED_ROWS_PER_READ: usize = 512;

#[derive(Debug)]
pub struct Awq {
    words: Tensor,
    zeros: Tensor,
    scales: Tensor,
    group: usize,
}

impl Awq {
    pub fn open(module: &Module, words: Tensor) -> Result<Self> {
        let zeros = module.tensor(".qzeros")?;
        let scales = module.tensor(".scales")?;
        let groups = scales.shape.first().copied().unwrap_or(0);
        words.check_words(&[module.columns(), module.rows().div_ceil(8)])?;
        zeros.check_words(&[groups, module.rows().div_ceil(8)])?;
        scales.check_shape(&[groups, module.rows()])?;
        Ok(Self { group: module.group_size(&scales, groups)?, words, zeros, scales })
    }
}

impl Repack for Awq {
    fn grid(&self) -> Grid {
        // A scale times a zero has four more bits than the scale.
        Grid { bits: 4, group: self.group, exact_in: Dtype::F32 }
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        let scales = transposed(&self.scales.read_float_columns(rows.clone())?, rows.len());
        Ok(Codes::with_zeros(read_outputs(&self.words, rows.clone())?, scales, read_outputs(&self.zeros, rows)?))
    }

    fn rows_per_read(&self) -> usize {
        TRANSPOSED_ROWS_PER_READ
    }
}

/// For each of these outputs, its nibble in every row of the tensor.
fn read_outputs(tensor: &Tensor, outputs: Range<usize>) -> Result<Vec<u8>> {
    let band = outputs.start / 8..outputs.end.div_ceil(8);
    let words = transposed(&tensor.read_word_columns(band.clone())?, band.len());
    let length = tensor.shape[0];
    let mut nibbles = Vec::with_capacity(outputs.len() * length);
    for output in outputs {
        let words = &words[(output / 8 - band.start) * length..][..length];
        nibbles.extend(words.iter().map(|word| (word >> (4 * NIBBLES[output % 8]) & 15) as u8));
    }
    Ok(nibbles)
}
