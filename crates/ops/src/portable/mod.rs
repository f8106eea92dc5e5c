//! Every op as stock MLX ops: what Metal runs, and what the tuned forms are tested against.

mod activations;
mod arrays;
mod attention;
mod block_scaled;
mod cacheless;
mod dense;
mod entries;
mod experts;
mod lora;
mod nucleus;
mod paging;
mod parts;
mod quantized;
mod recurrent;
mod rope;
mod sampling;
mod sparse;
mod streams;

use std::{cell::OnceCell, ops::Range};

use arrays::indices;
use paging::Pagings;
use tailrace_mlx::{Array, Dtype};

use crate::{
    AroundNorm, Attention, Batch, CachelessAttention, Conv, Download, Experts, Fused, GatedDelta, HiddenStates,
    Indexer, Linear, Matrix, Norm, Pointwise, Projections, Rope, Router, Routing, SamplingParams, SelectiveScan, Ssm,
    Storage, Streams, Waves, backend::Backend, store::Store,
};

pub(crate) struct Portable {
    dtype: Dtype,
    pagings: Pagings,
}

impl Portable {
    pub fn new(dtype: Dtype) -> Self {
        Self { dtype, pagings: Pagings::default() }
    }
}

impl Store for Portable {
    fn reserves_pool(&self) -> bool {
        false
    }

    fn activation_dtype(&self) -> Dtype {
        self.dtype
    }

    fn zeros(&self, shape: &[usize], dtype: Dtype) -> Array {
        Array::zeros(shape, dtype)
    }

    fn reserve(&self, shape: &[usize], dtype: Dtype) -> Array {
        Array::zeros(shape, dtype)
    }

    fn adopt(&self, array: &Array) -> Array {
        array.evaluated()
    }

    #[allow(unsafe_code)]
    unsafe fn overwrite(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>)) {
        tailrace_mlx::evaluate(regions.iter().map(|(array, _)| *array));
        tailrace_mlx::device::synchronize();
        // SAFETY: the stream is idle, and the caller rules out any use on the host.
        unsafe { tailrace_mlx::write_regions(regions, fill) };
    }

    fn download(&self, arrays: Vec<Array>) -> Box<dyn Download> {
        tailrace_mlx::start(&arrays);
        Box::new(Started { arrays, failure: OnceCell::new() })
    }

    fn read_rows(&self, arrays: &[&Array], runs: &[Range<usize>]) -> Vec<Array> {
        entries::read_rows(arrays, runs)
    }

    fn write_rows(&self, arrays: &mut [&mut Array], runs: &[Range<usize>], sources: &[Array]) {
        entries::write_rows(arrays, runs, sources);
    }

    fn shift_keys(&self, keys: Storage, rope: &Rope, shift: i32) -> Storage {
        entries::encoded(&rope::shift(&entries::decoded(&keys), rope, shift), &keys)
    }
}

impl Backend for Portable {
    fn vector_dtype(&self) -> Dtype {
        self.dtype
    }

    fn attention_workspace(&self) -> usize {
        attention::SCORES_WORKSPACE_BYTES
    }

