//! The integer formats of compressed-tensors: `pack-quantized` words, and `int-quantized` bytes.

use std::{iter::repeat, ops::Range};

use anyhow::{Result, ensure};
use safetensors::Dtype::I8;
use tailrace_mlx::Dtype;

use super::{
    codes::{Codes, Grid, Repack, transposed, unpack},
    gptq::check_order,
    module::Module,
};
use crate::weights::tensor::Tensor;

#[derive(Debug)]
pub struct CompressedIntegers {
    codes: Tensor,
    /// For each group of each row, or one for the whole matrix.
    scales: Tensor,
    /// Signed bytes in the shape of the scales, or words packed along the rows.
    zeros: Option<Tensor>,
    order: Option<Tensor>,
    columns: usize,
    grid: Grid,
}

impl CompressedIntegers {
    pub fn open(module: &Module, codes: Tensor) -> Result<Self> {
        let scales = module.tensor(".weight_scale")?;
        let columns = module.columns();
        let groups = scales.shape.last().copied().unwrap_or(1);
        let group = module.group_size(&scales, groups)?;
        if scales.size() > 1 {
            module.check_rows(&scales, groups)?;
        }
        let width = |bits: usize| if codes.is(I8) { columns } else { columns * bits / 32 };
        let bits = [8, 2, 3, 5, 6].into_iter().find(|&bits| codes.shape.last() == Some(&width(bits))).unwrap_or(4);
        module.check_rows(&codes, width(bits))?;
        if !codes.is(I8) {
            codes.check_words(&codes.shape)?;
        }
        let zeros = module.optional(".weight_zero_point");
        match &zeros {
            Some(zeros) if zeros.is(I8) => zeros.check_shape(&scales.shape)?,
            Some(zeros) => {
                ensure!(
                    module.shape.len() == 2,
                    "the tensor {} packs the zeros of a stack, which cannot be read",
                    zeros.name
                );
                zeros.check_words(&[(module.rows() * bits).div_ceil(32), groups])?;
            }
            None => {}
        }
        let order = module.optional(".weight_g_idx");
        order.iter().try_for_each(|order| order.check_words(&[columns]))?;
        // Without zeros, the bias is the scale times a power of two.
        let exact_in = scales.float_dtype().filter(|_| zeros.is_none()).unwrap_or(Dtype::F32);
        Ok(Self { codes, scales, zeros, order, columns, grid: Grid { bits, group, exact_in } })
    }

    /// The code that stands for the integer zero.
    fn middle(&self) -> u8 {
        1 << (self.grid.bits - 1)
    }

    /// Of the scales for these rows.
    fn span(&self, rows: &Range<usize>) -> Range<usize> {
        let groups = self.columns / self.grid.group;
        if self.scales.size() == 1 { 0..1 } else { rows.start * groups..rows.end * groups }
    }

    fn read_zeros(&self, zeros: &Tensor, rows: Range<usize>) -> Result<Vec<u8>> {
        if zeros.is(I8) {
            return Ok(zeros
                .read_range(self.span(&rows))?
                .into_iter()
                .map(|it| it.wrapping_add(self.middle()))
                .collect());
        }
        let bits = self.grid.bits;
        let groups = zeros.shape[1];
        // 32 codes are whole words at any width.
        let first = rows.start / 32 * 32;
        let band = first * bits / 32..(rows.end * bits).div_ceil(32);
        let words: Vec<u32> = transposed(&zeros.read_elements(band.start * groups..band.end * groups)?, groups);
        let by_group = words.chunks(band.len()).flat_map(|words| {
            unpack(bytemuck::cast_slice(words), bits).into_iter().skip(rows.start - first).take(rows.len())
        });
        Ok(transposed(&by_group.collect::<Vec<_>>(), rows.len()))
    }
}

impl Repack for CompressedIntegers {
    fn grid(&self) -> Grid {
        self.grid
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        self.order.iter().try_for_each(|order| check_order(order, self.grid.group))?;
        let row_bytes = self.columns * self.grid.bits / 8;
        let stored = self.codes.read_range(rows.start * row_bytes..rows.end * row_bytes)?;
        let codes = match self.codes.is(I8) {
            true => stored.into_iter().map(|code| code.wrapping_add(self.middle())).collect(),
            false => unpack(&stored, self.grid.bits),
        };
        let scales = self.scales.read_floats(self.span(&rows))?;
        Ok(match &self.zeros {
            Some(zeros) => Codes::with_zeros(codes, scales, self.read_zeros(zeros, rows)?),
            None => Codes::with_zeros(codes, scales, repeat(self.middle())),
        })
    }
}
