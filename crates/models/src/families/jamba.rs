//! Jamba: Mamba-1, with attention every few layers and experts every few.

use std::convert::identity;

use anyhow::Result;
use serde_json::json;
use tailrace_mlx::Dtype;
use tailrace_ops::{
    Activation, AroundNorm, Conv, Fused, HiddenStates, LayerCacheSpec, Linear, Norm, Pointwise, SelectiveScan,
};

use crate::{
    Config,
    decoder::Decoder,
    layers::{
        Biases, FeedForward, ForwardContext, Layer, Mixer, Mlp, Moe, NormKind, Output, SelfAttention, TextBuilder,
        conv, exact_vector, normed, softmax_top_k,
    },
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let config = config.with_defaults(json!({
        "attn_layer_offset": 4, "attn_layer_period": 8, "expert_layer_offset": 1, "expert_layer_period": 2,
        "mamba_d_conv": 4, "mamba_d_state": 16, "mamba_expand": 2, "max_position_embeddings": 262_144,
        "num_experts": 16, "num_experts_per_tok": 2, "num_key_value_heads": 8,
    }));
    config.expect_silu("hidden_act")?;
    let text = TextBuilder::new(&config, root, NormKind::Rms)?;
    text.decoder(|index, layer| {
        let has = |kind| {
            anyhow::Ok(
                index % config.size(&format!("{kind}_layer_period"))?
                    == config.get::<usize>(&format!("{kind}_layer_offset"))?,
            )
        };
        let mixer: Box<dyn Mixer> = if has("attn")? {
            Box::new(SelfAttention::load(&text, layer, text.attention(None), Biases::all(false))?)
        } else {
            Box::new(Mamba1::load(&text, layer)?)
        };
        let feed_forward: Box<dyn FeedForward> = if has("expert")? && config.size("num_experts")? > 1 {
            Box::new(Moe::load(&text, layer, &softmax_top_k(&text, "intermediate_size", false)?)?)
        } else {
            let norm = text.norm(&layer.at("pre_ff_layernorm"))?;
            Box::new(Mlp::gated(
                &text,
                Some(norm),
                &layer.at("feed_forward"),
                config.size("intermediate_size")?,
                false,
            )?)
        };
        Ok(Layer { mixer, feed_forward, parallel: false })
    })
}

struct Mamba1 {
    norm: Norm,
    input: Linear,
    gate: Linear,
    conv: Conv,
    /// The steps in low rank, then B and C.
    selection: Linear,
    step_norm: Norm,
    steps: Linear,
    bc_norm: Norm,
    scan: SelectiveScan,
    output: Output,
}

impl Mamba1 {
    fn load(text: &TextBuilder, layer: &Weights) -> Result<Self> {
        let config = &text.config;
        let weights = layer.at("mamba");
        let inner = config.size("mamba_expand")? * text.hidden;
        let state_dim = config.size("mamba_d_state")?;
        let is_auto = config.or("mamba_dt_rank", json!("auto"))? == "auto";
        let rank = if is_auto { text.hidden.div_ceil(16) } else { config.size("mamba_dt_rank")? };
        let biased = config.flag("mamba_proj_bias")?;

        let both = weights.at("in_proj").rows(&[2 * inner, text.hidden])?;
        let bias = biased.then(|| weights.at("in_proj.bias").floats(&[2 * inner])).transpose()?;
        let half = |first: usize| {
            weights.assemble(vec![both.slice(first, inner)], bias.as_ref().map(|bias| bias[first..][..inner].to_vec()))
        };
        let [b, c] = ["b_layernorm.weight", "c_layernorm.weight"].map(|name| weights.at(name).floats(&[state_dim]));
        let rate: Vec<f32> = weights.at("A_log").floats(&[inner, state_dim])?.iter().map(|log| -log.exp()).collect();
        Ok(Self {
            norm: text.norm(&layer.at("input_layernorm"))?,
            input: half(0)?,
            gate: half(inner)?,
            conv: conv(
                &weights.at("conv1d"),
                inner,
                config.size("mamba_d_conv")?,
                config.or("mamba_conv_bias", true)?,
            )?,
            selection: weights.at("x_proj").linear(rank + 2 * state_dim, inner, false)?,
            step_norm: text.norm_over(&weights.at("dt_layernorm"), rank)?,
            steps: weights.at("dt_proj").linear(inner, rank, true)?,
            bc_norm: Norm { span: state_dim, ..text.rms_norm(&weights, &[b?, c?].concat()) },
            scan: SelectiveScan {
                rate: layer.loader.vector(&rate, &[inner, state_dim], Dtype::F32),
                skip: exact_vector(&weights.at("D"), inner, identity)?,
            },
            output: text.output(&weights.at("out_proj"), inner, biased)?,
        })
    }
}

impl Mixer for Mamba1 {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        Some(LayerCacheSpec::Recurrent {
            conv: [self.conv.taps() - 1, self.conv.channels()],
            matrices: self.scan.matrices(),
        })
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ForwardContext { ops, cache_layer: layer, .. } = *context;
        let input = ops.conv(&ops.linear(x, &self.input, normed(&self.norm)), &self.conv, context.batch, layer);
        let [steps, bc] =
            ops.linear(&input, &self.selection, Fused::default()).split([self.step_norm.span, 2 * self.bc_norm.span]);
        let steps = ops.linear(&steps, &self.steps, normed(&self.step_norm));
        let bc = ops.norm(&bc, &self.bc_norm, AroundNorm::default());
        let y = ops.selective_scan([&input, &steps, &bc], &self.scan, context.batch, layer);
        let gate = ops.linear(x, &self.gate, Fused { activation: Some(Activation::Silu), ..normed(&self.norm) });
        self.output.add_to(ops, &ops.pointwise(&y, Pointwise::Multiply(&gate)), x)
    }
}
