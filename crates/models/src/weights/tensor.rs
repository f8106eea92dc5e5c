//! One tensor in a file, and the number formats that files use.

use std::{fmt, ops::Range, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use safetensors::Dtype::{BF16, F8_E4M3, F8_E8M0, F16, F32, I8, I32, U8, U32};
use tailrace_gguf::BlockType;
use tailrace_mlx::Dtype;

use super::{rewrite::Rewrite, shard::Shard};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    Plain(safetensors::Dtype),
    Blocks(BlockType),
}

impl fmt::Display for Stored {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => write!(formatter, "{dtype}"),
            Self::Blocks(kind) => write!(formatter, "{kind:?}"),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Tensor {
    /// As the file has it.
    pub name: String,
    pub stored: Stored,
    pub shape: Vec<usize>,
    pub shard: Arc<Shard>,
    pub bytes: Range<usize>,
    pub rewrite: Rewrite,
}

impl Tensor {
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is(&self, dtype: safetensors::Dtype) -> bool {
        self.stored == Stored::Plain(dtype)
    }

    pub fn float_dtype(&self) -> Option<Dtype> {
        match self.stored {
            Stored::Plain(BF16) => Some(Dtype::Bf16),
            Stored::Plain(F16) => Some(Dtype::F16),
            Stored::Plain(F32) => Some(Dtype::F32),
            _ => None,
        }
    }

    /// Whether its type is one that a model can be loaded from.
    pub fn is_readable(&self) -> bool {
        matches!(
            self.stored,
            Stored::Blocks(_) | Stored::Plain(BF16 | F8_E4M3 | F8_E8M0 | F16 | F32 | I8 | I32 | U8 | U32)
        )
    }

    pub fn wrong_shape(&self, expected: &[usize]) -> String {
        format!("the tensor {} has shape {:?}, but the config implies {expected:?}", self.name, self.shape)
    }

    pub fn check_shape(&self, expected: &[usize]) -> Result<()> {
        ensure!(self.shape == expected, self.wrong_shape(expected));
        Ok(())
    }

    /// Checks that it holds 32-bit integers in this shape.
    pub fn check_words(&self, expected: &[usize]) -> Result<()> {
        ensure!(self.is(I32) || self.is(U32), "the tensor {} is {}, but should be I32", self.name, self.stored);
        self.check_shape(expected)
    }

    /// With the rows in their rewritten order.
    pub fn read_bytes(&self, mut offset: usize, mut into: &mut [u8]) -> Result<()> {
        let Some(order) = self.rewrite.rows else { return self.read_stored(offset, into) };
        let row_bytes = self.bytes.len() / self.shape[0];
        while !into.is_empty() {
            let (row, run) = order.stored(offset / row_bytes);
            let length = into.len().min(run * row_bytes - offset % row_bytes);
            let piece = into.split_off_mut(..length).expect("it is no longer than the rest");
            self.read_stored(row * row_bytes + offset % row_bytes, piece)?;
            offset += length;
        }
        Ok(())
    }

    /// As [`Self::read_bytes`], for E4M3 that kernels will read: they would take a NaN for a number.
    pub fn read_e4m3(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.read_bytes(offset, into)?;
        let largest = into.iter().fold(0, |largest, &bits| largest.max(bits & 0x7f));
        ensure!(largest < 0x7f, "the tensor {} holds NaN, so the checkpoint is damaged", self.name);
        Ok(())
    }

    pub fn read_range(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
        self.read_elements(bytes)
    }

    pub fn read_elements<T: Pod>(&self, elements: Range<usize>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); elements.len()];
        self.read_bytes(elements.start * size_of::<T>(), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Where columns are rewritten, `elements` must be whole rows.
    pub fn read_floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let mut floats = self.floats_from(elements.len(), |size, into| self.read_bytes(elements.start * size, into))?;
        if let Some(change) = self.rewrite.values {
            floats.iter_mut().for_each(|value| *value = change(*value));
        }
        Ok(match self.rewrite.columns {
            Some(order) => order.apply(&floats, self.shape[self.shape.len() - 1], 1),
            None => floats,
        })
    }

