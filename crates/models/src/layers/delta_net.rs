//! The Gated DeltaNet mixer.

use std::convert::identity;

use anyhow::{Result, ensure};
use tailrace_ops::{AroundNorm, Conv, Fused, GatedDelta, HiddenStates, LayerCacheSpec, Linear, Norm};

use super::{
    ForwardContext, HParams, Mixer, NormKind, Output, TextBuilder,
    hparams::{conv, exact_vector},
};
use crate::weights::Weights;

/// Gives the queries, keys, values and gates, then each head's step, then each head's beta.
type LoadInput = fn(&Weights, DeltaShape, usize) -> Result<Linear>;

pub struct DeltaNet {
    norm: Norm,
    rule: DeltaRule,
}

/// The mixer without the norm before it.
pub struct DeltaRule {
    /// The convolution's input, then the gate, then each head's step and beta.
    input: Linear,
    conv: Conv,
    delta: GatedDelta,
    pub gated_norm: Norm,
    pub output: Output,
}

#[derive(Clone, Copy)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_heads: usize,
    pub value_dim: usize,
}

impl DeltaRule {
    pub fn load(text: &TextBuilder, layer: &Weights, input: LoadInput) -> Result<Self> {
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
            input: input(&weights, DeltaShape { key_heads, key_dim, value_heads, value_dim }, text.hidden)?,
            conv: conv(&weights.at("conv1d"), channels, config.size("linear_conv_kernel_dim")?, false)?,
            delta: GatedDelta { key_heads, value_heads, key_dim, value_dim, rate, dt_bias, shaped: Default::default() },
            gated_norm: HParams { norm_kind: NormKind::Rms, ..text.hparams }
                .norm_over(&weights.at("norm"), value_dim)?,
            output: text.output(&weights.at("out_proj"), inner, false)?,
        })
    }

    pub fn cache_spec(&self) -> LayerCacheSpec {
        let matrices = [self.delta.value_heads, self.delta.value_dim, self.delta.key_dim];
        LayerCacheSpec::Recurrent { conv: [self.conv.taps() - 1, self.conv.channels()], matrices }
    }

    /// The input of the gated norm, and its gate.
    pub fn recur(&self, context: &mut ForwardContext, x: &HiddenStates, norm: Option<&Norm>) -> [HiddenStates; 2] {
        let ForwardContext { ops, cache_layer: layer, .. } = *context;
        let widths = [self.conv.channels(), self.delta.value_heads * self.delta.value_dim, 2 * self.delta.value_heads];
        let [qkv, gate, dt_beta] = ops.linear(x, &self.input, Fused { norm, ..Fused::default() }).split(widths);
        let qkv = ops.conv(&qkv, &self.conv, context.batch, layer);
        [ops.gated_delta(&qkv, &dt_beta, &self.delta, context.batch, layer), gate]
    }
}

impl DeltaNet {
    pub fn load(text: &TextBuilder, layer: &Weights, input: LoadInput) -> Result<Self> {
        Ok(Self { rule: DeltaRule::load(text, layer, input)?, norm: text.norm(&layer.at("input_layernorm"))? })
    }
}

impl Mixer for DeltaNet {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        Some(self.rule.cache_spec())
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let [y, gate] = self.rule.recur(context, x, Some(&self.norm));
        let y = ops.norm(&y, &self.rule.gated_norm, AroundNorm { gate_after: Some(&gate), ..AroundNorm::default() });
        self.rule.output.add_to(ops, &y, x)
    }
}
