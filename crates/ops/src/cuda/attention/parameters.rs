//! What every attention kernel is told about the op.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Array;
use tailrace_types::LayerGroup;

use crate::{
    Attention, HiddenStates,
    cache::KvLayer,
    cuda::{
        layout::{self, Entries, Rows},
        memory::optional_address,
    },
};

/// `Attention` in `cpp/cuda/attention.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionLayout {
    /// Queries, keys, values and the gate.
    inputs: [Rows; 4],
    out: Rows,
    rotated_queries: Rows,
    /// Keys and values.
    cached: [Entries; 2],
    pool_rows: usize,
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
    is_sliding: u32,
    sinks: u64,
    visible_by_row: u64,
    short_frequencies: u64,
    short_scale: f32,
    scaling_offset: i32,
    selection: SelectionLayout,
}

/// `Selection` in `cpp/cuda/selection.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SelectionLayout {
    pub rows: u64,
    pub group: u32,
    pub top_k: u32,
}

impl AttentionLayout {
    pub fn of(
        spec: &Attention,
        cache: &KvLayer,
        inputs: &[Option<HiddenStates>; 4],
        out: &HiddenStates,
        rotated_queries: &HiddenStates,
    ) -> Self {
        let int = |value: usize| value.min(i32::MAX as usize) as u32;
        Self {
            inputs: inputs.each_ref().map(Rows::optional),
            out: Rows::of(out),
            rotated_queries: Rows::of(rotated_queries),
            cached: [&cache.keys, cache.values.as_ref().unwrap_or(&cache.keys)].map(layout::entries),
            pool_rows: cache.keys.arrays()[0].dim(2),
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
            is_sliding: (cache.group == LayerGroup::Sliding).into(),
            sinks: optional_address(&spec.sinks),
            visible_by_row: 0,
            short_frequencies: spec.rope.as_ref().map_or(0, |rope| optional_address(&rope.short_frequencies)),
            short_scale: spec.rope.as_ref().map_or(1.0, |rope| rope.short_scale),
            scaling_offset: spec.query_scaling.map_or(0, |scaling| scaling.offset),
            selection: SelectionLayout::zeroed(),
        }
    }

    pub fn seeing(self, visible_by_row: &Option<Array>) -> Self {
        Self { visible_by_row: optional_address(visible_by_row), ..self }
    }

    pub fn selecting(self, selection: SelectionLayout) -> Self {
        Self { selection, ..self }
    }
}
