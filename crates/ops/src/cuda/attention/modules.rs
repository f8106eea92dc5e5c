//! The attention kernels of one layer.

use tailrace_mlx::Dtype;

use super::tiling::{Heads, Limits, Tiled};
use crate::{
    Attention, Norm,
    cuda::{device::Cuda, fused::is_aligned_rms, kernels::Module},
};

pub struct Modules {
    pub plain: Module,
    /// The one that has `rope_and_cache`.
    pub rope: Module,
    pub merge: Module,
    /// These are None for heads that do not suit tensor cores, or whose tiles do not fit this GPU. There is no
    /// `prefill` without `decode`.
    pub decode: Option<Tiled>,
    pub prefill: Option<Tiled>,
    /// In place of `prefill`, for a small ragged graph.
    pub verify: Option<Tiled>,
    /// In place of `decode`, for a grid that only it can run in one wave.
    pub lean_decode: Option<Tiled>,
}

impl Cuda {
    /// Starts compiling all that a step outside a graph may need, so that none waits. `kv_bits` is zero for floats.
    pub(super) fn attention_modules(&self, spec: &Attention, kv_bits: usize, inputs_are_aligned: bool) -> Modules {
        let heads = Heads::of(spec, kv_bits);
        let are_usual =
            inputs_are_aligned && self.dtype != Dtype::F32 && heads.has_usual_width() && has_usual_heads(spec);
        let heads = Heads { are_usual, ..heads };
        let limits = self.attention_limits();
        let decode = heads.decode(limits).filter(|_| self.allows_tensor_cores(spec));
        let prefill = decode.as_ref().and_then(|_| heads.prefill(limits));
        let modules = Modules {
            plain: heads.module("attention_plain.cu"),
            rope: heads.module(if are_usual { "attention_rope.cu" } else { "attention_plain.cu" }),
            merge: heads.module("attention_merge.cu"),
            lean_decode: decode.as_ref().and_then(|_| heads.lean_decode(limits)),
            verify: prefill.as_ref().and_then(|_| heads.verify(limits)),
            decode,
            prefill,
        };
        self.kernels.prepare(&modules.rope);
        if modules.prefill.is_none() {
            self.kernels.prepare(&modules.plain);
        }
        for tiled in modules.decode.iter().chain(&modules.prefill).chain(&modules.lean_decode) {
            self.kernels.prepare(&tiled.module);
            self.kernels.prepare(&modules.merge);
        }
        modules
    }

    pub(super) fn attention_limits(&self) -> Limits {
        Limits { shared_bytes: self.gpu.shared_bytes, is_hopper: self.gpu.is_hopper() }
    }

    pub(super) fn allows_tensor_cores(&self, spec: &Attention) -> bool {
        self.dtype != Dtype::F32 && spec.scale > 0.0
    }
}

/// What `cpp/cuda/usual_heads.cuh` asks for, beside a usual width.
fn has_usual_heads(spec: &Attention) -> bool {
    let is_usual = |norm: &Norm| is_aligned_rms(norm) && norm.span == spec.key_dim && !spec.norm_after_rope;
    spec.clip.is_none()
        && spec.query_norm.iter().chain(&spec.key_norm).all(is_usual)
        && spec
            .rope
            .as_ref()
            .is_none_or(|it| !it.interleaved && it.first.is_multiple_of(8) && it.pairs().is_multiple_of(8))
}
