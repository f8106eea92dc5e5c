//! gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU.

use std::convert::identity;

use anyhow::Result;
use serde_json::json;
use tailrace_ops::{Activation, Attention, HiddenStates, Linear, Norm, Router};

use crate::{
    Config,
    decoder::Decoder,
    layers::{
        Biases, ExpertRows, FeedForward, ForwardContext, Layer, MoeShape, NormKind, RoutedExperts, SelfAttention,
        TextBuilder, exact_vector, softmax_top_k,
    },
    weights::{Precision, Rows, Weights},
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let mut config = config.with_defaults(json!({
        "attention_bias": true, "head_dim": 64, "max_position_embeddings": 131_072, "num_experts_per_tok": 4,
        "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "sliding_window": 128,
    }));
    if !config.has("rope_scaling") && !config.has("rope_parameters") {
        let yarn =
            json!({ "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 });
        config = config.with(json!({ "rope_scaling": yarn }));
    }
    let text = TextBuilder::new(&config, root, NormKind::Rms)?;
    let rope = text.rope()?;
    let windows = text.windows(|index| index.is_multiple_of(2))?;
    let shape = softmax_top_k(&text, "intermediate_size", true)?;
    let activation = Activation::ClampedSwiglu {
        alpha: config.or("swiglu_alpha", 1.702)?,
        limit: config.or("swiglu_limit", 7f32)?.abs(),
    };
    text.decoder(|index, layer| {
        let sinks = Some(exact_vector(&layer.at("self_attn.sinks"), text.heads, identity)?);
        let spec = Attention { window: windows[index], sinks, ..text.attention(Some(&rope)) };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        let weights = layer.at("mlp");
        let mut experts = find_experts(&weights.at("experts"), &shape, text.hidden)?.into_iter();
        let moe = BiasedMoe {
            norm: text.norm(&layer.at("post_attention_layernorm"))?,
            gate: weights.with_precision(Precision::AtLeast8Bits).at("router").linear(
                shape.experts,
                text.hidden,
                true,
            )?,
            router: shape.router.clone(),
            experts: RoutedExperts::load(&weights, &shape, activation, |_| {
                Ok(experts.next().expect("each expert was found"))
            })?,
        };
        Ok(Layer::new(attention, moe))
    })
}

/// Gate and up are apart as MLX saves them. Otherwise they alternate: as rows if they are packed, and else as columns.
fn find_experts(weights: &Weights, shape: &MoeShape, hidden: usize) -> Result<Vec<ExpertRows>> {
    let count = shape.experts;
    let inner = shape.inner;
    let member = |rows: &Rows, expert: usize| rows.slice(expert * rows.count() / count, rows.count() / count);
    let bias_rows = |values: Vec<f32>| {
        weights.with_precision(Precision::AsStored).computed(&[count, values.len() / count], || Ok(values))
    };
    let is_split = weights.at("gate_proj").exists();
    let is_transposed = !is_split && !weights.at("gate_up_proj_blocks").exists();

    let gate_up_bias = if is_split {
        let [gate, up] = ["gate_proj.bias", "up_proj.bias"].map(|name| weights.at(name).floats(&[count, inner]));
        gate?.chunks(inner).zip(up?.chunks(inner)).flat_map(|(gate, up)| [gate, up].concat()).collect()
    } else {
        let paired = weights.at("gate_up_proj_bias").floats(&[count, 2 * inner])?;
        paired
            .chunks(2 * inner)
            .flat_map(|own| own.iter().step_by(2).chain(own[1..].iter().step_by(2)))
            .copied()
            .collect()
    };
    let down_bias = weights.at(if is_split { "down_proj.bias" } else { "down_proj_bias" }).floats(&[count, hidden])?;
    let biases = [bias_rows(gate_up_bias)?, bias_rows(down_bias)?];

    let stack = |name, outputs, inputs| {
        weights.at(name).rows(&if is_transposed { [count, inputs, outputs] } else { [count, outputs, inputs] })
    };
    let gate_up = if is_split {
        vec![stack("gate_proj", inner, hidden)?, stack("up_proj", inner, hidden)?]
    } else {
        vec![stack("gate_up_proj", 2 * inner, hidden)?]
    };
    let down = stack("down_proj", hidden, inner)?;
    let expert = |expert| {
        let mut gate_up: Vec<Rows> = gate_up.iter().map(|stack| member(stack, expert)).collect();
        let mut down = member(&down, expert);
        if is_transposed {
            gate_up = [0, 1].map(|first| weights.columns(gate_up[0].clone(), first, 2, inner)).into();
            down = weights.columns(down, 0, 1, hidden);
        } else if !is_split {
            gate_up = (0..2 * inner).map(|row| gate_up[0].slice(row % inner * 2 + row / inner, 1)).collect();
        }
        ExpertRows { gate_up, down, biases: Some(biases.each_ref().map(|rows| member(rows, expert))) }
    };
    Ok((0..count).map(expert).collect())
}

struct BiasedMoe {
    norm: Norm,
    gate: Linear,
    router: Router,
    experts: RoutedExperts,
}

impl FeedForward for BiasedMoe {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let [x, logits] = ops.norm_and_logits(x, &self.norm, &self.gate);
        let routing = ops.route(&logits, &self.router);
        self.experts.add_to(ops, &x, &routing, 1.0, residual)
    }
}
