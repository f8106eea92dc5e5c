//! The Gated DeltaNet mixer.

use std::convert::identity;

use anyhow::Result;
use tailrace_ops::{AroundNorm, Batch, Conv, GatedDelta, HiddenStates, LayerCacheSpec, Linear, Norm, Ops};

use super::{
    HParams, Mixer, NormKind, Output, TextBuilder,
    hparams::{conv, exact_vector},
    normed,
};
use crate::weights::Weights;

pub struct DeltaNet {
    norm: Norm,
    /// The convolution's input, then the gate, then each head's step and beta.
    input: Linear,
    conv: Conv,
    delta: GatedDelta,
    gated_norm: Norm,
    output: Output,
}

impl DeltaNet {
    pub fn load(text: &TextBuilder, layer: &Weights) -> Result<Self> {
        let config = &text.config;
        let weights = layer.at("linear_attn");
        let key_heads = config.size("linear_num_key_heads")?;
        let key_dim = config.size("linear_key_head_dim")?;
        let value_heads = config.size("linear_num_value_heads")?;
        let value_dim = config.size("linear_value_head_dim")?;
        let inner = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + inner;
        let inputs =
            [("in_proj_qkv", channels), ("in_proj_z", inner), ("in_proj_a", value_heads), ("in_proj_b", value_heads)];
        let rate = exact_vector(&weights.at("A_log"), value_heads, |log| -log.exp())?;
        let dt_bias = exact_vector(&weights.at("dt_bias"), value_heads, identity)?;
        Ok(Self {
            norm: text.norm(&layer.at("input_layernorm"))?,
            input: weights.joined(&inputs, text.hidden, false)?,
            conv: conv(&weights.at("conv1d"), channels, config.size("linear_conv_kernel_dim")?, false)?,
            delta: GatedDelta { key_heads, value_heads, key_dim, value_dim, rate, dt_bias, shaped: Default::default() },
            gated_norm: HParams { norm_kind: NormKind::Rms, ..text.hparams }
                .norm_over(&weights.at("norm"), value_dim)?,
            output: text.output(&weights.at("out_proj"), inner, false)?,
        })
    }
}

impl Mixer for DeltaNet {
    fn cache_spec(&self) -> LayerCacheSpec {
        let matrices = [self.delta.value_heads, self.delta.value_dim, self.delta.key_dim];
        LayerCacheSpec::Recurrent { conv: [self.conv.taps() - 1, self.conv.channels()], matrices }
    }

    fn mix(&self, ops: &Ops, x: &HiddenStates, batch: &mut Batch<'_>, layer: usize) -> HiddenStates {
        let widths = [self.conv.channels(), self.delta.value_heads * self.delta.value_dim, 2 * self.delta.value_heads];
        let [qkv, gate, dt_beta] = ops.linear(x, &self.input, normed(&self.norm)).split(widths);
        let y = ops.gated_delta(&ops.conv(&qkv, &self.conv, batch, layer), &dt_beta, &self.delta, batch, layer);
        let y = ops.norm(&y, &self.gated_norm, AroundNorm { gate_after: Some(&gate), ..AroundNorm::default() });
        self.output.add_to(ops, &y, x)
    }
}
