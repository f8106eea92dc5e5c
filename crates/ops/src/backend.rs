//! What each form of the ops implements.

use tailrace_mlx::{Array, Dtype, device::Memory};

use crate::{
    AroundNorm, Attention, Batch, CachelessAttention, Conv, Experts, Fused, GatedDelta, GraphKind, HiddenStates,
    Indexer, Linear, Matrix, Norm, Pointwise, Projections, Router, Routing, SamplingParams, SelectiveScan, Ssm,
    Streams, Waves, store::Store,
};

/// One form of every op. [`crate::Ops`] has checked shapes and types, and failures unwind to `tailrace_mlx::catch`.
///
/// The portable form builds a lazy graph. A tuned form runs or launches each op as it is called, in order. Its
/// activations may still come from stock ops, unevaluated or not row-major: it makes them ready first.
pub(crate) trait Backend: Store {
    /// Of norm weights, biases and convolution taps.
    fn vector_dtype(&self) -> Dtype;

    /// The most bytes that `attend` takes for scores, however long the sequence.
    fn attention_workspace(&self) -> usize {
        0
    }

    /// Moves the weights of some members of a matrix to where its kernels read them fastest, and says whether it did.
    ///
    /// # Safety
    /// As for [`crate::Ops::arrange`].
    #[allow(unsafe_code)]
    unsafe fn arrange(&self, _matrix: &Matrix, _members: &[usize]) -> bool {
        false
    }

    /// Runs `forward`, which calls ops with this batch, and starts the work. Steps do not nest. The result of a
    /// step that allows a CUDA graph is valid until the next one.
    fn step(&self, batch: &mut Batch<'_>, forward: &mut dyn FnMut(&mut Batch<'_>) -> HiddenStates) -> HiddenStates;

    /// Only if the step is being recorded for a graph, calls `commit`, and records its ops as a graph of their own.
    fn record_commit(&self, _commit: &mut dyn FnMut()) {}

    /// Replays that graph after this replay of its step. The sequences' rows are those of the step, with gaps.
    fn replay_commit(&self, _batch: &mut Batch<'_>, _replay: u64) {
        unreachable!("the form replays no step")
    }

    /// The table's rows for the batch's tokens, times `scale`.
    fn embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> HiddenStates;

    /// The given rows of `x`, in the same type. There may be none.
    fn select_rows(&self, x: &HiddenStates, rows: &[usize]) -> HiddenStates;

    /// The parts' columns, side by side.
    fn concatenate(&self, parts: &[&HiddenStates]) -> HiddenStates {
        HiddenStates::new(Array::concatenate(&parts.iter().map(|part| part.to_array()).collect::<Vec<_>>(), 1))
    }

    /// See [`crate::Ops::pool`]. Run `i` is the rows from `bounds[i]` to the next bound.
    fn pool(&self, x: &HiddenStates, bounds: &[u32], weights: Option<&[f32]>) -> Vec<f32> {
        crate::pooling::on_host(x, bounds, weights)
    }

    fn norm(&self, x: &HiddenStates, norm: &Norm, around: AroundNorm<'_>) -> HiddenStates;

    fn linear(&self, x: &HiddenStates, linear: &Linear, fused: Fused<'_>) -> HiddenStates;

    /// See [`crate::Ops::norm_and_logits`]. None if the form has nothing quicker than the two ops.
    fn norm_and_logits(&self, _x: &HiddenStates, _norm: &Norm, _linear: &Linear) -> Option<[HiddenStates; 2]> {
        None
    }

    /// The result has the type of `x`.
    fn pointwise(&self, x: &HiddenStates, function: Pointwise<'_>) -> HiddenStates;

    fn streams(&self, x: &HiddenStates, function: Streams<'_>) -> HiddenStates;

    /// `x` has one head for each matrix of the stack. A head's leading columns go through its matrix, and any that are
    /// left follow the matmul unchanged.
    fn linear_by_head(&self, x: &HiddenStates, stack: &Matrix) -> HiddenStates;

    /// Returns `[tokens, heads * value_dim]`.
    fn attend(
        &self,
        inputs: Projections<'_>,
        attention: &Attention,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates;

    /// `index` has the indexer's queries and then its key. Its entries go to the layer after `layer`.
    fn attend_sparse(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        index: &HiddenStates,
        indexer: &Indexer,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates;

    /// The inputs are queries, keys and values, all of one width.
    fn attend_cacheless(
        &self,
        inputs: [&HiddenStates; 3],
        attention: &CachelessAttention,
        batch: &Batch<'_>,
    ) -> HiddenStates;

    /// This and the other recurrent ops leave the state of a sequence that has drafts as it was.
    fn conv(&self, x: &HiddenStates, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> HiddenStates;

    /// `after * conv(before * x)`, which a form may fuse.
    fn gated_conv(
        &self,
        x: &HiddenStates,
        [before, after]: [&HiddenStates; 2],
        conv: &Conv,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let y = self.conv(&self.pointwise(x, Pointwise::Multiply(before)), conv, batch, layer);
        self.pointwise(&y, Pointwise::Multiply(after))
    }

    fn ssm(
        &self,
        xbc: &HiddenStates,
        dt: &HiddenStates,
        ssm: &Ssm,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates;

    /// The inputs are `x`, a step for each of its channels, and `[B, C]`.
    fn selective_scan(
        &self,
        inputs: [&HiddenStates; 3],
        scan: &SelectiveScan,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates;

    /// `dt_beta` holds every value head's step, then every value head's beta.
    fn gated_delta(
        &self,
        qkv: &HiddenStates,
        dt_beta: &HiddenStates,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates;

    /// From f32 logits.
    fn route(&self, logits: &HiddenStates, router: &Router) -> Routing;

    /// `residual + scale * sum(weight * expert(x))`, summed in the same order whatever the waves.
    fn experts(
        &self,
        x: &HiddenStates,
        weights: &Array,
        waves: Waves<'_>,
        experts: &Experts,
        scale: f32,
        residual: Option<&HiddenStates>,
    ) -> HiddenStates;

    /// u32 `[rows]` from f32 logits, which it leaves unchanged.
    fn sample(&self, logits: &HiddenStates, row_params: &[SamplingParams<'_>]) -> Array;

    /// f32 `[rows, 1 + 2 * top]` from f32 logits: the log-probability of the row's u32 target (anything, if that is
    /// outside the vocabulary), then the `top` largest log-probabilities in descending order, then their tokens.
    fn logprobs(&self, logits: &HiddenStates, targets: &Array, top: usize) -> Array;

    /// Of MLX and this back end together.
    fn memory(&self) -> Memory {
        tailrace_mlx::device::memory()
    }

    /// Keeps at most `pool` freed bytes for reuse, and no more than fit under `total`.
    fn limit_memory(&self, total: usize, pool: usize) {
        tailrace_mlx::device::limit_memory(total, pool);
    }

    /// See [`crate::Ops::graph_sizes`].
    fn graph_sizes(&self, _kind: GraphKind, _most_rows: usize) -> Vec<usize> {
        Vec::new()
    }

    /// See [`crate::Ops::quantize_activations`].
    fn quantize_activations(&self) -> bool {
        false
    }

    /// How many op calls have taken a slow general kernel, because their shapes do not suit the fast one.
    fn fallbacks(&self) -> usize {
        0
    }

    /// Whether a failure has left the device unusable.
    fn is_lost(&self) -> bool {
        false
    }
}
