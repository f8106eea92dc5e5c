//! The parameters of routing and of routed experts.

use tailrace_mlx::Array;

use crate::{Activation, Linear, LoraSet, Matrix};

/// Chooses the `top_k` experts with the highest score plus bias, and weighs them by score alone.
#[derive(Debug, Clone)]
pub struct Router {
    pub top_k: usize,
    pub scoring: Scoring,
    /// f32 `[experts]`.
    pub bias: Option<Array>,
    pub groups: Option<Groups>,
    /// Divides the weights by their sum (plus 1e-20).
    pub normalize: bool,
    /// Multiplies the weights last.
    pub scale: f32,
    /// f32 `[experts]`, which multiply them too.
    pub expert_scales: Option<Array>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    /// Takes the best remaining logit `m`, again and again. Its weight is its share of a softmax over the remaining
    /// logits `s` with `(m - s) / max(|s|, m) <= 2 * jitter`. Bias and groups do not apply.
    SparseMixer {
        jitter: f32,
    },
}

/// Experts form `count` consecutive groups, and only those in the best `kept` groups can be chosen.
#[derive(Debug, Clone, Copy)]
pub struct Groups {
    pub count: usize,
    pub kept: usize,
    /// A group ranks by the sum of its best one or two biased scores.
    pub ranked_by: usize,
}

/// Each token's experts, in no particular order.
#[derive(Debug, Clone)]
pub struct Routing {
    /// u32 `[tokens, top_k]`. Routing gives indices inside the stack even when logits are not numbers.
    pub experts: Array,
    /// f32 `[tokens, top_k]`.
    pub weights: Array,
}

impl Routing {
    /// In place of an expert that belongs to another wave.
    pub const SKIP: u32 = u32::MAX;
}

/// The assignments of tokens to experts, in waves. Each item is like [`Routing::experts`], and each assignment is in
/// exactly one. Offload has several waves, and loads the experts of each into the stack as its item is taken.
pub type Waves<'a> = &'a mut dyn ExactSizeIterator<Item = Array>;

/// A stack of MLPs.
#[derive(Debug, Clone)]
pub struct Experts {
    /// Stacks whose outputs are the gate, if there is one, then the up projection. It has no bias.
    pub gate_up: Linear,
    pub down: Matrix,
    /// Dense stacks of one row for each expert: the bias of `gate_up`, then that of `down`.
    pub biases: Option<[Matrix; 2]>,
    pub activation: Activation,
    /// The adapters of `gate_up`, then those of `down`. Their arrays are stacks, and they have no scale or bias.
    pub lora: [LoraSet; 2],
}

impl Experts {
    pub fn is_gated(&self) -> bool {
        self.gate_up.outputs() > self.down.columns()
    }
}
