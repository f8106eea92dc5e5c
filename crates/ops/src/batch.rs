//! The sequences in one step, and their KV caches.

use std::ops::Range;

use tailrace_mlx::Array;

use crate::Rope;

/// One layer of one sequence's KV cache, or its recurrent state. Every array has four axes, of which the first is one.
///
/// Tuned ops write these in place, so two caches never share an array: copy with `copy_kv`.
#[derive(Debug)]
pub enum LayerCache {
    /// `[1, kv_heads, capacity, dim]` in the model's precision, with RoPE already applied to the keys. Latent attention
    /// has no values.
    Kv { keys: Array, values: Option<Array> },
    /// The last `[1, 1, taps - 1, channels]` inputs of the convolution in the activation type, oldest first, and the
    /// f32 `[1, heads, rows, columns]` matrices. Both start as zeros.
    Recurrent { conv: Array, matrices: Array },
}

impl LayerCache {
    /// The keys and values, or the convolution's inputs and the matrices.
    pub fn arrays(&self) -> (&Array, Option<&Array>) {
        match self {
            Self::Kv { keys, values } => (keys, values.as_ref()),
            Self::Recurrent { conv, matrices } => (conv, Some(matrices)),
        }
    }

    pub fn arrays_mut(&mut self) -> (&mut Array, Option<&mut Array>) {
        match self {
            Self::Kv { keys, values } => (keys, values.as_mut()),
            Self::Recurrent { conv, matrices } => (conv, Some(matrices)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// This row of [`Batch::last_sampled`]. If that is [`crate::NO_TOKEN`], any row of the table is embedded.
    Sampled(usize),
}

/// A ragged batch: the sequences' tokens lie one after another.
#[derive(Debug, Default)]
pub struct Batch<'a> {
    pub sequences: Vec<BatchSequence<'a>>,
    /// Empty when the input is not text.
    pub tokens: Vec<Token>,
    /// Time, row and column of each token. They are equal for text.
    pub positions: Vec<[i32; 3]>,
    /// What `sample` returned in the step before.
    pub last_sampled: Option<Array>,
    /// Lets CUDA capture the step as a graph, and replay that for later such steps with as many sequences.
    ///
    /// Each sequence must have one token, and the step must call no stock op: both are checked. It should also call the
    /// same ops with the same weights every time. If it does not, the result is the captured step's, which is wrong but
    /// safe: a graph keeps its weights alive, and each replay checks the tokens and the shapes of the KV caches.
    pub allow_cuda_graph: bool,
}

#[derive(Debug)]
pub struct BatchSequence<'a> {
    /// Its tokens among the batch's. Never empty.
    pub rows: Range<usize>,
    /// Entries in its KV cache before this step.
    pub kv_len: usize,
    pub layers: &'a mut [LayerCache],
}

impl Batch<'_> {
    pub fn token_count(&self) -> usize {
        self.positions.len()
    }

    pub fn cache_arrays(&self) -> impl Iterator<Item = &Array> {
        let layers = self.sequences.iter().flat_map(|sequence| sequence.layers.iter());
        layers.map(LayerCache::arrays).flat_map(|(first, second)| std::iter::once(first).chain(second))
    }
}

/// Which entries (the third axis) of a cache array go into a new one: the first `head`, then those in `tail`.
/// The room after them may hold anything.
#[derive(Debug, Clone)]
pub struct KvCopy<'a> {
    pub head: usize,
    pub tail: Range<usize>,
    pub capacity: usize,
    /// Rotates the keys of the tail by this many positions on every axis. The rotation's `scale` is not applied again.
    pub rope_shift: Option<(&'a Rope, i32)>,
}
