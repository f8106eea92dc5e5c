//! The one kernel that does a whole `linear`, or one projection of the experts, for a few tokens.

use std::ops::Range;

use bytemuck::Zeroable;
use tailrace_mlx::{Array, Dtype};

use super::{
    device::Cuda,
    format::{Format, for_format},
    fused_tiling::Problem,
    kernels::Module,
    layout::{self, Epilogue, Rows},
    lora::{LoraLayout, Shrunk},
    memory::{address, optional_address},
};
use crate::{Fused, HiddenStates, Linear, Matrix, Norm};

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub x: &'a HiddenStates,
    /// An RMS norm.
    pub norm: Option<&'a Norm>,
    pub extra: Extra<'a>,
}

#[derive(Clone, Copy)]
pub enum Extra<'a> {
    None,
    /// The results of the norm also go to this whole array.
    Normed(&'a HiddenStates),
    /// The inputs have been through their adapters' A matrices, with the same norm.
    Adapters(&'a Shrunk<'a>),
    /// Each row goes through the next `top_k` of these experts. `is_second` says that the projection before this one
    /// has been through this kernel with the same experts.
    Experts {
        experts: &'a Array,
        top_k: usize,
        is_second: bool,
    },
}

/// The only kind of norm that the fast kernels do on the way.
pub fn is_aligned_rms(norm: &Norm) -> bool {
    !norm.centered && norm.bias.is_none() && address(&norm.weight).is_multiple_of(16)
}

impl Cuda {
    pub(super) fn can_fuse(&self, parts: &[Matrix], inputs: Inputs<'_>, is_gated: bool) -> bool {
        // GGUF often gives the values more bits than the queries and keys that they are joined to.
        let by_part = !is_gated && parts.iter().any(|part| !Format::of(part).is_paired());
        let suits =
            |part| self.problem(part, inputs).tiling().is_some() && self.suits_tensor_cores(part, Rows::of(inputs.x));
        (parts.len() == 1 || by_part) && parts.iter().all(suits)
    }

    /// See [`crate::Ops::norm_and_logits`]. None unless one kernel can do both.
    pub(super) fn fused_norm_and_logits(
        &self,
        x: &HiddenStates,
        norm: &Norm,
        linear: &Linear,
    ) -> Option<[HiddenStates; 2]> {
        let x = self.own_tokens(x);
        let inputs = Inputs { x: &x, norm: Some(norm), extra: Extra::None };
        let is_plain = self.dtype == Dtype::Bf16 && is_aligned_rms(norm) && linear.lora.is_empty();
        if !is_plain || x.count() == 0 || linear.parts.len() > 1 || !self.can_fuse(&linear.parts, inputs, false) {
            return None;
        }
        let normed = self.output(x.count(), x.width(), self.dtype);
        let logits = self.output(x.count(), linear.outputs(), Dtype::F32);
        let epilogue =
            Epilogue::of(&Fused { f32_output: true, ..Fused::default() }, optional_address(&linear.bias), &logits);
        self.fused_linear(&linear.parts, Inputs { extra: Extra::Normed(&normed), ..inputs }, epilogue);
        Some([normed, logits])
    }

    /// With a launch for each part.
    pub(super) fn fused_linear(&self, parts: &[Matrix], inputs: Inputs<'_>, epilogue: Epilogue) {
        let outputs = parts.iter().map(Matrix::rows).sum::<usize>() / if epilogue.is_gated() { 2 } else { 1 };
        let mut first = 0;
        for part in parts {
            self.fused_part(part, first..outputs, inputs, epilogue);
            first += part.rows();
        }
    }

    fn problem(&self, matrix: &Matrix, inputs: Inputs<'_>) -> Problem {
        let (tokens, assignments, ranks) = match inputs.extra {
            Extra::None | Extra::Normed(_) => (inputs.x.count(), 0, 0),
            Extra::Adapters(shrunk) => (inputs.x.count(), 0, shrunk.ranks.next_multiple_of(4)),
            Extra::Experts { experts, .. } => (experts.dim(0), experts.size(), 0),
        };
        Problem {
            gpu: self.gpu,
            format: Format::of(matrix),
            is_bf16: self.dtype == Dtype::Bf16,
            rows: matrix.rows(),
            columns: matrix.columns(),
            affine_bytes: matrix.arrays()[1..].iter().map(|array| array.dim(-1) * array.dtype().size()).sum(),
            is_normed: inputs.norm.is_some(),
            tokens,
            assignments,
            ranks,
        }
    }

    /// `outputs` goes from the part's first to the end of the layer's.
    fn fused_part(&self, matrix: &Matrix, outputs: Range<usize>, inputs: Inputs<'_>, epilogue: Epilogue) {
        let Inputs { x, norm, extra } = inputs;
        let problem = self.problem(matrix, inputs);
        let constants = [
            ("HEIGHT", problem.rows),
            ("COLUMNS", problem.columns),
            ("FIRST_OUTPUT", outputs.start),
            ("OUTPUTS", outputs.end),
            ("RANKS", problem.ranks),
            ("GATED", epilogue.is_gated().into()),
            ("NORMED", norm.is_some().into()),
            ("KEEPS_NORMED", matches!(extra, Extra::Normed(_)).into()),
            ("EXPERTS", matches!(extra, Extra::Experts { .. }).into()),
            ("KNOWS_EXPERTS", matches!(extra, Extra::Experts { is_second: true, .. }).into()),
        ];
        let module = epilogue.specialize(for_format("fused_linear.cu", matrix));
        let module = constants.into_iter().fold(module, |module, (name, value)| module.with(name, value));
        self.prepare_other_tilings(&module, problem);

        let tiling = problem.tiling().expect("`can_fuse` has found one");
        let grid = [problem.rows.div_ceil(16 * tiling.tiles), problem.assignments.max(1), 1];
        let launch = self.kernels.get(&tiling.define(module), c"fused_linear").over(grid, tiling.threads());
        let (norm_weight, eps) = norm.map_or((0, 0.0), |norm| (address(&norm.weight), norm.eps));
        let (experts, top_k) =
            if let Extra::Experts { experts, top_k, .. } = extra { (address(experts), top_k) } else { (0, 1) };
        let normed = if let Extra::Normed(normed) = extra { Rows::of(normed).data } else { 0 };
        let lora = if let Extra::Adapters(shrunk) = extra { shrunk.layout } else { LoraLayout::zeroed() };
        let launch = launch.shared_bytes(problem.shared_bytes(tiling)).with(layout::Matrix::of(matrix));
        let launch = launch.with(Rows::of(x)).with_int(x.count() * top_k).with(norm_weight).with(eps).with(epilogue);
        // SAFETY: the kernel is compiled for this matrix, and `can_fuse` has checked the sizes and alignment of the
        // inputs.
        unsafe { self.launch(launch.with(experts).with_int(top_k).with(normed).with(lora)) };
    }

    /// Compiles what other batch sizes will need, so that no request waits for it.
    fn prepare_other_tilings(&self, module: &Module, problem: Problem) {
        if self.formats.borrow_mut().insert(module.clone()) {
            let top_k = problem.assignments / problem.tokens;
            let tiling = |tokens| Problem { tokens, assignments: tokens * top_k, ..problem }.tiling();
            let tilings = (1..=problem.token_counts().last().unwrap_or(0)).filter_map(tiling);
            tilings.for_each(|tiling| self.kernels.prepare(&tiling.define(module.clone())));
        }
    }
}
