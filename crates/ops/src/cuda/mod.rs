//! The ops as CUDA kernels of our own, from `cpp/cuda`.
//!
//! They launch straight onto MLX's stream, with no graph node in between, and their results are MLX arrays over this
//! back end's memory. A step that decodes or verifies drafts is captured once for its size, and replayed as a graph.

#![allow(unsafe_code)]

mod attention;
mod blas;
mod block_tables;
mod captured;
mod compiler;
mod device;
pub mod driver;
mod experts;
mod format;
mod fp8;
mod fused;
mod fused_tiling;
mod gpu;
mod graph;
mod hopper_matmul;
mod kernels;
mod kv_rows;
mod launch;
mod layout;
mod libraries;
mod linear;
mod lora;
mod matmul;
mod memory;
mod pinned;
mod pointwise;
mod recurrent;
mod rows;
mod sampling;
mod step;
mod table;
mod transfer;

use std::ops::Range;

pub(crate) use device::Cuda;
use tailrace_mlx::{Array, Dtype, device::Memory};

use crate::{
    AroundNorm, Attention, Batch, CachelessAttention, Conv, Download, Experts, Fused, GatedDelta, GraphKind,
    HiddenStates, Indexer, Linear, Matrix, Norm, Pointwise, Projections, Rope, Router, Routing, SamplingParams,
    SelectiveScan, Ssm, Storage, Streams, Waves, backend::Backend, store::Store,
};

impl Store for Cuda {
    fn activation_dtype(&self) -> Dtype {
        self.dtype
    }

    fn zeros(&self, shape: &[usize], dtype: Dtype) -> Array {
        self.zeroed(shape, dtype)
    }

    fn reserve(&self, shape: &[usize], dtype: Dtype) -> Array {
        self.allocator.array(shape, dtype)
    }

    fn adopt(&self, array: &Array) -> Array {
        self.copy_in(array)
    }

    unsafe fn overwrite(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>)) {
        self.write_regions(regions, fill);
    }

    fn download(&self, arrays: Vec<Array>) -> Box<dyn Download> {
        self.start_download(&arrays)
    }

    fn read_rows(&self, arrays: &[&Array], runs: &[Range<usize>]) -> Vec<Array> {
        self.run_read_rows(arrays, runs)
    }

    fn write_rows(&self, arrays: &mut [&mut Array], runs: &[Range<usize>], sources: &[Array]) {
        self.copy_rows(&arrays.iter().map(|array| &**array).collect::<Vec<_>>(), runs, sources, true);
    }

    fn shift_keys(&self, keys: Storage, rope: &Rope, shift: i32) -> Storage {
        self.run_shift_keys(keys, rope, shift)
    }
}

impl Backend for Cuda {
    fn vector_dtype(&self) -> Dtype {
        self.dtype
    }

