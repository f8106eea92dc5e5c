//! MXFP4 and NVFP4. Where the ops cannot read them they are widened: twice an E2M1 value is a whole number within 12
//! of zero, so five affine bits hold it exactly.

use std::{iter::repeat, ops::Range};

use anyhow::{Result, ensure};
use safetensors::Dtype::{F8_E4M3, F8_E8M0, U8};
use tailrace_mlx::Dtype;
use tailrace_ops::BlockFormat;

use super::{
    codes::{Codes, Grid, Repack},
    module::Module,
};
use crate::weights::tensor::{Tensor, from_e4m3, from_e8m0, write_floats};

pub const MXFP4: Grid = Grid { bits: 5, group: 32, exact_in: Dtype::Bf16 };
const NVFP4: Grid = Grid { bits: 5, group: 16, exact_in: Dtype::F32 };
pub const ZERO: u8 = 16;
/// For each E2M1 nibble, [`ZERO`] plus twice its value.
pub const CODES: [u8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];

#[derive(Debug)]
pub struct Fp4 {
    /// Two weights to a byte, the first in the low nibble.
    nibbles: Tensor,
    scales: Tensor,
    /// NVFP4's one scale for each matrix, and whether it divides.
    global: Option<(Tensor, bool)>,
    /// Of one matrix in the stack.
    rows: usize,
    columns: usize,
    grid: Grid,
}

impl Fp4 {
    /// The size of the groups tells the two apart.
    pub fn open(module: &Module, nibbles: Tensor, scales: Tensor) -> Result<Self> {
        let columns = module.columns();
        let grid = if scales.shape.last() == Some(&(columns / NVFP4.group)) { NVFP4 } else { MXFP4 };
        module.group_size(&scales, columns / grid.group)?;
        module.check_rows(&scales, columns / grid.group)?;
        let leading = &module.shape[..module.shape.len() - 1];
        let has_every_nibble = nibbles.shape.starts_with(leading) && 2 * nibbles.bytes.len() == module.rows() * columns;
        ensure!(has_every_nibble, nibbles.wrong_shape(&[leading, &[columns / 2]].concat()));
        let own_type = if grid.group == NVFP4.group { F8_E4M3 } else { F8_E8M0 };
        ensure!(
            scales.is(U8) || scales.is(own_type),
            "the tensor {} is {}, not {own_type}",
            scales.name,
            scales.stored
        );
        ensure!(
            module.optional(".pre_quant_scale").is_none(),
            "{} scales its inputs first (NVFP4-AWQ), which cannot be read; fetch the plain NVFP4 or FP8 export",
            module.path
        );
        // ModelOpt's name, and that of compressed-tensors.
        let multiplier = module.optional(".weight_scale_2").map(|tensor| (tensor, false));
        let global = multiplier.or_else(|| Some((module.optional(".weight_global_scale")?, true)));
        let rows = leading[leading.len() - 1];
        if let Some((global, _)) = &global {
            ensure!([1, module.rows() / rows].contains(&global.size()), global.wrong_shape(&[module.rows() / rows]));
        }
        Ok(Self { nibbles, scales, global, rows, columns, grid })
    }

    /// Brings the global scale of each row's matrix into that row's `scales`.
    fn apply_global<'a>(&self, rows: Range<usize>, scales: impl Iterator<Item = &'a mut [f32]>) -> Result<()> {
        let Some((global, divides)) = &self.global else { return Ok(()) };
        let globals = global.read_floats(0..global.size())?;
        for (row, scales) in rows.zip(scales) {
            let global = globals[row / self.rows % globals.len()];
            scales.iter_mut().for_each(|scale| *scale = if *divides { *scale / global } else { *scale * global });
        }
        Ok(())
    }
}

impl Repack for Fp4 {
    fn grid(&self) -> Grid {
        Grid { exact_in: if self.global.is_some() { Dtype::F32 } else { self.grid.exact_in }, ..self.grid }
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        let bytes = self.nibbles.read_range(rows.start * self.columns / 2..rows.end * self.columns / 2)?;
        let codes = bytes.into_iter().flat_map(|byte| [byte & 15, byte >> 4].map(|nibble| CODES[usize::from(nibble)]));
        let groups = self.columns / self.grid.group;
        let decode = if self.grid.group == NVFP4.group { from_e4m3 } else { from_e8m0 };
        let halves: [f32; 256] = std::array::from_fn(|bits| decode(bits as u8) / 2.0);
        let stored = self.scales.read_range(rows.start * groups..rows.end * groups)?;
        let mut scales: Vec<f32> = stored.into_iter().map(|bits| halves[usize::from(bits)]).collect();
        self.apply_global(rows, scales.chunks_mut(groups))?;
        Ok(Codes::with_zeros(codes.collect(), scales, repeat(ZERO)))
    }

    fn block_format(&self) -> Option<BlockFormat> {
        if self.grid.group == NVFP4.group {
            return Some(BlockFormat::Nvfp4);
        }
        self.global.is_none().then_some(BlockFormat::Mxfp4)
    }

    fn read_blocks(&self, rows: Range<usize>, arrays: &mut [&mut [u8]]) -> Result<()> {
        let first = rows.start * self.columns;
        self.nibbles.read_bytes(first / 2, arrays[0])?;
        if self.grid.group == MXFP4.group {
            return self.scales.read_bytes(first / MXFP4.group, arrays[1]);
        }
        self.scales.read_e4m3(first / NVFP4.group, arrays[1])?;
        let mut globals = vec![1.0; rows.len()];
        self.apply_global(rows, globals.chunks_mut(1))?;
        write_floats(&globals, Dtype::F32, arrays[2]);
        Ok(())
    }
}
