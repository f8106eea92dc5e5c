//! Where the rows of a matrix come from.

use std::{ops::Range, sync::Arc};

use anyhow::Result;
use tailrace_mlx::Dtype;

use super::{
    quantize::{dequantize, quantize},
    tensor::{Tensor, write_floats},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Dense,
    Quantized { bits: usize, group: usize },
}

impl Format {
    /// The width and type of each array that holds a matrix in this format.
    pub fn arrays(self, columns: usize, dtype: Dtype) -> Vec<(usize, Dtype)> {
        match self {
            Self::Dense => vec![(columns, dtype)],
            Self::Quantized { bits, group } => {
                vec![(columns * bits / 32, Dtype::U32), (columns / group, dtype), (columns / group, dtype)]
            }
        }
    }
}

#[derive(Debug)]
pub enum Source {
    Float(Tensor),
    /// Each scale multiplies a block of one of the stacked matrices, which have `rows` rows each.
    Fp8 {
        data: Tensor,
        scales: Tensor,
        rows: usize,
        block: [usize; 2],
    },
    Quantized {
        words: Tensor,
        scales: Tensor,
        biases: Tensor,
        bits: usize,
        group: usize,
    },
    Computed(Vec<f32>),
    Random {
        seed: u32,
    },
}

/// Consecutive rows of a matrix. The rows of a stack are numbered right through it.
#[derive(Debug, Clone)]
pub struct Rows {
    pub(super) source: Arc<Source>,
    pub(super) name: Arc<str>,
    pub(super) range: Range<usize>,
    pub(super) columns: usize,
    /// Their format once they are loaded.
    pub(super) format: Format,
}

impl Rows {
    pub fn count(&self) -> usize {
        self.range.len()
    }

    /// Some of these rows, counted from the first.
    pub fn slice(&self, first: usize, count: usize) -> Self {
        assert!(first + count <= self.count(), "{} has no rows {first} to {}", self.name, first + count);
        Self { range: self.range.start + first..self.range.start + first + count, ..self.clone() }
    }

    pub fn read_floats(&self) -> Result<Vec<f32>> {
        let elements = self.range.start * self.columns..self.range.end * self.columns;
        match &*self.source {
            Source::Float(tensor) => tensor.read_floats(elements),
            Source::Computed(values) => Ok(values[elements].to_vec()),
            Source::Random { seed } => Ok(random(*seed, elements, (self.columns as f32).sqrt().recip())),
            Source::Fp8 { data, scales, rows, block } => {
                let mut floats = data.read_floats(elements)?;
                let scales = scales.read_floats(0..scales.size())?;
                let down = rows.div_ceil(block[0]);
                let across = self.columns.div_ceil(block[1]);
                for (row, values) in self.range.clone().zip(floats.chunks_mut(self.columns)) {
                    // A stack may share one scale.
                    let first = (row / rows * down + row % rows / block[0]) * across % scales.len();
                    for (values, scale) in values.chunks_mut(block[1]).zip(&scales[first..]) {
                        values.iter_mut().for_each(|value| *value *= scale);
                    }
                }
                Ok(floats)
            }
            Source::Quantized { words, scales, biases, bits, group } => {
                let mut bytes = vec![0; elements.len() * bits / 8];
                words.read_bytes(elements.start * bits / 8, &mut bytes)?;
                let groups = elements.start / group..elements.end / group;
                Ok(dequantize(
                    &bytes,
                    &scales.read_floats(groups.clone())?,
                    &biases.read_floats(groups)?,
                    *bits,
                    *group,
                ))
            }
        }
    }

    /// Fills these rows' share of each array of their format.
    pub(super) fn read_into(&self, dtype: Dtype, arrays: &mut [&mut [u8]]) -> Result<()> {
        let first = self.range.start * self.columns;
        match (&*self.source, self.format) {
            (Source::Float(tensor), Format::Dense) => tensor.read_as(first, dtype, arrays[0])?,
            (Source::Quantized { words, scales, biases, bits, group }, _) => {
                words.read_bytes(first * bits / 8, arrays[0])?;
                scales.read_as(first / group, dtype, arrays[1])?;
                biases.read_as(first / group, dtype, arrays[2])?;
            }
            (_, Format::Dense) => write_floats(&self.read_floats()?, dtype, arrays[0]),
            (_, Format::Quantized { bits, group }) => {
                let (scales, biases) = quantize(&self.read_floats()?, bits, group, arrays[0]);
                write_floats(&scales, dtype, arrays[1]);
                write_floats(&biases, dtype, arrays[2]);
            }
        }
        Ok(())
    }
}

/// Uniform within `spread` of zero. Each element is a hash of its index, so any part can be made alone.
pub fn random(seed: u32, elements: Range<usize>, spread: f32) -> Vec<f32> {
    let value = |index: usize| {
        let hash = (index as u32 ^ seed).wrapping_mul(0x9E37_79B1);
        (hash ^ hash >> 15).wrapping_mul(0x85EB_CA6B) as i32 as f32 * (spread / i32::MAX as f32)
    };
    elements.map(value).collect()
}
