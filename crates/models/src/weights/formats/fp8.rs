//! FP8 (e4m3) with a scale for each matrix, row, group or block, under any publisher's name.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tailrace_mlx::Dtype;
use tailrace_ops::BlockFormat;

use super::module::Module;
use crate::weights::tensor::{Tensor, write_floats};

#[derive(Debug)]
pub struct Fp8 {
    data: Tensor,
    scales: Tensor,
    /// Of one matrix in the stack.
    rows: usize,
    columns: usize,
    /// The rows and columns that share a scale.
    block: [usize; 2],
}

impl Fp8 {
    pub fn open(module: &Module, data: Tensor) -> Result<Self> {
        data.check_shape(module.shape)?;
        // Both multiply. The first is DeepSeek's, Qwen's and Mistral's, and the second Red Hat's and NVIDIA's.
        let names = ["_scale_inv", "_scale"].map(|suffix| format!("{}{suffix}", data.name));
        let scales = names.iter().find_map(|name| (module.claim)(name));
        let scales = scales.with_context(|| format!("the checkpoint has no tensor {}", names.join(" or ")))?;
        let [rows, columns] = *data.shape.last_chunk().expect("a matrix has two axes");
        let count = data.size() / (rows * columns);
        let mut block = module.declared.fp8_block;
        let blocks = [count, rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let groups = scales.size() / (count * rows);
        if [1, count].contains(&scales.size()) {
            block = [rows, columns];
        } else if scales.size() != blocks.iter().product::<usize>() {
            let is_by_row = module.check_rows(&scales, groups).is_ok() || scales.size() == count * rows;
            ensure!(is_by_row && columns.is_multiple_of(groups), scales.wrong_shape(&blocks));
            block = [1, columns / groups];
        }
        Ok(Self { data, scales, rows, columns, block })
    }

    /// None if its scales change too often along a row for the kernels.
    pub fn block_format(&self) -> Option<BlockFormat> {
        Some(BlockFormat::Fp8 { group: self.group() }).filter(|format| format.group().is_multiple_of(32))
    }

    /// Fills these rows' share of each array of that format.
    pub fn read_blocks(&self, range: Range<usize>, arrays: &mut [&mut [u8]]) -> Result<()> {
        self.data.read_e4m3(range.start * self.columns, arrays[0])?;
        write_floats(&self.read_scales(range)?, Dtype::F32, arrays[1]);
        Ok(())
    }

    pub fn read_floats(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let mut floats = self.data.read_floats(range.start * self.columns..range.end * self.columns)?;
        for (values, scale) in floats.chunks_mut(self.group()).zip(self.read_scales(range)?) {
            values.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(floats)
    }

    /// The whole row, or else the largest power of two that divides both it and a block.
    fn group(&self) -> usize {
        if self.block[1] >= self.columns { self.columns } else { 1 << (self.block[1] | self.columns).trailing_zeros() }
    }

    /// One for each group of each row.
    fn read_scales(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let Self { rows, columns, block, .. } = *self;
        let down = rows.div_ceil(block[0]);
        let across = columns.div_ceil(block[1]);
        // A stack may share one scale.
        let first_scale = |row: usize| (row / rows * down + row % rows / block[0]) * across % self.scales.size();
        let start = first_scale(range.start);
        let stored = self.scales.read_floats(start..first_scale(range.end - 1) + across)?;
        let of_row = |row: usize| {
            let own = &stored[first_scale(row) - start..];
            (0..columns).step_by(self.group()).map(move |column| own[column / block[1]])
        };
        Ok(range.flat_map(of_row).collect())
    }
}
