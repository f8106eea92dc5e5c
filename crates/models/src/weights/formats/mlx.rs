//! MLX's affine mode, which is the affine scheme itself and is copied as it lies.

use std::ops::Range;

use anyhow::{Result, bail};
use tailrace_mlx::Dtype;

use super::{
    codes::{Codes, unpack},
    module::Module,
};
use crate::weights::tensor::Tensor;

#[derive(Debug)]
pub struct MlxAffine {
    words: Tensor,
    scales: Tensor,
    biases: Tensor,
    pub bits: usize,
    pub group: usize,
}

impl MlxAffine {
    /// The shapes tell the bits and the group size, which may differ from matrix to matrix.
    pub fn open(module: &Module, words: Tensor, scales: Tensor) -> Result<Self> {
        let biases = module.tensor(".biases")?;
        let columns = module.columns();
        let fits = |tensor: &Tensor, width: usize| module.check_rows(tensor, width).is_ok();
        let bits = [2, 3, 4, 5, 6, 8].into_iter().find(|bits| fits(&words, columns * bits / 32));
        let group =
            [32, 64, 128].into_iter().find(|&group| columns.is_multiple_of(group) && fits(&scales, columns / group));
        match bits.zip(group) {
            Some((bits, group)) if biases.shape == scales.shape => Ok(Self { words, scales, biases, bits, group }),
            _ => bail!(
                "the tensor {} has shape {:?} and scales {:?}, which is no affine quantisation of the {:?} that the config implies",
                words.name,
                words.shape,
                scales.shape,
                module.shape
            ),
        }
    }

    pub fn read_floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let stream = self.words.read_range(elements.start * self.bits / 8..elements.end * self.bits / 8)?;
        let groups = elements.start / self.group..elements.end / self.group;
        let scales = self.scales.read_floats(groups.clone())?;
        Ok(Codes { codes: unpack(&stream, self.bits), scales, biases: self.biases.read_floats(groups)? }.floats())
    }

    /// Fills the words, scales and biases, from the `first` weight on.
    pub fn read_into(&self, first: usize, dtype: Dtype, arrays: &mut [&mut [u8]]) -> Result<()> {
        self.words.read_bytes(first * self.bits / 8, arrays[0])?;
        self.scales.read_as(first / self.group, dtype, arrays[1])?;
        self.biases.read_as(first / self.group, dtype, arrays[2])
    }
}
