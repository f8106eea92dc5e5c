//! `attend_cacheless`, in one launch.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Dtype;

use super::{
    features::Features,
    tiling::{Heads, row_bytes},
};
use crate::{
    CachelessAttention, HiddenStates,
    cuda::{device::Cuda, layout::Rows, memory::optional_address, table::SPAN_TOKENS},
};

/// Three tiles of such heads fit in any GPU's shared memory.
const WIDEST_ON_TENSOR_CORES: usize = 128;

/// `Cacheless` in `cpp/cuda/attention_cacheless.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CachelessLayout {
    inputs: [Rows; 3],
    out: Rows,
    relative_bias: u64,
    reach: u32,
    scale: f32,
}

impl Cuda {
    pub(in crate::cuda) fn run_attend_cacheless(
        &self,
        inputs: [&HiddenStates; 3],
        spec: &CachelessAttention,
    ) -> HiddenStates {
        let inputs = inputs.map(|x| self.own_tokens(x));
        let out = self.output(inputs[0].count(), inputs[0].width(), self.dtype);
        let layout = CachelessLayout {
            inputs: inputs.each_ref().map(Rows::of),
            out: Rows::of(&out),
            relative_bias: optional_address(&spec.relative_bias),
            reach: spec.relative_bias.as_ref().map_or(0, |bias| bias.dim(1) as u32 / 2),
            scale: spec.scale,
        };
        let dim = out.width() / spec.heads;
        let is_aligned = dim.is_multiple_of(8) && layout.inputs.iter().all(Rows::are_aligned);
        let suits = is_aligned && dim <= WIDEST_ON_TENSOR_CORES && spec.scale > 0.0;
        if self.dtype != Dtype::F32 && !suits {
            self.note_fallback(format!("an encoder's attention with heads of {dim}"));
        }
        let on_tensor_cores = self.dtype != Dtype::F32 && suits;
        let features = Features::default();
        let heads =
            Heads { key_dim: dim, value_dim: dim, latent: false, group: 1, kv_bits: 0, features, are_usual: false };
        let module = heads.module("attention_cacheless.cu").with("SLICE", dim).with("STAGES", 1);
        let kernel = self.kernels.get(&module.with("TENSOR_CORES", on_tensor_cores.into()), c"cacheless_attention");
        let table = self.table.get();
        let launch = match on_tensor_cores {
            true => kernel.over([table.spans, spec.heads, 1], 128).shared_bytes(3 * SPAN_TOKENS * row_bytes(dim)),
            false => kernel.over([out.count(), spec.heads, 1], 32),
        };
        // SAFETY: `Ops` has checked that each input has a row for each token of the step, and the shape of the bias.
        unsafe { self.launch(launch.with(layout).with(table.step())) };
        out
    }
}
