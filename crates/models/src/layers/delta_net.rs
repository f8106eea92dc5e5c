//! The Gated DeltaNet mixer.

use std::convert::identity;

use anyhow::{Result, ensure};
use tailrace_ops::{AroundNorm, Conv, GatedDelta, HiddenStates, LayerCacheSpec, Linear, Norm};

use super::{
    ForwardContext, HParams, Mixer, NormKind, Output, TextBuilder,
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

#[derive(Clone, Copy)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_heads: usize,
    pub value_dim: usize,
}

impl DeltaNet {
    /// `input` gives the queries, keys, values and gates, then each head's step, then each head's beta.
    pub fn load(
        text: &TextBuilder,
        layer: &Weights,
        input: fn(&Weights, DeltaShape, usize) -> Result<Linear>,
    ) -> Result<Self> {
        let config = &text.config;
        let weights = layer.at("linear_attn");
        let key_heads = config.size("linear_num_key_heads")?;
        let key_dim = config.size("linear_key_head_dim")?;
        let value_heads = config.size("linear_num_value_heads")?;
        let value_dim = config.size("linear_value_head_dim")?;
        ensure!(value_heads.is_multiple_of(key_heads), "`linear_num_value_heads` is not a multiple of the key heads");
        config.expect_silu("hidden_act")?;
        let inner = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + inner;
        let rate = exact_vector(&weights.at("A_log"), value_heads, |log| -log.exp())?;
        let dt_bias = exact_vector(&weights.at("dt_bias"), value_heads, identity)?;
        Ok(Self {
            norm: text.norm(&layer.at("input_layernorm"))?,
            input: input(&weights, DeltaShape { key_heads, key_dim, value_heads, value_dim }, text.hidden)?,
            conv: conv(&weights.at("conv1d"), channels, config.size("linear_conv_kernel_dim")?, false)?,
            delta: GatedDelta { key_heads, value_heads, key_dim, value_dim, rate, dt_bias, shaped: Default::default() },
            gated_norm: HParams { norm_kind: NormKind::Rms, ..text.hparams }
                .norm_over(&weights.at("norm"), value_dim)?,
            output: text.output(&weights.at("out_proj"), inner, false)?,
        })
    }
}

impl Mixer for DeltaNet {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        let matrices = [self.delta.value_heads, self.delta.value_dim, self.delta.key_dim];
        Some(LayerCacheSpec::Recurrent { conv: [self.conv.taps() - 1, self.conv.channels()], matrices })
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ForwardContext { ops, cache_layer: layer, .. } = *context;
        let widths = [self.conv.channels(), self.delta.value_heads * self.delta.value_dim, 2 * self.delta.value_heads];
        let [qkv, gate, dt_beta] = ops.linear(x, &self.input, normed(&self.norm)).split(widths);
        let y = ops.gated_delta(
            &ops.conv(&qkv, &self.conv, context.batch, layer),
            &dt_beta,
            &self.delta,
            context.batch,
            layer,
        );
        let y = ops.norm(&y, &self.gated_norm, AroundNorm { gate_after: Some(&gate), ..AroundNorm::default() });
        self.output.add_to(ops, &y, x)
    }
}