    /// Fills `into` with floats of type `dtype`, starting at element `first`.
    pub fn read_as(&self, first: usize, dtype: Dtype, into: &mut [u8]) -> Result<()> {
        if self.float_dtype() == Some(dtype) && self.rewrite.columns.is_none() && self.rewrite.values.is_none() {
            return self.read_bytes(first * dtype.size(), into);
        }
        write_floats(&self.read_floats(first..first + into.len() / dtype.size())?, dtype, into);
        Ok(())
    }

    /// These columns of every row of a matrix.
    pub fn read_float_columns(&self, columns: Range<usize>) -> Result<Vec<f32>> {
        self.floats_from(self.shape[0] * columns.len(), |size, into| self.read_columns(&columns, size, into))
    }

    /// These columns of every row of a matrix.
    pub fn read_word_columns(&self, columns: Range<usize>) -> Result<Vec<u32>> {
        let mut words = vec![0; self.shape[0] * columns.len()];
        self.read_columns(&columns, size_of::<u32>(), bytemuck::cast_slice_mut(&mut words))?;
        Ok(words)
    }

    fn read_columns(&self, columns: &Range<usize>, size: usize, into: &mut [u8]) -> Result<()> {
        let starts = (self.bytes.start + columns.start * size..).step_by(self.shape[1] * size);
        self.shard.read_each(starts.zip(into.chunks_mut(columns.len() * size))).with_context(|| self.read_failure())
    }

    fn read_stored(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.shard.read_at(self.bytes.start + offset, into).with_context(|| self.read_failure())
    }

    fn read_failure(&self) -> String {
        format!("cannot read the tensor {} from {}", self.name, self.shard.path.display())
    }

    /// `read` is given the size of an element, and room for `count` of them.
    fn floats_from(&self, count: usize, read: impl Fn(usize, &mut [u8]) -> Result<()>) -> Result<Vec<f32>> {
        fn filled<T: Pod>(count: usize, read: impl Fn(usize, &mut [u8]) -> Result<()>) -> Result<Vec<T>> {
            let mut values = vec![T::zeroed(); count];
            read(size_of::<T>(), bytemuck::cast_slice_mut(&mut values))?;
            Ok(values)
        }
        Ok(match self.stored {
            Stored::Plain(F32) => filled(count, read)?,
            Stored::Plain(F16) => filled::<f16>(count, read)?.to_f32_vec(),
            Stored::Plain(BF16) => filled::<bf16>(count, read)?.to_f32_vec(),
            Stored::Plain(F8_E8M0) => filled(count, read)?.into_iter().map(from_e8m0).collect(),
            Stored::Plain(F8_E4M3) => {
                let table: [f32; 256] = std::array::from_fn(|bits| from_e4m3(bits as u8));
                filled::<u8>(count, read)?.into_iter().map(|bits| table[usize::from(bits)]).collect()
            }
            other => bail!("the tensor {} is {other}, but should hold floats", self.name),
        })
    }
}

pub fn write_floats(floats: &[f32], dtype: Dtype, into: &mut [u8]) {
    fn write<const N: usize>(floats: &[f32], into: &mut [u8], bytes: impl Fn(f32) -> [u8; N]) {
        into.as_chunks_mut().0.iter_mut().zip(floats).for_each(|(slot, &value)| *slot = bytes(value));
    }
    match dtype {
        Dtype::Bf16 => write(floats, into, |value| bf16::from_f32(value).to_le_bytes()),
        Dtype::F16 => write(floats, into, |value| f16::from_f32(value).to_le_bytes()),
        _ => write(floats, into, f32::to_le_bytes),
    }
}

/// A bare exponent with a bias of 127.
pub fn from_e8m0(bits: u8) -> f32 {
    if bits == 0 { f32::MIN_POSITIVE / 2.0 } else { f32::from_bits(u32::from(bits) << 23) }
}

/// Four exponent bits with a bias of 7, three of mantissa, no infinities.
pub fn from_e4m3(bits: u8) -> f32 {
    let exponent = i32::from(bits >> 3 & 15);
    let mantissa = f32::from(bits & 7) / 8.0;
    let magnitude = match exponent {
        15 if bits & 7 == 7 => f32::NAN,
        0 => mantissa / 64.0,
        _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
    };
    if bits < 128 { magnitude } else { -magnitude }
}
