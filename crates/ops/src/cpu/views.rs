//! Arrays and the ops' parameters, as the slices that the kernels take.

use std::ops::Range;

use tailrace_kernels::{self as kernels, CodeKind, Factors, Floats, FloatsMut, Rows};
use tailrace_mlx::{Array, Dtype, Quantized};
use tailrace_types::LayerGroup;

use crate::{
    Activation, Attention, BatchSequence, BlockFormat, BlockScaled, HiddenStates, ImageMask, Matrix, Norm, Rope,
    Router, SamplingParams, Scoring, Storage,
    cache::{KvLayer, States},
};

/// Activations that have been computed.
pub struct Input {
    array: Array,
    columns: Range<usize>,
}

impl Input {
    pub fn new(tokens: &HiddenStates) -> Self {
        let (array, first) = tokens.backing();
        Self { array: array.evaluated(), columns: first..first + tokens.width() }
    }

    pub fn rows(&self) -> Rows<'_> {
        rows(&self.array).columns(self.columns.clone())
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.array.as_slice()[index * self.array.dim(1)..][self.columns.clone()]
    }
}

pub fn optional_inputs<const N: usize>(tokens: [Option<&HiddenStates>; N]) -> [Option<Input>; N] {
    tokens.map(|tokens| tokens.map(Input::new))
}

pub fn optional_rows<const N: usize>(inputs: &[Option<Input>; N]) -> [Option<Rows<'_>>; N] {
    inputs.each_ref().map(|input| input.as_ref().map(Input::rows))
}

pub fn rows(array: &Array) -> Rows<'_> {
    Rows::new(array.as_slice(), array.dim(1))
}

pub fn vector(array: &Option<Array>) -> Option<&[f32]> {
    array.as_ref().map(Array::as_slice)
}

pub fn floats(array: &Array) -> Floats<'_> {
    match array.dtype() {
        Dtype::Bf16 => Floats::Bf16(array.as_slice()),
        Dtype::F16 => Floats::F16(array.as_slice()),
        _ => Floats::F32(array.as_slice()),
    }
}

fn floats_mut(array: &mut Array) -> FloatsMut<'_> {
    match array.dtype() {
        Dtype::Bf16 => FloatsMut::Bf16(array.as_mut_slice()),
        Dtype::F16 => FloatsMut::F16(array.as_mut_slice()),
        _ => FloatsMut::F32(array.as_mut_slice()),
    }
}

/// A stack becomes one matrix, with its members' rows one after another.
pub fn matrix(matrix: &Matrix) -> kernels::Matrix<'_> {
    let view = match &matrix.storage {
        Storage::Dense(array) => kernels::Matrix::dense(floats(array), matrix.columns()),
        Storage::Quantized(quantized) => {
            let codes = quantized.words.as_bytes();
            let scales = floats(&quantized.scales);
            let biases = floats(&quantized.biases);
            let values = kernels::Quantized::affine(codes, scales, biases, quantized.bits, quantized.group);
            kernels::Matrix::quantized(values, matrix.columns())
        }
        Storage::BlockScaled(blocks) => kernels::Matrix::quantized(block_scaled(blocks), matrix.columns()),
    };
    if matrix.is_arranged.get() { view.interleaved() } else { view }
}

fn block_scaled(matrix: &BlockScaled) -> kernels::Quantized<'_> {
    let BlockScaled { format, arrays } = matrix;
    let group = format.group();
    let stored = &arrays[1];
    let multiples =
        |array| Factors::Multiples { records: Array::as_bytes(array), span: BlockFormat::SUPERBLOCK / group };
    let (kind, scales, biases) = match format {
        BlockFormat::Fp8 { .. } => (CodeKind::E4m3, Factors::Floats(floats(stored)), None),
        BlockFormat::Mxfp4 => (CodeKind::E2m1, Factors::Exponents(stored.as_bytes()), None),
        BlockFormat::Nvfp4 => {
            let scales = Factors::E4m3 { values: stored.as_bytes(), rows: arrays[2].as_slice(), span: stored.dim(-1) };
            (CodeKind::E2m1, scales, None)
        }
        BlockFormat::Symmetric { .. } => (CodeKind::Integer, Factors::Floats(floats(stored)), None),
        BlockFormat::Superblocks { .. } => (CodeKind::Integer, multiples(stored), arrays.get(2).map(multiples)),
    };
    kernels::Quantized { codes: arrays[0].as_bytes(), kind, bits: format.bits(), group, scales, biases }
}

pub fn matrices(parts: &[Matrix]) -> Vec<kernels::Matrix<'_>> {
    parts.iter().map(matrix).collect()
}