    fn step(&self, batch: &mut Batch<'_>, forward: &mut dyn FnMut(&mut Batch<'_>) -> HiddenStates) -> HiddenStates {
        self.pagings.clear();
        let output = forward(batch);
        // The cache too: an array that the output does not depend on would otherwise grow a longer graph every step.
        let changed = batch.cache.arrays().into_iter().filter(|array| !array.is_laid_out());
        tailrace_mlx::start(changed.chain(batch.uncommitted.inputs().chain([&output]).map(|x| x.backing().0)));
        output
    }

    fn embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> HiddenStates {
        HiddenStates::new(dense::embed(table, batch).cast(self.dtype).scaled(scale))
    }

    fn select_rows(&self, x: &HiddenStates, rows: &[usize]) -> HiddenStates {
        HiddenStates::new(x.to_array().take(&indices(rows.iter().copied()), 0))
    }

    fn norm(&self, x: &HiddenStates, norm: &Norm, around: AroundNorm<'_>) -> HiddenStates {
        HiddenStates::new(dense::norm(x, norm, around))
    }

    fn linear(&self, x: &HiddenStates, linear: &Linear, fused: Fused<'_>) -> HiddenStates {
        HiddenStates::new(dense::linear(x, linear, fused))
    }

    fn pointwise(&self, x: &HiddenStates, function: Pointwise<'_>) -> HiddenStates {
        HiddenStates::new(dense::pointwise(&x.to_array(), function))
    }

    fn streams(&self, x: &HiddenStates, function: Streams<'_>) -> HiddenStates {
        HiddenStates::new(streams::streams(x, function))
    }

    fn linear_by_head(&self, x: &HiddenStates, stack: &Matrix) -> HiddenStates {
        HiddenStates::new(dense::linear_by_head(x, stack))
    }

    fn attend(
        &self,
        inputs: Projections<'_>,
        attention: &Attention,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        HiddenStates::new(attention::attend(inputs, attention, batch, layer, &self.pagings))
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
        indexer.attend_with(self, inputs, spec, index, (batch, layer), |queries, batch| {
            HiddenStates::new(sparse::attend_selected(inputs, spec, queries, indexer, batch, layer))
        })
    }

    fn attend_cacheless(
        &self,
        inputs: [&HiddenStates; 3],
        spec: &CachelessAttention,
        batch: &Batch<'_>,
    ) -> HiddenStates {
        HiddenStates::new(cacheless::attend(inputs, spec, &batch.sequences))
    }

    fn conv(&self, x: &HiddenStates, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> HiddenStates {
        HiddenStates::new(recurrent::conv(x, conv, batch, layer))
    }

    fn ssm(
        &self,
        xbc: &HiddenStates,
        dt: &HiddenStates,
        ssm: &Ssm,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        HiddenStates::new(recurrent::ssm(xbc, dt, ssm, batch, layer))
    }

    fn selective_scan(
        &self,
        inputs: [&HiddenStates; 3],
        scan: &SelectiveScan,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        HiddenStates::new(recurrent::selective_scan(inputs, scan, batch, layer))
    }

    fn gated_delta(
        &self,
        qkv: &HiddenStates,
        dt_beta: &HiddenStates,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        HiddenStates::new(recurrent::gated_delta(qkv, dt_beta, delta, batch, layer))
    }

    fn route(&self, logits: &HiddenStates, router: &Router) -> Routing {
        experts::route(&logits.to_array(), router)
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
        let y = experts::mix(x, weights, waves, experts).scaled(scale);
        HiddenStates::new(residual.map_or(y.clone(), |residual| residual.to_array() + y))
    }

    fn sample(&self, logits: &HiddenStates, row_params: &[SamplingParams<'_>]) -> Array {
        sampling::sample(&logits.to_array(), row_params)
    }

    fn logprobs(&self, logits: &HiddenStates, targets: &Array, top: usize) -> Array {
        sampling::logprobs(&logits.to_array(), targets, top)
    }
}

struct Started {
    arrays: Vec<Array>,
    /// MLX throws a step's error only once, and after that its arrays look ready. `wait` must still report it.
    failure: OnceCell<tailrace_mlx::Error>,
}

impl Download for Started {
    fn is_ready(&self) -> bool {
        match tailrace_mlx::catch(|| self.arrays.iter().all(Array::is_ready)) {
            Ok(is_ready) => is_ready || self.failure.get().is_some(),
            Err(error) => {
                self.failure.get_or_init(|| error);
                true
            }
        }
    }

    fn wait(self: Box<Self>) -> Vec<Vec<u32>> {
        if let Some(error) = self.failure.get() {
            tailrace_mlx::raise(error);
        }
        let bits = |array: &Array| match array.dtype() {
            Dtype::F32 => array.to_vec::<f32>().into_iter().map(f32::to_bits).collect(),
            Dtype::U32 | Dtype::I32 => array.to_vec(),
            _ => array.evaluated().as_bytes().as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect(),
        };
        self.arrays.iter().map(bits).collect()
    }
}
