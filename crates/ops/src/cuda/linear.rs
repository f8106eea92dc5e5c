//! `linear`: one fused kernel for a few tokens, and otherwise a norm, bare matmuls and an epilogue.

use std::ffi::CStr;

use tailrace_mlx::Dtype;

use super::{
    device::{Cuda, finish_module},
    format::bits,
    fused::{Extra, Inputs, is_aligned_rms},
    kernels::Module,
    launch::Launch,
    layout::{Epilogue, Rows},
    matmul::{Operands, by_part},
    memory::optional_address,
};
use crate::{AroundNorm, Fused, HiddenStates, Linear, Matrix};

/// Beyond this many tokens, it is faster to dequantise the whole matrix and call cuBLASLt.
const MOST_TILED: usize = 128;
const MOST_ON_HOPPER: usize = 384;
/// Hopper's kernel does SwiGLU as it goes, where cuBLASLt needs another pass.
const MOST_SWIGLU_ON_HOPPER: usize = 768;

impl Cuda {
    pub(super) fn run_linear(&self, x: &HiddenStates, linear: &Linear, fused: Fused<'_>) -> HiddenStates {
        let tokens = x.count();
        let mut x = self.own_tokens(x);
        let [gate, residual] = [fused.gate, fused.residual].map(|x| x.map(|x| self.own_tokens(x)));
        let fused = Fused { gate: gate.as_ref(), residual: residual.as_ref(), ..fused };
        let out =
            self.output(tokens, fused.output_width(linear), if fused.f32_output { Dtype::F32 } else { self.dtype });
        if tokens == 0 {
            return out;
        }
        linear.parts.iter().for_each(|part| self.prepare_matmuls(part));
        let epilogue = Epilogue::of(&fused, optional_address(&linear.bias), &out);
        let inputs = Inputs { x: &x, norm: fused.norm, extra: Extra::None };
        let fuses = self.can_fuse(&linear.parts, inputs, epilogue.is_gated());
        let in_fp8 = !fuses && self.suits_fp8(&x, linear, &epilogue);
        let on_hopper = !fuses
            && tokens <= if epilogue.is_bare_swiglu() { MOST_SWIGLU_ON_HOPPER } else { MOST_ON_HOPPER }
            && self.suits_hopper(&linear.parts)
            && linear.parts.iter().all(|part| self.suits_tensor_cores(part, Rows::of(&x)));
        // `fused_linear` multiplies by the norm's weights before it divides by the RMS, which could overflow f16.
        let takes_norm = in_fp8 || on_hopper || fuses && self.dtype == Dtype::Bf16;
        let fused_norm = fused.norm.filter(|norm| takes_norm && is_aligned_rms(norm));
        if let (Some(norm), None) = (fused.norm, fused_norm) {
            x = self.run_norm(&x, norm, AroundNorm::default());
        }

        let on_tensor_cores = linear.parts.iter().all(|part| self.suits_tensor_cores(part, Rows::of(&x)));
        let is_dense = linear.parts.iter().all(|part| bits(part) == 0);
        let most_tiled = match (is_dense, on_tensor_cores) {
            (true, _) => 0,
            (false, true) => MOST_TILED,
            (false, false) => 8,
        };
        if fuses {
            self.fused_linear(&linear.parts, Inputs { x: &x, norm: fused_norm, extra: Extra::None }, epilogue);
        } else if in_fp8 {
            self.fp8_linear(&x, fused_norm, &linear.parts[0], epilogue);
        } else if on_hopper {
            self.hopper_linear(&self.arrange_tokens(&x, fused_norm, &linear.parts[0]), linear, epilogue, &out);
        } else if tokens <= most_tiled {
            self.linear_in_tiles(&x, linear, on_tensor_cores, epilogue, &out);
        } else {
            self.linear_by_cublas(&x, linear, &fused, epilogue, &out);
        }
        out
    }

    fn linear_in_tiles(
        &self,
        x: &HiddenStates,
        linear: &Linear,
        on_tensor_cores: bool,
        epilogue: Epilogue,
        out: &HiddenStates,
    ) {
        let tile_size = self.tile_size(on_tensor_cores, x.count());
        let tiles = x.count().div_ceil(tile_size);
        let splits = self.splits(&linear.parts[0], tile_size, tiles);
        let matmul_out = self.output(splits * x.count(), linear.outputs(), Dtype::F32);
        for (part, columns) in by_part(linear, &matmul_out) {
            self.matmul(part, Operands { splits: splits as u32, ..Operands::new(x, &columns) }, tile_size, tiles, 1);
        }
        self.finish_splits(&matmul_out, epilogue, out);
    }