pub fn norm(norm: &Norm) -> kernels::Norm<'_> {
    let Norm { centered, span, eps, .. } = *norm;
    kernels::Norm { centered, span, eps, weight: norm.weight.as_slice(), bias: vector(&norm.bias) }
}

pub fn activation(activation: Activation) -> kernels::Activation {
    match activation {
        Activation::Silu => kernels::Activation::Silu,
        Activation::Gelu => kernels::Activation::Gelu,
        Activation::GeluTanh => kernels::Activation::GeluTanh,
        Activation::SquaredRelu => kernels::Activation::SquaredRelu,
        Activation::ClampedSwiglu { alpha, limit } => kernels::Activation::ClampedSwiglu { alpha, limit },
    }
}

pub fn rope(rope: &Rope) -> kernels::Rope<'_> {
    let Rope { first, interleaved, scale, short_scale, .. } = *rope;
    let short_frequencies = vector(&rope.short_frequencies);
    kernels::Rope {
        frequencies: rope.frequencies.as_slice(),
        short_frequencies,
        short_scale,
        axes: rope.axes.as_slice(),
        first,
        interleaved,
        scale,
    }
}

pub fn attention(spec: &Attention) -> kernels::Attention<'_> {
    kernels::Attention {
        heads: spec.heads,
        kv_heads: spec.kv_heads,
        key_dim: spec.key_dim,
        value_dim: spec.value_dim,
        causal: spec.causal,
        window: spec.window,
        chunked: spec.chunked,
        sinks: vector(&spec.sinks),
        clip: spec.clip,
        query_norm: spec.query_norm.as_ref().map(norm),
        key_norm: spec.key_norm.as_ref().map(norm),
        norm_after_rope: spec.norm_after_rope,
        rope: spec.rope.as_deref().map(rope),
    }
}

pub fn entries(storage: &mut Storage) -> kernels::Entries<'_> {
    match storage {
        Storage::Dense(array) => kernels::Entries::Dense(floats_mut(array)),
        Storage::Quantized(Quantized { words, scales, biases, group, .. }) => kernels::Entries::Quantized {
            codes: words.as_bytes_mut(),
            scales: floats_mut(scales),
            biases: floats_mut(biases),
            group: *group,
        },
        Storage::BlockScaled(_) => unreachable!("a KV cache is dense or affine"),
    }
}

pub fn cache(layer: &mut KvLayer) -> kernels::Cache<'_> {
    kernels::Cache { keys: entries(&mut layer.keys), values: layer.values.as_mut().map(entries) }
}

pub fn sequences<'a>(
    sequences: &'a [BatchSequence],
    group: LayerGroup,
    spec: &Attention,
) -> Vec<kernels::Sequence<'a>> {
    let views = sequences.iter().map(|sequence| kernels::Sequence {
        tokens: sequence.rows.clone(),
        kv_len: sequence.kv_len,
        table: sequence.tables.of(group),
        bidirectional: sequence.bidirectional(spec),
        outreaches_window: spec.images == ImageMask::Whole,
    });
    views.collect()
}

pub fn recurrent_states<'a>(states: &'a mut States, sequences: &[BatchSequence]) -> Vec<kernels::RecurrentState<'a>> {
    let States::Table(table) = states else { panic!("the KV cache was made for the portable form") };
    let size = table.dim(3);
    let mut slots: Vec<&mut [f32]> = table.as_mut_slice().chunks_mut(size.max(1)).collect();
    let views = sequences.iter().map(|sequence| kernels::RecurrentState {
        tokens: sequence.rows.clone(),
        // A convolution of one tap has no state.
        state: slots.get_mut(sequence.slot() as usize).map(std::mem::take).unwrap_or_default(),
        commits: !sequence.has_drafts,
    });
    views.collect()
}

pub fn router(router: &Router) -> kernels::Router<'_> {
    let Router { top_k, normalize, scale, .. } = *router;
    let scoring = match router.scoring {
        Scoring::Softmax => kernels::Scoring::Softmax,
        Scoring::Sigmoid => kernels::Scoring::Sigmoid,
        Scoring::SparseMixer { jitter } => kernels::Scoring::SparseMixer { jitter },
    };
    let groups = router.groups.map(|it| kernels::Groups { count: it.count, kept: it.kept, ranked_by: it.ranked_by });
    kernels::Router { top_k, scoring, bias: vector(&router.bias), groups, normalize, scale }
}

pub fn sampling_params<'a>(params: &'a SamplingParams<'_>) -> kernels::SamplingParams<'a> {
    let SamplingParams { allowed, temperature, top_k, top_p, min_p, key, .. } = *params;
    let adjustments = bytemuck::cast_slice(&params.adjustments);
    kernels::SamplingParams { adjustments, allowed, temperature, top_k, top_p, min_p, key }
}
