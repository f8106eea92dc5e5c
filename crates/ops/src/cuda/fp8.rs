//! `linear` with both operands in FP8, which tensor cores multiply twice as fast as 16 bits.
//!
//! cuBLASLt multiplies the bare levels and the epilogue applies the scales: its own scaling by rows is up to twice as
//! slow for a batch that decodes.

use tailrace_mlx::Dtype;

use super::{
    blas::Gemm,
    device::Cuda,
    format::{Format, Kind},
    kernels::Module,
    layout::{self, Epilogue, Rows},
    memory::address,
};
use crate::{HiddenStates, Linear, Matrix, Norm};

/// A token's inputs must fit in one block's registers.
const MOST_COLUMNS: usize = 32768;

impl Cuda {
    pub(super) fn suits_fp8(&self, x: &HiddenStates, linear: &Linear, epilogue: &Epilogue) -> bool {
        let [matrix] = &linear.parts[..] else { return false };
        let is_regular = (matrix.rows() | matrix.columns()).is_multiple_of(16) && matrix.columns() <= MOST_COLUMNS;
        let are_aligned =
            layout::Matrix::of(matrix).is_aligned() && Rows::of(x).are_aligned() && epilogue.takes_octets();
        self.rounds_activations.get() && Format::of(matrix).kind == Kind::Fp8ByRow && is_regular && are_aligned
    }

    /// `norm` is an RMS norm with no bias, whose weights are aligned.
    pub(super) fn fp8_linear(&self, x: &HiddenStates, norm: Option<&Norm>, matrix: &Matrix, epilogue: Epilogue) {
        let [tokens, rows, columns] = [x.count(), matrix.rows(), matrix.columns()];
        let levels = self.scratch(&[tokens, columns], Dtype::U8);
        let scales = self.scratch(&[tokens], Dtype::F32);
        let threads = columns.div_ceil(16).next_multiple_of(32).min(512);
        let module = Module::new("fp8_inputs.cu").with("COLUMNS", columns).with("THREADS", threads);
        let kernel = self.kernels.get(&module.with("NORMED", norm.is_some().into()), c"round_to_fp8");
        let (norm_weight, eps) = norm.map_or((0, 0.0), |norm| (address(&norm.weight), norm.eps));
        let launch = kernel.over([tokens, 1, 1], threads).with(Rows::of(x)).with(norm_weight).with(eps);
        // SAFETY: `suits_fp8` has checked the rows of `x`, and both outputs have room for them.
        unsafe { self.launch(launch.with(address(&levels)).with(address(&scales))) };

        let matmul_out = self.output(tokens, rows, self.dtype);
        let [weights, row_scales, _] = layout::entries(&matrix.storage);
        let gemm = Gemm {
            weights,
            x: Rows { data: address(&levels), stride: columns },
            residual: Rows::default(),
            out: Rows::of(&matmul_out),
            scale: 1.0,
            tokens,
            rows,
            columns,
            out_dtype: self.dtype,
            is_fp8: true,
        };
        // SAFETY: the sizes are those of the arrays, whose memory only later work on this stream can reuse.
        self.enqueue(unsafe { self.blas.prepare(gemm, self.gpu.stream) });
        self.finish_octets(&matmul_out, Some([address(&scales), row_scales]), epilogue);
    }
}
