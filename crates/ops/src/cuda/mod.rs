//! The ops as CUDA kernels of our own, from `cpp/cuda`.
//!
//! They launch straight onto MLX's stream, with no graph node in between, and their results are MLX arrays over this
//! back end's memory. A decoding step is recorded once for each batch size and then replayed as one CUDA graph.

#![allow(unsafe_code)]

mod attention;
mod blas;
mod compiler;
mod device;
mod download;
mod experts;
mod fused;
mod gpu;
mod graph;
mod kernels;
mod launch;
mod layout;
mod libraries;
mod linear;
mod memory;
mod product;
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
    AroundNorm, Attention, Batch, Choice, Conv, Download, Experts, Fused, GatedDelta, Linear, Matrix, Move, Norm,
    Projections, Router, Routing, Ssm, Tokens, Waves, backend::Backend,
};

impl Backend for Cuda {
    fn activation_dtype(&self) -> Dtype {
        self.dtype
    }

    fn vector_dtype(&self) -> Dtype {
        self.dtype
    }

    fn zeros(&self, shape: &[usize], dtype: Dtype) -> Array {
        self.zeroed(shape, dtype)
    }

    fn adopt(&self, array: &Array) -> Array {
        self.copy_in(array)
    }

    unsafe fn overwrite(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>)) {
        let mut staged: Vec<_> = regions.iter().map(|(_, range)| vec![0; range.len()]).collect();
        fill(staged.iter_mut().map(Vec::as_mut_slice).collect());
        regions.iter().zip(&staged).for_each(|((array, range), bytes)| self.write(array, range.start, bytes));
    }

    fn download(&self, arrays: Vec<Array>) -> Box<dyn Download> {
        self.start_download(&arrays)
    }

    fn step(&self, batch: &mut Batch<'_>, forward: &mut dyn FnMut(&mut Batch<'_>) -> Tokens) -> Tokens {
        self.run_step(batch, forward)
    }

    fn embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> Tokens {
        self.run_embed(table, scale, batch)
    }

    fn select_rows(&self, x: &Tokens, rows: &[usize]) -> Tokens {
        self.run_select_rows(x, rows)
    }

    fn norm(&self, x: &Tokens, norm: &Norm, around: AroundNorm<'_>) -> Tokens {
        self.run_norm(x, norm, around)
    }

    fn linear(&self, x: &Tokens, linear: &Linear, fused: Fused<'_>) -> Tokens {
        self.run_linear(x, linear, fused)
    }

    fn linear_by_head(&self, x: &Tokens, stack: &Matrix) -> Tokens {
        self.run_linear_by_head(x, stack)
    }

    fn attend(&self, inputs: Projections<'_>, attention: &Attention, batch: &mut Batch<'_>, layer: usize) -> Tokens {
        self.run_attend(inputs, attention, batch, layer)
    }

    fn conv(&self, x: &Tokens, conv: &Conv, _: &mut Batch<'_>, layer: usize) -> Tokens {
        self.run_conv(x, conv, layer)
    }

    fn ssm(&self, xbc: &Tokens, step: &Tokens, ssm: &Ssm, batch: &mut Batch<'_>, layer: usize) -> Tokens {
        self.run_ssm(xbc, step, ssm, batch, layer)
    }

    fn gated_delta(
        &self,
        qkv: &Tokens,
        step_beta: &Tokens,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> Tokens {
        self.run_gated_delta(qkv, step_beta, delta, batch, layer)
    }

    fn route(&self, logits: &Tokens, router: &Router) -> Routing {
        self.run_route(logits, router)
    }

    fn experts(
        &self,
        x: &Tokens,
        weights: &Array,
        waves: Waves<'_>,
        experts: &Experts,
        scale: f32,
        residual: &Tokens,
    ) -> Tokens {
        self.run_experts(x, weights, waves, experts, scale, residual)
    }

    fn sample(&self, logits: &Tokens, choices: &[Choice<'_>]) -> Array {
        self.run_sample(logits, choices)
    }

    fn score(&self, logits: &Tokens, targets: &Array, top: usize) -> Array {
        self.run_score(logits, targets, top)
    }

    fn move_entries(&self, source: &Array, moved: &Move<'_>) -> Array {
        self.run_move_entries(source, moved)
    }

    fn memory(&self) -> Memory {
        self.allocator.usage()
    }

    fn limit_memory(&self, total: usize, pool: usize) {
        self.allocator.limit(total, pool);
    }

    fn fallbacks(&self) -> usize {
        self.fallbacks.get()
    }

    fn is_lost(&self) -> bool {
        self.gpu.is_lost()
    }
}
