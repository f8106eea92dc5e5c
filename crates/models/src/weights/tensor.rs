//! One tensor in a file, and the number formats that files use.

use std::{ops::Range, sync::Arc};

use anyhow::{Context, Result, bail};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use safetensors::Dtype as Stored;
use tailrace_mlx::Dtype;

use super::shard::Shard;

#[derive(Debug, Clone)]
pub struct Tensor {
    pub name: String,
    pub stored: Stored,
    pub shape: Vec<usize>,
    pub shard: Arc<Shard>,
    pub bytes: Range<usize>,
}

impl Tensor {
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn float_dtype(&self) -> Option<Dtype> {
        match self.stored {
            Stored::BF16 => Some(Dtype::Bf16),
            Stored::F16 => Some(Dtype::F16),
            Stored::F32 => Some(Dtype::F32),
            _ => None,
        }
    }

    pub fn is_fp8(&self) -> bool {
        self.stored == Stored::F8_E4M3
    }

    /// Whether it holds the words of a quantised matrix.
    pub fn is_u32(&self) -> bool {
        self.stored == Stored::U32
    }

    /// Whether its type is one that a model can be loaded from.
    pub fn is_readable(&self) -> bool {
        self.float_dtype().is_some() || self.is_fp8() || self.is_u32()
    }

    pub fn read_bytes(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let failure = || format!("cannot read the tensor {} from {}", self.name, self.shard.path.display());
        self.shard.read_at(self.bytes.start + offset, into).with_context(failure)
    }

    pub fn read_floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let mut floats = vec![0.0; elements.len()];
        match self.float_dtype() {
            Some(Dtype::F32) => return self.read_elements(elements),
            Some(Dtype::F16) => self.read_elements::<f16>(elements)?.convert_to_f32_slice(&mut floats),
            Some(_) => self.read_elements::<bf16>(elements)?.convert_to_f32_slice(&mut floats),
            None if self.is_fp8() => {
                let table: [f32; 256] = std::array::from_fn(|bits| from_e4m3(bits as u8));
                floats = self.read_elements::<u8>(elements)?.into_iter().map(|bits| table[usize::from(bits)]).collect();
            }
            None => bail!("the tensor {} is {}, but should hold floats", self.name, self.stored),
        }
        Ok(floats)
    }

    /// Fills `into` with floats of type `dtype`, starting at element `first`.
    pub fn read_as(&self, first: usize, dtype: Dtype, into: &mut [u8]) -> Result<()> {
        if self.float_dtype() == Some(dtype) {
            return self.read_bytes(first * dtype.size(), into);
        }
        write_floats(&self.read_floats(first..first + into.len() / dtype.size())?, dtype, into);
        Ok(())
    }

    fn read_elements<T: bytemuck::Pod>(&self, elements: Range<usize>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); elements.len()];
        self.read_bytes(elements.start * size_of::<T>(), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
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

/// Four exponent bits with a bias of 7, three of mantissa, no infinities.
fn from_e4m3(bits: u8) -> f32 {
    let exponent = i32::from(bits >> 3 & 15);
    let mantissa = f32::from(bits & 7) / 8.0;
    let magnitude = match exponent {
        15 if bits & 7 == 7 => f32::NAN,
        0 => mantissa / 64.0,
        _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
    };
    if bits < 128 { magnitude } else { -magnitude }
}
