//! The Mamba-2 mixer.

use std::convert::identity;

use anyhow::{Result, ensure};
use serde_json::Value;
use tailrace_ops::{AroundNorm, Batch, Conv, HiddenStates, LayerCacheSpec, Linear, Norm, Ops, Ssm};

use super::{
    Mixer, Output, TextBuilder,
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

impl Mamba {
    pub fn load(text: &TextBuilder, layer: &Weights) -> Result<Self> {
        let config = &text.config;
        let weights = layer.at("mamba");
        let heads = config.size("mamba_n_heads")?;
        let groups = config.size("mamba_n_groups")?;
        let state_dim = config.size("mamba_d_state")?;
        let inner = config.size("mamba_expand")? * text.hidden;
        ensure!(inner.is_multiple_of(heads) && heads.is_multiple_of(groups), "`mamba_n_heads` does not divide evenly");
        let channels = inner + 2 * groups * state_dim;
        let biased = config.flag("mamba_proj_bias")?;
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
            norm: text.norm(&layer.at("input_layernorm"))?,
            input: weights.at("in_proj").linear(inner + channels + heads, text.hidden, biased)?,
            conv: conv(
                &weights.at("conv1d"),
                channels,
                config.size("mamba_d_conv")?,
                config.or("mamba_conv_bias", true)?,
            )?,
            ssm,
            gated_norm: Norm { span: inner / groups, ..text.norm_over(&weights.at("norm"), inner)? },
            output: text.output(&weights.at("out_proj"), inner, biased)?,
        })
    }
}

impl Mixer for Mamba {
    fn cache_spec(&self) -> LayerCacheSpec {
        let matrices = [self.ssm.heads, self.ssm.head_dim, self.ssm.state_dim];
        LayerCacheSpec::Recurrent { conv: [self.conv.taps() - 1, self.conv.channels()], matrices }
    }

    fn mix(&self, ops: &Ops, x: &HiddenStates, batch: &mut Batch<'_>, layer: usize) -> HiddenStates {
        let widths = [self.ssm.heads * self.ssm.head_dim, self.conv.channels(), self.ssm.heads];
        let [gate, xbc, dt] = ops.linear(x, &self.input, normed(&self.norm)).split(widths);
        let y = ops.ssm(&ops.conv(&xbc, &self.conv, batch, layer), &dt, &self.ssm, batch, layer);
        let y = ops.norm(&y, &self.gated_norm, AroundNorm { gate_before: Some(&gate), ..AroundNorm::default() });
        self.output.add_to(ops, &y, x)
    }
}
