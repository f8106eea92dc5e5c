//! Llama 4's text model: attention in fixed chunks, some layers with no RoPE, and one expert that is weighed on its input.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::{Attention, HiddenStates, Linear, Norm, Pointwise, QueryScaling, Router, Scoring};

use crate::{
    Config,
    decoder::Decoder,
    layers::{
        Biases, FeedForward, ForwardContext, Layer, Mlp, MoeShape, NormKind, Rotary, RoutedExperts, SelfAttention,
        TextBuilder, find_experts, softmax_top_k,
    },
    weights::{Precision, Weights},
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let config = config.with_defaults(json!({
        "attention_chunk_size": 8192, "floor_scale": 8192, "head_dim": 128, "interleave_moe_layer_step": 1,
        "max_position_embeddings": 131_072, "num_experts_per_tok": 1, "num_key_value_heads": 8, "num_local_experts": 16,
        "rms_norm_eps": 1e-5, "rope_theta": 5e5,
    }));
    let text = TextBuilder::new(&config, root, NormKind::Rms)?;
    let rope = Rotary { interleaved: true, ..Rotary::read(&config, text.head_dim)? }.upload(root.loader.ops);
    let rotates = text.rope_layers()?;
    let chunk_size = config.optional_size("attention_chunk_size")?;
    let is_chunked = text.layer_types(&["chunked_attention"])?.unwrap_or_else(|| rotates.clone());
    // The first checkpoints spell this flag as a number.
    let is_tuned = config
        .or("attn_temperature_tuning", true)
        .or_else(|_| config.get("attn_temperature_tuning").map(|it: u32| it > 0))?;
    let scaling = QueryScaling { beta: config.or("attn_scale", 0.1)?, period: config.size("floor_scale")?, offset: 1 };
    let step = config.size("interleave_moe_layer_step")?;
    let moe_layers: Vec<usize> = config.or("moe_layers", (step - 1..text.layers).step_by(step).collect())?;

    text.decoder(|index, layer| {
        let window = chunk_size.filter(|_| is_chunked[index]);
        let head_norm =
            (rotates[index] && config.or("use_qk_norm", true)?).then(|| text.weightless_norm(layer, text.head_dim));
        let spec = Attention {
            window,
            chunked: window.is_some(),
            query_norm: head_norm.clone(),
            key_norm: head_norm,
            norm_after_rope: true,
            query_scaling: (is_tuned && !rotates[index]).then_some(scaling),
            ..text.attention(rotates[index].then_some(&rope))
        };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        let norm = text.norm(&layer.at("post_attention_layernorm"))?;
        let weights = layer.at("feed_forward");
        Ok(if moe_layers.contains(&index) {
            Layer::new(attention, OneExpert::load(&text, norm, &weights)?)
        } else {
            Layer::new(
                attention,
                Mlp::gated(&text, Some(norm), &weights, config.size("intermediate_size_mlp")?, false)?,
            )
        })
    })
}

struct OneExpert {
    norm: Norm,
    gate: Linear,
    router: Router,
    experts: RoutedExperts,
    shared: Mlp,
}

impl OneExpert {
    fn load(text: &TextBuilder, norm: Norm, weights: &Weights) -> Result<Self> {
        let shape = MoeShape { is_transposed: true, ..softmax_top_k(text, "intermediate_size", false)? };
        ensure!(shape.router.top_k == 1, "`num_experts_per_tok` must be 1 in this family");
        Ok(Self {
            norm,
            gate: weights.with_precision(Precision::AtLeast8Bits).at("router").linear(
                shape.experts,
                text.hidden,
                false,
            )?,
            router: Router { scoring: Scoring::Sigmoid, ..shape.router.clone() },
            experts: RoutedExperts::load(
                weights,
                &shape,
                text.activation,
                find_experts(weights, &shape, text.hidden)?,
            )?,
            shared: Mlp::gated(text, None, &weights.at("shared_expert"), shape.inner, false)?,
        })
    }
}

impl FeedForward for OneExpert {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let [x, logits] = ops.norm_and_logits(x, &self.norm, &self.gate);
        let weight = HiddenStates::new(ops.route(&logits, &self.router).weights);
        // The same expert with a weight of one, since its input carries the weight.
        let routing = ops.route(&logits, &Router { scoring: Scoring::Softmax, normalize: true, ..self.router.clone() });
        let y = self.experts.add_to(ops, &ops.pointwise(&x, Pointwise::Multiply(&weight)), &routing, 1.0, residual);
        self.shared.add_to(context, &x, &y)
    }
}
