//! Choosing the attention kernels for a shape of head, with the shared memory that each lays out.

use tailrace_mlx::Dtype;

use crate::{
    Attention, Norm,
    cuda::{device::Cuda, kernels::Module, memory::address},
};

/// What the kernels declare of their own, at most.
const STATIC_SHARED_BYTES: usize = 8192;

/// A tensor-core kernel.
pub struct Tiled {
    pub module: Module,
    pub shared_bytes: usize,
    pub threads: usize,
    /// The most that a block takes.
    pub queries: usize,
    /// How many blocks share all the heads of a token.
    pub blocks: usize,
}

pub struct Modules {
    pub plain: Module,
    /// The one that has `rope_and_cache`.
    pub rope: Module,
    pub merge: Module,
    /// These are None for heads that do not suit tensor cores, or whose tiles do not fit this GPU. There is no
    /// `prefill` without `decode`.
    pub decode: Option<Tiled>,
    pub prefill: Option<Tiled>,
}

impl Cuda {
    /// Starts compiling them all, so that no later batch waits for one. `kv_bits` is zero for floats.
    pub(super) fn attention_modules(&self, spec: &Attention, kv_bits: usize, inputs_are_aligned: bool) -> Modules {
        let module = |file| {
            let module = Module::new(file).with("KEY_DIM", spec.key_dim).with("VALUE_DIM", spec.value_dim);
            module.with("LATENT", spec.latent.into()).with("KV_BITS", kv_bits)
        };
        // Levels are loaded through registers, so a second tile of them would only crowd out other blocks.
        let stages = if kv_bits == 0 { [2, 1] } else { [1, 2] };
        let raw_heads = 4 * (1 + (spec.heads / spec.kv_heads).min(16)) * spec.key_dim;
        let decode = self.tiled(module("attention_decode.cu"), spec, stages, 16, raw_heads);
        let prefill = decode.as_ref().and_then(|_| {
            let on_hopper = self.on_hopper(module("attention_hopper.cu"), spec);
            on_hopper.or_else(|| self.tiled(module("attention_prefill.cu"), spec, stages, 64, 0))
        });
        let is_usual = inputs_are_aligned && self.dtype != Dtype::F32 && has_usual_heads(spec);
        let rope = module(if is_usual { "attention_rope.cu" } else { "attention_plain.cu" });
        let modules =
            Modules { plain: module("attention_plain.cu"), rope, merge: module("attention_merge.cu"), decode, prefill };
        self.kernels.prepare(&modules.rope);
        if modules.prefill.is_none() {
            self.kernels.prepare(&modules.plain);
        }
        for tiled in modules.decode.iter().chain(&modules.prefill) {
            self.kernels.prepare(&tiled.module);
            self.kernels.prepare(&modules.merge);
        }
        modules
    }

    /// As `cpp/cuda/attention_tiles.cuh` lays it out, with the first number of `stages` that fits.
    fn tiled(
        &self,
        module: Module,
        spec: &Attention,
        stages: [usize; 2],
        queries: usize,
        extra_bytes: usize,
    ) -> Option<Tiled> {
        let Attention { key_dim, value_dim, latent, .. } = *spec;
        let slice = value_dim.min(256);
        let is_regular =
            key_dim.is_multiple_of(8) && slice.is_multiple_of(8) && value_dim.is_multiple_of(slice) && slice <= key_dim;
        if self.dtype == Dtype::F32 || !is_regular || spec.scale <= 0.0 {
            return None;
        }
        let row_bytes = |dim: usize| 2 * (dim.next_multiple_of(16) + 8);
        let tile_bytes = 64 * (row_bytes(key_dim) + if latent { 0 } else { row_bytes(slice) });
        let bytes = |stages: usize| queries * row_bytes(key_dim) + stages * tile_bytes + extra_bytes;
        // The tiles' memory also gathers the warps' sums.
        let fits = |&stages: &usize| {
            stages * tile_bytes >= 256 * (slice + 2) && bytes(stages) + STATIC_SHARED_BYTES <= self.gpu.shared_bytes
        };
        let stages = stages.into_iter().find(fits)?;
        Some(Tiled {
            module: module.with("SLICE", slice).with("STAGES", stages),
            shared_bytes: bytes(stages),
            threads: 128,
            queries,
            blocks: blocks_for(spec, queries) * (value_dim / slice),
        })
    }

    /// As `cpp/cuda/attention_hopper.cu` lays it out.
    fn on_hopper(&self, module: Module, spec: &Attention) -> Option<Tiled> {
        const QUERIES: usize = 128;
        const STAGES: usize = 2;
        let dim = spec.key_dim;
        let suits = self.gpu.is_hopper() && has_usual_width(spec);
        let tile_entries = if dim == 256 { 64 } else { 128 };
        suits.then(|| Tiled {
            module: module.with("SLICE", dim),
            shared_bytes: 2 * dim * (QUERIES + 2 * STAGES * tile_entries) + 1024,
            threads: 384,
            queries: QUERIES,
            blocks: blocks_for(spec, QUERIES),
        })
    }
}

fn has_usual_width(spec: &Attention) -> bool {
    !spec.latent && spec.value_dim == spec.key_dim && [64, 128, 256].contains(&spec.key_dim)
}

/// What `cpp/cuda/attention_rope.cu` asks for.
fn has_usual_heads(spec: &Attention) -> bool {
    let is_usual = |norm: &Norm| {
        let is_rms = !norm.centered && norm.bias.is_none() && norm.span == spec.key_dim;
        is_rms && !spec.norm_after_rope && address(&norm.weight).is_multiple_of(16)
    };
    has_usual_width(spec)
        && spec.clip.is_none()
        && spec.query_norm.iter().chain(&spec.key_norm).all(is_usual)
        && spec
            .rope
            .as_ref()
            .is_none_or(|it| !it.interleaved && it.first.is_multiple_of(8) && it.pairs().is_multiple_of(8))
}

fn blocks_for(spec: &Attention, queries: usize) -> usize {
    spec.kv_heads * (spec.heads / spec.kv_heads).div_ceil(queries)
}
