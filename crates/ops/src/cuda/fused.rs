//! The one kernel that does a whole `linear`, or one projection of the experts, for a few tokens.

use std::ops::Range;

use tailrace_mlx::{Array, Dtype};

use super::{
    device::Cuda,
    format::for_format,
    fused_tiling::{MOST_TOKENS, Problem, Tiling},
    layout::{self, Epilogue, Rows},
    memory::{address, optional_address},
};
use crate::{Fused, HiddenStates, Linear, Matrix, Norm};

#[derive(Clone, Copy)]
pub enum Inputs<'a> {
    /// With an RMS norm, or none.
    HiddenStates(&'a HiddenStates, Option<&'a Norm>),
    /// With an RMS norm, whose results also go to the whole array `normed`.
    Kept { x: &'a HiddenStates, norm: &'a Norm, normed: &'a HiddenStates },
    /// Each row goes through the next `top_k` of these experts. `is_second` says that the projection before this one
    /// has been through this kernel with the same experts.
    Assignments { x: &'a HiddenStates, experts: &'a Array, top_k: usize, is_second: bool },
}

/// The only kind of norm that the fast kernels do on the way.
pub fn is_aligned_rms(norm: &Norm) -> bool {
    !norm.centered && norm.bias.is_none() && address(&norm.weight).is_multiple_of(16)
}

impl Cuda {
    pub(super) fn can_fuse(&self, matrix: &Matrix, x: &HiddenStates, tokens: usize) -> bool {
        Problem::new(self.gpu, matrix).suits(tokens, self.rounds_activations.get())
            && self.suits_tensor_cores(matrix, Rows::of(x))
    }

    /// See [`crate::Ops::norm_and_logits`]. None unless one kernel can do both.
    pub(super) fn fused_norm_and_logits(
        &self,
        x: &HiddenStates,
        norm: &Norm,
        linear: &Linear,
    ) -> Option<[HiddenStates; 2]> {
        let [matrix] = &linear.parts[..] else { return None };
        let x = self.own_tokens(x);
        let is_plain = self.dtype == Dtype::Bf16 && is_aligned_rms(norm) && linear.lora.is_empty();
        if !is_plain || x.count() == 0 || !self.can_fuse(matrix, &x, x.count()) {
            return None;
        }
        let normed = self.output(x.count(), x.width(), self.dtype);
        let logits = self.output(x.count(), matrix.rows(), Dtype::F32);
        let epilogue =
            Epilogue::of(&Fused { f32_output: true, ..Fused::default() }, optional_address(&linear.bias), &logits);
        self.fused_linear(&linear.parts, Inputs::Kept { x: &x, norm, normed: &normed }, epilogue);
        Some([normed, logits])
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
            Inputs::Kept { x, norm, .. } => (x, x.count(), Some(norm), None, 1),
            Inputs::Assignments { x, experts, top_k, .. } => (x, 1, None, Some(experts), top_k),
        };
        let normed = if let Inputs::Kept { normed, .. } = inputs { Rows::of(normed).data } else { 0 };
        let rows = matrix.rows();
        let columns = matrix.columns();
        let problem = Problem::new(self.gpu, matrix);
        let shape = [("HEIGHT", rows), ("COLUMNS", columns), ("FIRST_OUTPUT", outputs.start), ("OUTPUTS", outputs.end)];
        let flags = [
            ("GATED", epilogue.is_gated()),
            ("NORMED", norm.is_some()),
            ("KEEPS_NORMED", normed != 0),
            ("EXPERTS", experts.is_some()),
            ("KNOWS_EXPERTS", matches!(inputs, Inputs::Assignments { is_second: true, .. })),
        ];
        let constants = shape.into_iter().chain(flags.map(|(name, flag)| (name, flag.into())));
        let module =
            constants.fold(for_format("fused_linear.cu", matrix), |module, (name, value)| module.with(name, value));
        let module = epilogue.specialize(module);
        // Compiles what other batch sizes will need, so that no request waits for it.
        if experts.is_none() && self.formats.borrow_mut().insert(module.clone()) {
            for tokens in [1, MOST_TOKENS] {
                self.kernels.prepare(&problem.tiling(tokens).define(module.clone()));
            }
        }
        let tiling @ Tiling { tiles, warps, .. } = problem.tiling(tokens);
        let module = tiling.define(module);
        let grid = [rows.div_ceil(16 * tiles), experts.map_or(1, Array::size), 1];
        let input_pitch = 2 * columns.next_multiple_of(warps * problem.step()).next_multiple_of(64) + 64;
        let launch =
            self.kernels.get(&module, c"fused_linear").over(grid, 32 * warps).shared_bytes(tokens * input_pitch);

        let (norm_weight, eps) = norm.map_or((0, 0.0), |norm| (address(&norm.weight), norm.eps));
        let launch =
            launch.with(layout::Matrix::of(matrix)).with(Rows::of(x)).with_int(tokens).with(norm_weight).with(eps);
        let launch = launch.with(epilogue).with(experts.map_or(0, address)).with_int(top_k).with(normed);
        // SAFETY: the kernel is compiled for this matrix, and `can_fuse` has checked the sizes and alignment of the
        // inputs.
        unsafe { self.launch(launch) };
    }
}
