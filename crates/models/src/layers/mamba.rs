//! The Mamba-2 mixer.

use std::convert::identity;

use anyhow::{Result, ensure};
use serde_json::Value;
use tailrace_ops::{AroundNorm, Conv, HiddenStates, LayerCacheSpec, Linear, Norm, Ssm};

use super::{
    ForwardContext, Mixer, Output, TextBuilder,
    hparams::{conv, exact_vector},
    normed,
};
use crate::weights::Weights;

pub struct Mamba {
    norm: Norm,
    /// The gate, then the convolution's input, then each head's step.
    input: Linear,
    conv: Conv,
    ssm: Ssm,
    gated_norm: Norm,
    output: Output,
}

/// The sizes of a Mamba-2 block, which each family's config spells in its own way.
pub struct MambaShape {
    pub heads: usize,
    pub inner: usize,
    pub groups: usize,
    pub state_dim: usize,
    pub taps: usize,
    pub conv_bias: bool,
    pub projection_bias: bool,
}

impl Mamba {
    pub fn load(text: &TextBuilder, norm: Norm, weights: &Weights, shape: &MambaShape) -> Result<Self> {
        let config = &text.config;
        let MambaShape { heads, inner, groups, state_dim, taps, conv_bias, projection_bias: biased } = *shape;
        ensure!(
            inner.is_multiple_of(heads) && heads.is_multiple_of(groups),
            "the config's {heads} Mamba heads do not divide evenly"
        );
        let channels = inner + 2 * groups * state_dim;
        // Configs spell infinity in several ways, none of them a JSON number, so anything else means no limit.
        let [shortest, longest] = config.or("time_step_limit", [Value::Null, Value::Null])?.map(|limit| limit.as_f64());
        let ssm = Ssm {
            heads,
            head_dim: inner / heads,
            state_dim,
            groups,
            dt_limit: (shortest.unwrap_or(0.0) as f32, longest.unwrap_or(f64::INFINITY) as f32),
            rate: exact_vector(&weights.at("A_log"), heads, |log| -log.exp())?,
            dt_bias: exact_vector(&weights.at("dt_bias"), heads, identity)?,
            skip: exact_vector(&weights.at("D"), heads, identity)?,
        };
        Ok(Self {
            norm,
            input: weights.at("in_proj").linear(inner + channels + heads, text.hidden, biased)?,
            conv: conv(&weights.at("conv1d"), channels, taps, conv_bias)?,
            ssm,
            gated_norm: Norm { span: inner / groups, ..text.norm_over(&weights.at("norm"), inner)? },
            output: text.output(&weights.at("out_proj"), inner, biased)?,
        })
    }
}

impl Mixer for Mamba {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        let matrices = [self.ssm.heads, self.ssm.head_dim, self.ssm.state_dim];
        Some(LayerCacheSpec::Recurrent { conv: [self.conv.taps() - 1, self.conv.channels()], matrices })
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ForwardContext { ops, cache_layer: layer, .. } = *context;
        let widths = [self.ssm.heads * self.ssm.head_dim, self.conv.channels(), self.ssm.heads];
        let [gate, xbc, dt] = ops.linear(x, &self.input, normed(&self.norm)).split(widths);
        let y = ops.ssm(&ops.conv(&xbc, &self.conv, context.batch, layer), &dt, &self.ssm, context.batch, layer);
        let y = ops.norm(&y, &self.gated_norm, AroundNorm { gate_before: Some(&gate), ..AroundNorm::default() });
        self.output.add_to(ops, &y, x)
    }
}
