//! Where the rows of a matrix come from.

use std::{ops::Range, sync::Arc};

use anyhow::Result;
use tailrace_mlx::Dtype;
use tailrace_ops::BlockFormat;

use super::{
    formats::{
        codes::{Repack, pack},
        fp8::Fp8,
        mlx::MlxAffine,
    },
    quantize::quantize,
    scheme::QuantScheme,
    search::quantize_by_search,
    tensor::{Tensor, write_floats},
};

/// Reads are cut to about this many elements, which spreads them over threads and bounds their buffers.
const READ_ELEMENTS: usize = 1 << 18;

#[derive(Debug)]
pub enum Source {
    Float(Tensor),
    Fp8(Fp8),
    Affine(MlxAffine),
    Repacked(Box<dyn Repack>),
    /// Row `i` is column `first + i * step` of the matrix.
    Columns {
        matrix: Rows,
        first: usize,
        step: usize,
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
    /// How they are held once they are loaded.
    pub(super) scheme: QuantScheme,
}

impl Source {
    /// The format that holds it as small as it is stored, if the affine scheme does not.
    pub(super) fn block_format(&self) -> Option<BlockFormat> {
        match self {
            Self::Fp8(stored) => stored.block_format(),
            Self::Repacked(stored) => stored.block_format(),
            _ => None,
        }
    }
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
            Source::Columns { matrix, first, step } => {
                let stored = matrix.read_floats()?;
                let column = |row: usize| stored[first + row * step..].iter().step_by(matrix.columns).copied();
                Ok(self.range.clone().flat_map(column).collect())
            }
            Source::Computed(values) => Ok(values[elements].to_vec()),
            Source::Random { seed } => Ok(random(*seed, elements, (self.columns as f32).sqrt().recip())),
            Source::Fp8(stored) => stored.read_floats(self.range.clone()),
            Source::Affine(stored) => stored.read_floats(elements),
            Source::Repacked(stored) => Ok(stored.read(self.range.clone())?.floats()),
        }
    }

    pub(super) fn rows_per_read(&self) -> usize {
        let fewest = match &*self.source {
            Source::Repacked(stored) => stored.rows_per_read(),
            // Reading any column reads the whole matrix.
            Source::Columns { .. } => self.count(),
            _ => 1,
        };
        (READ_ELEMENTS / self.columns).max(fewest)
    }

    /// Fills these rows' share of each array of their scheme.
    pub(super) fn read_into(&self, dtype: Dtype, arrays: &mut [&mut [u8]]) -> Result<()> {
        let first = self.range.start * self.columns;
        let QuantScheme::Affine { bits, group, scales: scale_dtype } = self.scheme else {
            let keeps_blocks = self.scheme != QuantScheme::Dense;
            return match &*self.source {
                Source::Float(tensor) => tensor.read_as(first, dtype, arrays[0]),
                Source::Fp8(stored) if keeps_blocks => stored.read_blocks(self.range.clone(), arrays),
                Source::Repacked(stored) if keeps_blocks => stored.read_blocks(self.range.clone(), arrays),
                _ => self.read_floats().map(|floats| write_floats(&floats, dtype, arrays[0])),
            };
        };
        let (scales, biases) = match &*self.source {
            Source::Affine(stored) => return stored.read_into(first, scale_dtype, arrays),
            Source::Repacked(stored) => {
                let codes = stored.read(self.range.clone())?;
                pack(&codes.codes, bits, arrays[0]);
                codes.factors(group).into()
            }
            // Random weights have no quality to keep, and at 8 bits rounding keeps it.
            source if bits == 8 || matches!(source, Source::Random { .. }) => {
                quantize(&self.read_floats()?, bits, group, arrays[0])
            }
            _ => quantize_by_search(&self.read_floats()?, group, scale_dtype, arrays[0]),
        };
        write_floats(&scales, scale_dtype, arrays[1]);
        write_floats(&biases, scale_dtype, arrays[2]);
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
