//! The one kernel that does a whole `linear`, or one projection of the experts, for a few tokens.

use std::ops::Range;

use tailrace_mlx::Array;

use super::{
    device::Cuda,
    format::{bits, for_format},
    layout::{self, Epilogue, Rows},
    memory::address,
};
use crate::{HiddenStates, Matrix, Norm};

/// The matrix instruction has this many columns.
const MOST_TOKENS: usize = 8;
const MOST_COLUMNS: usize = 20480;
/// Of one row. The scales and biases of a block's rows must fit in shared memory.
const MOST_AFFINE_BYTES: usize = 2560;
const WARPS_PER_MULTIPROCESSOR: usize = 32;

#[derive(Clone, Copy)]
pub enum Inputs<'a> {
    /// With an RMS norm, or none.
    HiddenStates(&'a HiddenStates, Option<&'a Norm>),
    /// Each row goes through the next `top_k` of these experts.
    Assignments { x: &'a HiddenStates, experts: &'a Array, top_k: usize },
}

impl Cuda {
    /// Every block copies all the inputs to shared memory, so with more tokens that costs more than reading its
    /// weights.
    pub(super) fn can_fuse(&self, matrix: &Matrix, x: &HiddenStates, tokens: usize) -> bool {
        let most_inputs = if bits(matrix) == 0 { 32768 } else { 24576 };
        let fits =
            tokens <= MOST_TOKENS && matrix.columns() <= MOST_COLUMNS && tokens * matrix.columns() <= most_inputs;
        let affine_bytes: usize = matrix.arrays()[1..].iter().map(|array| array.dim(-1) * array.dtype().size()).sum();
        fits && affine_bytes <= MOST_AFFINE_BYTES && self.suits_tensor_cores(matrix, Rows::of(x))
    }

    /// With a launch for each part. A gated layer must have only one.
    pub(super) fn fused_linear(&self, parts: &[Matrix], inputs: Inputs<'_>, epilogue: Epilogue) {
        let outputs = parts.iter().map(Matrix::rows).sum::<usize>() / if epilogue.is_gated() { 2 } else { 1 };
        let mut first = 0;
        for part in parts {
            self.fused_part(part, first..outputs, inputs, epilogue);
            first += part.rows();
        }
    }

    /// `outputs` goes from the part's first to the end of the layer's.
    fn fused_part(&self, matrix: &Matrix, outputs: Range<usize>, inputs: Inputs<'_>, epilogue: Epilogue) {
        let (x, tokens, norm, experts, top_k) = match inputs {
            Inputs::HiddenStates(x, norm) => (x, x.count(), norm, None, 1),
            Inputs::Assignments { x, experts, top_k } => (x, 1, None, Some(experts), top_k),
        };
        let rows = matrix.rows();
        let columns = matrix.columns();
        let is_dense = bits(matrix) == 0;
        let step = if is_dense { 32 } else { 128 };
        let steps = columns.div_ceil(step);
        // The choice of kernel must not depend on the batch, or a request would wait for the compiler.
        let usual_rows = rows * matrix.count().min(8);
        // With short rows, a block takes twice as many so that it has enough work.
        let tiles = if !is_dense && columns <= 2048 && usual_rows >= 12288 { 2 } else { 1 };
        let wanted_warps = (WARPS_PER_MULTIPROCESSOR * self.gpu.multiprocessors * 16 * tiles).div_ceil(usual_rows);
        let rounds = steps.div_ceil(wanted_warps.clamp(4, 8));
        let warps = steps.div_ceil(rounds).max(columns.div_ceil(2048));
        let depth = if is_dense { 16 } else { 4 / tiles };

        let shape = [("HEIGHT", rows), ("COLUMNS", columns), ("WARPS", warps), ("TILES", tiles), ("DEPTH", depth)];
        let flags = [("GATED", epilogue.is_gated()), ("NORMED", norm.is_some()), ("EXPERTS", experts.is_some())];
        let place = [("FIRST_OUTPUT", outputs.start), ("OUTPUTS", outputs.end)];
        let constants = shape.into_iter().chain(place).chain(flags.map(|(name, flag)| (name, flag.into())));
        let module =
            constants.fold(for_format("fused_linear.cu", matrix), |module, (name, value)| module.with(name, value));
        let module = epilogue.specialize(module);
        let grid = [rows.div_ceil(16 * tiles), experts.map_or(1, Array::size), 1];
        let input_pitch = 2 * columns.next_multiple_of(warps * step).next_multiple_of(64) + 64;
        let launch =
            self.kernels.get(&module, c"fused_linear").over(grid, 32 * warps).shared_bytes(tokens * input_pitch);

        let (norm_weight, eps) = norm.map_or((0, 0.0), |norm| (address(&norm.weight), norm.eps));
        let launch =
            launch.with(layout::Matrix::of(matrix)).with(Rows::of(x)).with_int(tokens).with(norm_weight).with(eps);
        let launch = launch.with(epilogue).with(experts.map_or(0, address)).with_int(top_k);
        // SAFETY: the kernel is compiled for this matrix, and `can_fuse` has checked the sizes and alignment of the
        // inputs.
        unsafe { self.launch(launch) };
    }
}
