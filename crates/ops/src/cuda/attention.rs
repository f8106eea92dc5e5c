//! `attend`: on tensor cores where the shape allows, with one kernel for decode and one for prefill.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Dtype;

use super::{
    device::Cuda,
    kernels::Module,
    layout::{self, Rows},
    memory::address,
};
use crate::{Attention, Batch, HiddenStates, Projections};

/// `Attention` in `cpp/cuda/attention.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AttentionLayout {
    /// Queries, keys, values and the gate.
    inputs: [Rows; 4],
    out: Rows,
    norms: [layout::Norm; 2],
    rope: layout::Rope,
    heads: u32,
    kv_heads: u32,
    causal: u32,
    window: u32,
    norm_after_rope: u32,
    scaling_period: u32,
    scaling_beta: f32,
    clip: f32,
    scale: f32,
    padding: u32,
}

impl AttentionLayout {
    fn of(spec: &Attention, inputs: &[Option<HiddenStates>; 4], out: &HiddenStates) -> Self {
        let int = |value: usize| value.min(i32::MAX as usize) as u32;
        Self {
            inputs: inputs.each_ref().map(Rows::optional),
            out: Rows::of(out),
            norms: [&spec.query_norm, &spec.key_norm]
                .map(|norm| norm.as_ref().map(layout::Norm::of).unwrap_or_default()),
            rope: spec.rope.as_deref().map(layout::Rope::of).unwrap_or_default(),
            heads: int(spec.heads),
            kv_heads: int(spec.kv_heads),
            causal: spec.causal.into(),
            window: int(spec.window.unwrap_or(usize::MAX)),
            norm_after_rope: spec.norm_after_rope.into(),
            scaling_period: spec.query_scaling.map_or(0, |scaling| int(scaling.period)),
            scaling_beta: spec.query_scaling.map_or(0.0, |scaling| scaling.beta),
            clip: spec.clip.unwrap_or(f32::INFINITY),
            scale: spec.scale * LOG2_E,
            padding: 0,
        }
    }
}

/// A tensor-core kernel with its dynamic shared memory, which `cpp/cuda/attention_tiles.cuh` lays out.
struct Tiled {
    module: Module,
    shared_bytes: usize,
    slices: usize,
}

fn for_heads(file: &'static str, spec: &Attention) -> Module {
    Module::new(file).with("KEY_DIM", spec.key_dim).with("VALUE_DIM", spec.value_dim).with("LATENT", spec.latent.into())
}

impl Cuda {
    pub(super) fn run_attend(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        batch: &Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let tokens = batch.token_count();
        let sequences = batch.sequences.len();
        let table = self.table.get();
        let inputs = [Some(inputs.queries), Some(inputs.keys), inputs.values, inputs.gate]
            .map(|x| x.map(|x| self.own_tokens(x)));
        let out = self.output(tokens, spec.heads * spec.value_dim, self.dtype);
        let layout = AttentionLayout::of(spec, &inputs, &out);
        let step = table.at_layer(layer);

        let group = spec.heads / spec.kv_heads;
        let plain = for_heads("attention_plain.cu", spec);
        let decode = self.tiled("attention_decode.cu", spec, 16, 4 * (1 + group.min(16)) * spec.key_dim);
        let prefill = self.tiled("attention_prefill.cu", spec, 64, 0);
        [&decode, &prefill].into_iter().flatten().for_each(|tiled| self.kernels.prepare(&tiled.module));
        self.kernels.prepare(&plain);
        if self.dtype != Dtype::F32 && (decode.is_none() || prefill.is_none()) {
            self.note_fallback(format!("attention over keys of {} and values of {}", spec.key_dim, spec.value_dim));
        }

        if tokens > sequences || decode.is_none() {
            let rotated_queries = self.output(tokens, spec.heads * spec.key_dim, self.dtype);
            let launch = self.kernels.get(&plain, c"rope_and_cache").over([tokens, 1, 1], 256);
            let launch = launch.with(layout).with(step).with_int(decode.is_some()).with(Rows::of(&rotated_queries));
            // SAFETY: `Ops::attend` has checked the inputs, and that each KV cache has room. `rotated_queries` has a
            // row for each token.
            unsafe { self.launch(launch) };
            let launch = match prefill {
                Some(Tiled { module, shared_bytes, slices }) => self
                    .kernels
                    .get(&module, c"prefill_attention")
                    .over([spec.heads * slices, table.spans, 1], 128)
                    .shared_bytes(shared_bytes),
                None => self.kernels.get(&plain, c"plain_attention").over([tokens, spec.heads, 1], 256),
            };
            let launch = launch.with(layout).with(step).with_int(decode.is_some()).with(Rows::of(&rotated_queries));
            // SAFETY: as above.
            unsafe { self.launch(launch) };
        }

        let decodes = batch.sequences.iter().filter(|sequence| sequence.rows.len() == 1).count();
        if let Some(Tiled { module, shared_bytes, slices }) = decode.filter(|_| decodes > 0) {
            let blocks = spec.kv_heads * group.div_ceil(16) * slices;
            let splits = (2 * self.gpu.multiprocessors / (blocks * decodes)).clamp(1, 32);
            let partials = self.scratch(&[sequences, spec.heads, splits, spec.value_dim + 2], Dtype::F32);
            let launch = self.kernels.get(&module, c"decode_attention").over([splits, blocks, sequences], 128);
            let launch = launch.shared_bytes(shared_bytes).with(layout).with(step).with(address(&partials));
            // SAFETY: as above, and `partials` has a result for each split of each head.
            unsafe { self.launch(launch) };
            if splits > 1 {
                let launch = self.kernels.get(&module, c"merge_splits");
                let launch = launch.over([spec.value_dim.div_ceil(128), spec.heads, sequences], 128);
                let launch = launch.with(layout).with(step).with(address(&partials)).with_int(splits);
                // SAFETY: the launch before has filled `partials` for this many splits.
                unsafe { self.launch(launch) };
            }
        }
        out
    }

    /// None for heads that do not suit tensor cores, or whose tiles do not fit this GPU.
    fn tiled(&self, file: &'static str, spec: &Attention, query_rows: usize, extra_bytes: usize) -> Option<Tiled> {
        let Attention { key_dim, value_dim, latent, .. } = *spec;
        let slice = value_dim.min(256);
        let is_regular =
            key_dim.is_multiple_of(8) && slice.is_multiple_of(8) && value_dim.is_multiple_of(slice) && slice <= key_dim;
        if self.dtype == Dtype::F32 || !is_regular {
            return None;
        }
        let row_bytes = |dim: usize| 2 * (dim.next_multiple_of(16) + 8);
        let tile_bytes = 64 * (row_bytes(key_dim) + if latent { 0 } else { row_bytes(slice) });
        let bytes = |stages: usize| query_rows * row_bytes(key_dim) + stages * tile_bytes + extra_bytes;
        // The tiles' memory also gathers the warps' sums, and the kernels declare a few kilobytes of their own.
        let fits =
            |&stages: &usize| stages * tile_bytes >= 256 * (slice + 2) && bytes(stages) + 8192 <= self.gpu.shared_bytes;
        let stages = [2, 1].into_iter().find(fits)?;
        let module = for_heads(file, spec).with("SLICE", slice).with("STAGES", stages);
        Some(Tiled { module, shared_bytes: bytes(stages), slices: value_dim / slice })
    }
}
