//! The tensors that together hold one matrix.

use anyhow::{Context, Result, ensure};

use super::declared::Declared;
use crate::weights::tensor::Tensor;

pub struct Module<'a> {
    pub path: &'a str,
    /// Of the matrix, or stack of matrices, that the config implies.
    pub shape: &'a [usize],
    pub declared: Declared,
    /// Finds a tensor by its full name, and marks it as used.
    pub claim: &'a dyn Fn(&str) -> Option<Tensor>,
}

impl Module<'_> {
    pub fn columns(&self) -> usize {
        *self.shape.last().expect("a matrix has columns")
    }

    /// Counted right through a stack.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// The tensor whose name is the module's and then `suffix`.
    pub fn optional(&self, suffix: &str) -> Option<Tensor> {
        (self.claim)(&format!("{}{suffix}", self.path))
    }

    pub fn tensor(&self, suffix: &str) -> Result<Tensor> {
        self.optional(suffix).with_context(|| format!("the checkpoint has no tensor {}{suffix}", self.path))
    }

    /// Checks that a tensor has the matrix's rows, each of this width.
    pub fn check_rows(&self, tensor: &Tensor, width: usize) -> Result<()> {
        tensor.check_shape(&[&self.shape[..self.shape.len() - 1], &[width]].concat())
    }

    /// How many weights share a scale, if each row has this many `groups`.
    pub fn group_size(&self, scales: &Tensor, groups: usize) -> Result<usize> {
        let columns = self.columns();
        ensure!(
            columns.is_multiple_of(32) && columns.is_multiple_of(16 * groups),
            "the tensor {} has shape {:?}, which does not cut rows of {columns} into groups of 16, 32 or a multiple",
            scales.name,
            scales.shape
        );
        Ok(columns / groups)
    }
}
