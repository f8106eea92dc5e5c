//! FP8 (e4m3) with a scale for each matrix, row, group or block, under any publisher's name.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::module::Module;
use crate::weights::tensor::Tensor;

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

    pub fn read_floats(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let Self { rows, columns, block, .. } = *self;
        let mut floats = self.data.read_floats(range.start * columns..range.end * columns)?;
        let down = rows.div_ceil(block[0]);
        let across = columns.div_ceil(block[1]);
        // A stack may share one scale.
        let first_scale = |row: usize| (row / rows * down + row % rows / block[0]) * across % self.scales.size();
        let start = first_scale(range.start);
        let scales = self.scales.read_floats(start..first_scale(range.end - 1) + across)?;
        for (row, values) in range.zip(floats.chunks_mut(columns)) {
            for (values, scale) in values.chunks_mut(block[1]).zip(&scales[first_scale(row) - start..]) {
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(floats)
    }
}
