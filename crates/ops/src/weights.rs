//! The parameters of the dense ops.
//!
//! Matrices are in the model's precision. So are the scales of affine ones, or else in f32 where that would round
//! them. Vectors (norm weights, biases) are in the back end's `vector_dtype`. Every array is evaluated, row-major and in
//! the back end's own memory.

use std::cell::{Cell, OnceCell};

use tailrace_mlx::{Array, Quantized};

use crate::{BlockScaled, HiddenStates, LoraSet};

/// `[rows, columns]` with one row for each output, or a stack `[count, rows, columns]` of those.
#[derive(Debug, Clone)]
pub struct Matrix {
    pub storage: Storage,
    /// The view that stock matmuls need, made once rather than in every step.
    pub(crate) transposed: OnceCell<Array>,
    /// Whether its members have been through [`crate::Ops::arrange`]. Then only the ops can read its arrays.
    pub(crate) is_arranged: Cell<bool>,
}

#[derive(Debug, Clone)]
pub enum Storage {
    Dense(Array),
    Quantized(Quantized),
    /// For weights only, and only in a format that [`crate::Ops::reads`].
    BlockScaled(BlockScaled),
}

impl Storage {
    pub fn arrays(&self) -> Vec<&Array> {
        match self {
            Self::Dense(array) => vec![array],
            Self::Quantized(quantized) => quantized.arrays().into(),
            Self::BlockScaled(blocks) => blocks.arrays.iter().collect(),
        }
    }

    pub(crate) fn arrays_mut(&mut self) -> Vec<&mut Array> {
        match self {
            Self::Dense(array) => vec![array],
            Self::Quantized(Quantized { words, scales, biases, .. }) => vec![words, scales, biases],
            Self::BlockScaled(blocks) => blocks.arrays.iter_mut().collect(),
        }
    }

    /// The same format, with each array transformed.
    pub(crate) fn map(&self, mut transform: impl FnMut(&Array) -> Array) -> Self {
        match self {
            Self::Dense(array) => Self::Dense(transform(array)),
            Self::Quantized(quantized) => Self::Quantized(quantized.map(transform)),
            Self::BlockScaled(blocks) => Self::BlockScaled(blocks.map(transform)),
        }
    }
}

impl Matrix {
    pub fn new(storage: Storage) -> Self {
        Self { storage, transposed: OnceCell::new(), is_arranged: Cell::new(false) }
    }

    pub fn rows(&self) -> usize {
        self.arrays()[0].dim(-2)
    }

    pub fn columns(&self) -> usize {
        match &self.storage {
            Storage::Dense(array) => array.dim(-1),
            Storage::Quantized(quantized) => quantized.scales.dim(-1) * quantized.group,
            Storage::BlockScaled(blocks) => blocks.columns(),
        }
    }

    /// How many matrices are stacked: one, if it is not a stack.
    pub fn count(&self) -> usize {
        let array = self.arrays()[0];
        if array.rank() == 3 { array.dim(0) } else { 1 }
    }

    pub fn arrays(&self) -> Vec<&Array> {
        self.storage.arrays()
    }
}

/// Matrices that read one input and write side by side. There is one part unless they are quantised differently.
#[derive(Debug, Clone)]
pub struct Linear {
    pub parts: Vec<Matrix>,
    /// Over the outputs of all the parts.
    pub bias: Option<Array>,
    /// The adapters that change it, for the rows of its input that use them.
    pub lora: LoraSet,
}

impl Linear {
    pub fn new(parts: Vec<Matrix>, bias: Option<Array>) -> Self {
        Self { parts, bias, lora: LoraSet::default() }
    }

    pub fn inputs(&self) -> usize {
        self.parts[0].columns()
    }

    /// Before any gated activation halves them.
    pub fn outputs(&self) -> usize {
        self.parts.iter().map(Matrix::rows).sum()
    }
}

/// RMS norm, or layer norm if `centered`, over each consecutive `span` of columns.
#[derive(Debug, Clone)]
pub struct Norm {
    pub centered: bool,
    pub span: usize,
    pub eps: f32,
    /// Either `span` long and shared by every span, or one for each column.
    pub weight: Array,
    /// As long as the weight. Only a centred norm has one.
    pub bias: Option<Array>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    SquaredRelu,
    /// `x sigmoid(alpha x)` of the gate capped at `limit`, times one more than the up projection clamped to `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

/// What `pointwise` does to each value.
#[derive(Debug, Clone, Copy)]
pub enum Pointwise<'a> {
    /// By a factor for each value, or by an f32 `[tokens, 1]`.
    Multiply(&'a HiddenStates),
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

/// What `linear` does around its matmul: `residual + scale * sigmoid(gate) * activate(W norm(x) + bias)`.
#[derive(Debug, Clone, Copy)]
pub struct Fused<'a> {
    /// Its span is the input's whole width.
    pub norm: Option<&'a Norm>,
    pub activation: Option<Activation>,
    /// The first half of the outputs is activated and multiplied by the second half.
    pub gated: bool,
    pub scale: f32,
    /// `[tokens, 1]`, in f32.
    pub gate: Option<&'a HiddenStates>,
    pub residual: Option<&'a HiddenStates>,
    /// Gives f32, as logits need, rather than the activation type.
    pub f32_output: bool,
}

impl Default for Fused<'_> {
    fn default() -> Self {
        Self { norm: None, activation: None, gated: false, scale: 1.0, gate: None, residual: None, f32_output: false }
    }
}

impl Fused<'_> {
    pub fn output_width(&self, linear: &Linear) -> usize {
        linear.outputs() / if self.gated { 2 } else { 1 }
    }
}

/// What `norm` does around the norm: `scale * (residual + silu(gate_after) * norm(x * silu(gate_before)))`.
#[derive(Debug, Clone, Copy, Default)]
pub struct AroundNorm<'a> {
    pub gate_before: Option<&'a HiddenStates>,
    pub gate_after: Option<&'a HiddenStates>,
    pub residual: Option<&'a HiddenStates>,
    pub scale: Option<f32>,
}