    fn step(&self, batch: &mut Batch<'_>, forward: &mut dyn FnMut(&mut Batch<'_>) -> HiddenStates) -> HiddenStates {
        self.run_step(batch, forward)
    }

    fn record_commit(&self, commit: &mut dyn FnMut()) {
        self.run_record_commit(commit);
    }

    fn replay_commit(&self, batch: &mut Batch<'_>, replay: u64) {
        self.run_replay_commit(batch, replay);
    }

    fn embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> HiddenStates {
        self.run_embed(table, scale, batch)
    }

    fn select_rows(&self, x: &HiddenStates, rows: &[usize]) -> HiddenStates {
        self.run_select_rows(x, rows)
    }

    fn concatenate(&self, parts: &[&HiddenStates]) -> HiddenStates {
        self.run_concatenate(parts)
    }

    fn pool(&self, x: &HiddenStates, bounds: &[u32], weights: Option<&[f32]>) -> Vec<f32> {
        self.run_pool(x, bounds, weights)
    }

    fn norm(&self, x: &HiddenStates, norm: &Norm, around: AroundNorm<'_>) -> HiddenStates {
        self.run_norm(x, norm, around)
    }

    fn linear(&self, x: &HiddenStates, linear: &Linear, fused: Fused<'_>) -> HiddenStates {
        match self.adapters(&linear.lora, x) {
            Some(adapters) => self.run_adapted_linear(x, linear, &adapters, fused),
            None => self.run_linear(x, linear, fused),
        }
    }

    fn norm_and_logits(&self, x: &HiddenStates, norm: &Norm, linear: &Linear) -> Option<[HiddenStates; 2]> {
        self.fused_norm_and_logits(x, norm, linear)
    }

    fn pointwise(&self, x: &HiddenStates, function: Pointwise<'_>) -> HiddenStates {
        self.run_pointwise(x, function)
    }

    fn streams(&self, x: &HiddenStates, function: Streams<'_>) -> HiddenStates {
        self.run_streams(x, function)
    }

    fn linear_by_head(&self, x: &HiddenStates, stack: &Matrix) -> HiddenStates {
        self.run_linear_by_head(x, stack)
    }

    fn attend(
        &self,
        inputs: Projections<'_>,
        attention: &Attention,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.run_attend(inputs, attention, batch, layer)
    }

    fn attend_sparse(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        index: &HiddenStates,
        indexer: &Indexer,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.run_attend_sparse(inputs, spec, index, indexer, batch, layer)
    }

    fn attend_cacheless(&self, inputs: [&HiddenStates; 3], spec: &CachelessAttention, _: &Batch<'_>) -> HiddenStates {
        self.run_attend_cacheless(inputs, spec)
    }

    fn conv(&self, x: &HiddenStates, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> HiddenStates {
        self.run_conv(x, None, conv, batch, layer)
    }

    fn gated_conv(
        &self,
        x: &HiddenStates,
        gates: [&HiddenStates; 2],
        conv: &Conv,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.run_conv(x, Some(gates), conv, batch, layer)
    }

    fn ssm(
        &self,
        xbc: &HiddenStates,
        dt: &HiddenStates,
        ssm: &Ssm,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.run_ssm(xbc, dt, ssm, batch, layer)
    }

    fn selective_scan(
        &self,
        inputs: [&HiddenStates; 3],
        scan: &SelectiveScan,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.run_selective_scan(inputs, scan, batch, layer)
    }

    fn gated_delta(
        &self,
        qkv: &HiddenStates,
        dt_beta: &HiddenStates,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.run_gated_delta(qkv, dt_beta, delta, batch, layer)
    }

    fn route(&self, logits: &HiddenStates, router: &Router) -> Routing {
        self.run_route(logits, router)
    }

    fn experts(
        &self,
        x: &HiddenStates,
        weights: &Array,
        waves: Waves<'_>,
        experts: &Experts,
        scale: f32,
        residual: Option<&HiddenStates>,
    ) -> HiddenStates {
        self.run_experts(x, weights, waves, experts, scale, residual)
    }

    fn sample(&self, logits: &HiddenStates, row_params: &[SamplingParams<'_>]) -> Array {
        self.run_sample(logits, row_params)
    }

    fn logprobs(&self, logits: &HiddenStates, targets: &Array, top: usize) -> Array {
        self.run_logprobs(logits, targets, top)
    }

    fn memory(&self) -> Memory {
        self.allocator.usage()
    }

    fn limit_memory(&self, total: usize, pool: usize) {
        self.allocator.limit(total, pool);
    }

    fn graph_sizes(&self, kind: GraphKind, most_rows: usize) -> Vec<usize> {
        step::graph_sizes(kind, most_rows)
    }

    fn quantize_activations(&self) -> bool {
        self.rounds_activations.set(self.gpu.capability >= 89 && self.dtype == Dtype::Bf16);
        self.rounds_activations.get()
    }

    fn fallbacks(&self) -> usize {
        self.fallbacks.get()
    }

    fn is_lost(&self) -> bool {
        self.gpu.is_lost()
    }
}
