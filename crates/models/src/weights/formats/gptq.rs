//! GPTQ: every tensor has the outputs last. Codes are packed along the inputs, and zeros along the outputs.

use std::ops::Range;

use anyhow::{Result, ensure};
use tailrace_mlx::Dtype;

use super::{
    awq::TRANSPOSED_ROWS_PER_READ,
    codes::{Codes, Grid, Repack, transposed, unpack},
    module::Module,
};
use crate::weights::tensor::Tensor;

#[derive(Debug)]
pub struct Gptq {
    words: Tensor,
    zeros: Tensor,
    scales: Tensor,
    /// Each input's group.
    order: Option<Tensor>,
    grid: Grid,
    /// What to add to a stored zero.
    zero_offset: u8,
    is_symmetric: bool,
}

impl Gptq {
    pub fn open(module: &Module, words: Tensor) -> Result<Self> {
        let zeros = module.tensor(".qzeros")?;
        let scales = module.tensor(".scales")?;
        let columns = module.columns();
        let groups = scales.shape.first().copied().unwrap_or(0);
        let group = module.group_size(&scales, groups)?;
        let bits = [2, 3, 8].into_iter().find(|bits| words.shape.first() == Some(&(columns * bits / 32))).unwrap_or(4);
        words.check_words(&[columns * bits / 32, module.rows()])?;
        zeros.check_words(&[groups, (module.rows() * bits).div_ceil(32)])?;
        scales.check_shape(&[groups, module.rows()])?;
        let order = module.optional(".g_idx");
        order.iter().try_for_each(|order| order.check_words(&[columns]))?;
        // A symmetric zero is a power of two, so the bias is as exact as the scale.
        let is_symmetric = module.declared.gptq_is_symmetric;
        let exact_in = scales.float_dtype().filter(|_| is_symmetric).unwrap_or(Dtype::F32);
        let zero_offset = module.declared.gptq_zero_offset;
        Ok(Self { words, zeros, scales, order, grid: Grid { bits, group, exact_in }, zero_offset, is_symmetric })
    }

    fn read_zeros(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let bits = self.grid.bits;
        // 32 codes are whole words at any width.
        let first = rows.start / 32 * 32;
        let band = first * bits / 32..(rows.end * bits).div_ceil(32);
        let words = self.zeros.read_word_columns(band.clone())?;
        let by_group = words.chunks(band.len()).flat_map(|words| {
            unpack(bytemuck::cast_slice(words), bits).into_iter().skip(rows.start - first).take(rows.len())
        });
        let zeros: Vec<u8> =
            by_group.map(|zero| zero.wrapping_add(self.zero_offset) & (u8::MAX >> (8 - bits))).collect();
        ensure!(
            !self.is_symmetric || zeros.iter().all(|&zero| zero == 1 << (bits - 1)),
            "the tensor {} does not hold the zeros of a symmetric quantisation; check the config's `sym` and `checkpoint_format`",
            self.zeros.name
        );
        Ok(transposed(&zeros, rows.len()))
    }
}

impl Repack for Gptq {
    fn grid(&self) -> Grid {
        self.grid
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        self.order.iter().try_for_each(|order| check_order(order, self.grid.group))?;
        let words = transposed(&self.words.read_word_columns(rows.clone())?, rows.len());
        let scales = transposed(&self.scales.read_float_columns(rows.clone())?, rows.len());
        Ok(Codes::with_zeros(unpack(bytemuck::cast_slice(&words), self.grid.bits), scales, self.read_zeros(rows)?))
    }

    fn rows_per_read(&self) -> usize {
        TRANSPOSED_ROWS_PER_READ
    }
}

/// Refuses a `g_idx` whose groups are not runs of neighbouring inputs.
pub fn check_order(order: &Tensor, group: usize) -> Result<()> {
    let groups: Vec<u32> = order.read_elements(0..order.size())?;
    ensure!(
        groups.iter().enumerate().all(|(input, &own)| own as usize == input / group),
        "the tensor {} shuffles its groups (act-order), which cannot be read; fetch a quantisation without it, or an AWQ one",
        order.name
    );
    Ok(())
}