    fn linear_by_cublas(
        &self,
        x: &HiddenStates,
        linear: &Linear,
        fused: &Fused<'_>,
        epilogue: Epilogue,
        out: &HiddenStates,
    ) {
        // cuBLASLt can apply the scale and the residual itself, if the residual has the output's type.
        let is_simple = linear.bias.is_none() && fused.activation.is_none() && fused.gate.is_none();
        if is_simple && linear.parts.len() == 1 && fused.residual.is_none_or(|residual| residual.dtype() == out.dtype())
        {
            return self.cublas_matmul(&linear.parts[0], x, fused.scale, fused.residual, out);
        }
        let matmul_out = self.output(x.count(), linear.outputs(), out.dtype());
        for (part, columns) in by_part(linear, &matmul_out) {
            self.cublas_matmul(part, x, 1.0, None, &columns);
        }
        if matmul_out.dtype() == Dtype::F32 {
            self.finish_splits(&matmul_out, epilogue, out);
        } else if epilogue.takes_octets() {
            self.finish_octets(&matmul_out, None, epilogue);
        } else {
            let launch = self.finish(c"finish_rounded", 8, &epilogue, out).with(Rows::of(&matmul_out)).with(epilogue);
            // SAFETY: `matmul_out` has all the outputs of the layer for each row of `out`.
            unsafe { self.launch(launch) };
        }
    }

    pub(super) fn run_linear_by_head(&self, x: &HiddenStates, stack: &Matrix) -> HiddenStates {
        let x = self.own_tokens(x);
        let heads = stack.count();
        let x_head = x.width() / heads;
        let out_head = stack.rows() + x_head - stack.columns();
        let [matmul_out, out] = [Dtype::F32, self.dtype].map(|dtype| self.output(x.count(), heads * out_head, dtype));
        self.prepare_matmuls(stack);
        // Every head must be aligned too, so an unaligned head width stands in for the stride.
        let head_rows =
            Rows { stride: if x_head.is_multiple_of(8) { Rows::of(&x).stride } else { x_head }, ..Rows::of(&x) };
        let tile_size = self.tile_size(self.suits_tensor_cores(stack, head_rows), x.count());
        let operands = Operands { x_head: x_head as u32, out_head: out_head as u32, ..Operands::new(&x, &matmul_out) };
        self.matmul(stack, operands, tile_size, x.count().div_ceil(tile_size), heads);
        let epilogue = Epilogue::of(&Fused::default(), 0, &out);
        let launch = self.finish(c"finish_heads", 2, &epilogue, &out).with(operands.out).with(operands.x);
        let launch = launch.with_int(stack.rows()).with_int(x_head).with_int(out_head).with(epilogue);
        // SAFETY: `matmul_out` and `out` have `out_head` columns for each head, and `x` has `x_head`.
        unsafe { self.launch(launch) };
        out
    }

    /// Sums f32 partial results, which have a block of rows for each split.
    pub(super) fn finish_splits(&self, matmul_out: &HiddenStates, epilogue: Epilogue, out: &HiddenStates) {
        let launch = self
            .finish(c"finish_splits", 2, &epilogue, out)
            .with(Rows::of(matmul_out).data)
            .with_int(matmul_out.width());
        let launch = launch.with_int(matmul_out.count() / out.count()).with(epilogue);
        // SAFETY: `matmul_out` has a whole block of rows for each split of `out`.
        unsafe { self.launch(launch) };
    }

    /// For an epilogue that `takes_octets`. `scales` are the addresses of f32s for each token, then for each column.
    pub(super) fn finish_octets(&self, matmul_out: &HiddenStates, scales: Option<[u64; 2]>, epilogue: Epilogue) {
        let module = epilogue.specialize_fully(Module::new("finish_octets.cu")).with("SCALED", scales.is_some().into());
        let width = matmul_out.width() / if epilogue.is_gated() { 2 } else { 1 };
        let grid = [matmul_out.count().div_ceil(2), width.div_ceil(8 * 128), 1];
        let [by_token, by_column] = scales.unwrap_or_default();
        let launch = self.kernels.get(&module, c"finish_octets").over(grid, 128).with(Rows::of(matmul_out));
        let launch = launch.with_int(matmul_out.count()).with(by_token).with(by_column).with(epilogue);
        // SAFETY: `matmul_out` is a whole array with all the outputs of the layer, for each row of the epilogue's.
        unsafe { self.launch(launch) };
    }

    /// A kernel of `finish.cu`, whose threads take `each` columns.
    pub(super) fn finish(&self, name: &'static CStr, each: usize, epilogue: &Epilogue, out: &HiddenStates) -> Launch {
        self.kernels.get(&finish_module(epilogue), name).over([out.count(), out.width().div_ceil(256 * each), 1], 256)
    }
}
