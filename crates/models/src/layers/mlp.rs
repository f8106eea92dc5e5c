//! The dense feed-forward block.

use anyhow::Result;
use tailrace_ops::{Activation, Fused, HiddenStates, Linear, Norm, Ops};

use super::{FeedForward, HParams, Output};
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
    /// From `gate_proj`, `up_proj` and `down_proj`, or from Granite's `input_linear` and `output_linear`.
    pub fn gated(hparams: &HParams, norm: Option<Norm>, weights: &Weights, inner: usize, biased: bool) -> Result<Self> {
        let up = match weights.at("input_linear") {
            fused if fused.exists() => fused.linear(2 * inner, hparams.hidden, biased)?,
            _ => weights.joined(&[("gate_proj", inner), ("up_proj", inner)], hparams.hidden, biased)?,
        };
        let output = hparams.output(&weights.at_any(&["down_proj", "output_linear"]), inner, biased)?;
        Ok(Self { norm, up, activation: hparams.activation, gated: true, output })
    }

    /// Two biased matmuls with an activation between them.
    pub fn plain(hparams: &HParams, norm: Norm, [up, down]: [Weights; 2], inner: usize) -> Result<Self> {
        let up = up.linear(inner, hparams.hidden, true)?;
        let output = hparams.output(&down, inner, true)?;
        Ok(Self { norm: Some(norm), up, activation: hparams.activation, gated: false, output })
    }

    /// The input of the last matmul.
    pub(super) fn inner(&self, ops: &Ops, x: &HiddenStates) -> HiddenStates {
        let norm = self.norm.as_ref();
        let activation = Some(self.activation);
        ops.linear(x, &self.up, Fused { norm, activation, gated: self.gated, ..Fused::default() })
    }
}

impl FeedForward for Mlp {
    fn add_to(&self, ops: &Ops, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        self.output.add_to(ops, &self.inner(ops, x), residual)
    }
}
