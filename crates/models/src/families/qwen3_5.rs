//! Qwen3.5 and 3.6: mostly Gated DeltaNet, with gated attention every few layers.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::{Attention, Linear};

use super::qwen::with_shared_expert;
use crate::{
    Config,
    decoder::Decoder,
    layers::{DeltaNet, DeltaShape, FeedForward, Layer, Mixer, Moe, NormKind, Rotary, SelfAttention, TextBuilder},
    mtp::MtpNames,
    weights::Weights,
};

pub fn build_dense(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(config, root, delta_input, |text, _, layer| Ok(Box::new(text.mlp(layer, false)?)))
}

pub fn build_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(config, root, delta_input, |text, _, layer| {
        Ok(Box::new(Moe::load(text, layer, &with_shared_expert(text, true)?)?))
    })
}

pub(super) fn delta_input(weights: &Weights, shape: DeltaShape, hidden: usize) -> Result<Linear> {
    let heads = shape.value_heads;
    let inner = heads * shape.value_dim;
    let channels = 2 * shape.key_heads * shape.key_dim + inner;
    weights.joined(
        &[("in_proj_qkv", channels), ("in_proj_z", inner), ("in_proj_a", heads), ("in_proj_b", heads)],
        hidden,
        false,
    )
}

pub(super) fn decoder(
    config: &Config,
    root: &Weights,
    delta_input: fn(&Weights, DeltaShape, usize) -> Result<Linear>,
    feed_forward: fn(&TextBuilder, usize, &Weights) -> Result<Box<dyn FeedForward>>,
) -> Result<Decoder> {
    let config =
        config.with_defaults(json!({ "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4 }));
    let mut text = TextBuilder::new(&config, root, NormKind::RmsOnePlus)?;
    let interval = config.size("full_attention_interval")?;
    let by_interval = || (1..=text.layers).map(|number| !number.is_multiple_of(interval)).collect();
    let is_linear = text.layer_types(&["linear_attention"])?.unwrap_or_else(by_interval);
    if stores_norms_whole(&text) {
        text.hparams.norm_kind = NormKind::Rms;
    }

    let rope =
        Rotary::read(&config, text.head_dim)?.with_interleaved_axes(&config, [11, 11, 10])?.upload(root.loader.ops);

    let load_layer = |index, is_linear, layer: &Weights| {
        let mixer: Box<dyn Mixer> = if is_linear {
            Box::new(DeltaNet::load(&text, layer, delta_input)?)
        } else {
            Box::new(gated_attention(&text, layer, text.attention(Some(&rope)))?)
        };
        Ok(Layer { mixer, feed_forward: feed_forward(&text, index, layer)?, parallel: false })
    };
    let decoder = text.decoder(|index, layer| load_layer(index, is_linear[index], layer))?;
    text.with_mtp_head(decoder, MtpNames::Qwen, |layer| load_layer(text.layers - 1, false, layer))
}

/// Checkpoints converted by MLX store `1 + weight` for each norm. Their conv weights end in an axis of length one.
pub(super) fn stores_norms_whole(text: &TextBuilder) -> bool {
    let conv = |index| text.body.at("layers").at(index).at("linear_attn.conv1d.weight").shape();
    (0..text.layers).find_map(conv).is_some_and(|shape| shape.last() == Some(&1))
}

fn gated_attention(text: &TextBuilder, layer: &Weights, spec: Attention) -> Result<SelfAttention> {
    let weights = layer.at("self_attn");
    Ok(SelfAttention {
        norm: text.norm(&layer.at("input_layernorm"))?,
        qkv: gated_projections(text, &weights)?,
        full_width_norms: None,
        spec: text.with_head_norms(spec, &weights, ["q_norm", "k_norm"])?,
        output: text.output(&weights.at("o_proj"), text.heads * text.head_dim, text.config.flag("attention_bias")?)?,
    })
}

/// `q_proj` holds each head's query and then its gate. Loading gathers the queries first and the gates last.
pub(super) fn gated_projections(text: &TextBuilder, weights: &Weights) -> Result<Linear> {
    let dim = text.head_dim;
    let paired = weights.at("q_proj").rows(&[2 * text.heads * dim, text.hidden])?;
    let [queries, gates] =
        [0, dim].map(|first| (0..text.heads).map(|head| paired.slice(2 * head * dim + first, dim)).collect());
    let [keys, values] = ["k_proj", "v_proj"].map(|name| weights.at(name).rows(&[text.kv_heads * dim, text.hidden]));
    let biased = text.config.flag("attention_bias")?;
    let bias = || {
        let read = |name, heads: usize| weights.at(name).at("bias").floats(&[heads * dim]);
        let paired = read("q_proj", 2 * text.heads)?;
        let [queries, gates] =
            [0, 1].map(|first| paired.chunks(dim).skip(first).step_by(2).flatten().copied().collect());
        anyhow::Ok([queries, read("k_proj", text.kv_heads)?, read("v_proj", text.kv_heads)?, gates].concat())
    };
    weights.assemble([queries, vec![keys?, values?], gates].concat(), biased.then(bias).transpose()?)
}
