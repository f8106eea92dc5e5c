//! The dense feed-forward block.

use anyhow::Result;
use tailrace_ops::{Activation, Fused, HiddenStates, Linear, Norm, Ops};

use super::{FeedForward, ForwardContext, HParams, Output};
use crate::weights::Weights;

pub struct Mlp {
    /// A shared expert has none, because the MoE layer has already normalised its input.
    norm: Option<Norm>,
    up: Linear,
    activation: Activation,
    gated: bool,
    pub output: Output,
}

impl Mlp {
    /// From `gate_proj`, `up_proj` and `down_proj`, under those names or others, or with the first two fused.
    pub fn gated(hparams: &HParams, norm: Option<Norm>, weights: &Weights, inner: usize, biased: bool) -> Result<Self> {
        let up = match weights.at_any(&["input_linear", "gate_up_proj"]) {
            fused if fused.exists() => fused.linear(2 * inner, hparams.hidden, biased)?,
            _ if weights.at("w1").exists() => {
                weights.joined(&[("w1", inner), ("w3", inner)], hparams.hidden, biased)?
            }
            _ => weights.joined(&[("gate_proj", inner), ("up_proj", inner)], hparams.hidden, biased)?,
        };
        let output = hparams.output(&weights.at_any(&["down_proj", "output_linear", "w2"]), inner, biased)?;
        Ok(Self { norm, up, activation: hparams.activation, gated: true, output })
    }

    /// Two biased matmuls with an activation between them.
    pub fn plain(hparams: &HParams, norm: Norm, matrices: [Weights; 2], inner: usize) -> Result<Self> {
        Self::ungated(hparams, Some(norm), matrices, inner, true)
    }

    pub fn ungated(
        hparams: &HParams,
        norm: Option<Norm>,
        [up, down]: [Weights; 2],
        inner: usize,
        biased: bool,
    ) -> Result<Self> {
        let up = up.linear(inner, hparams.hidden, biased)?;
        let output = hparams.output(&down, inner, biased)?;
        Ok(Self::of(norm, up, hparams.activation, output))
    }

    /// With no gate, from parts that are already loaded.
    pub fn of(norm: Option<Norm>, up: Linear, activation: Activation, output: Output) -> Self {
        Self { norm, up, activation, gated: false, output }
    }

    /// The input of the last matmul.
    pub fn inner(&self, ops: &Ops, x: &HiddenStates) -> HiddenStates {
        let norm = self.norm.as_ref();
        let activation = Some(self.activation);
        ops.linear(x, &self.up, Fused { norm, activation, gated: self.gated, ..Fused::default() })
    }
}

impl FeedForward for Mlp {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        self.output.add_to(context.ops, &self.inner(context.ops, x), residual)
    }
}
