//! Qwen3.5 and 3.6: mostly Gated DeltaNet, with gated attention every few layers.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::Attention;

use super::qwen::with_shared_expert;
use crate::{
    Config,
    decoder::Decoder,
    layers::{DeltaNet, FeedForward, Layer, Mixer, Moe, NormKind, Rotary, SelfAttention, TextBuilder},
    weights::Weights,
};

pub fn build_dense(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(config, root, |text, layer| Ok(Box::new(text.mlp(layer, false)?)))
}

pub fn build_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(config, root, |text, layer| Ok(Box::new(Moe::load(text, layer, &with_shared_expert(text, true)?)?)))
}

fn decoder(
    config: &Config,
    root: &Weights,
    feed_forward: fn(&TextBuilder, &Weights) -> Result<Box<dyn FeedForward>>,
) -> Result<Decoder> {
    let config =
        config.with_defaults(json!({ "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4 }));
    let mut text = TextBuilder::new(&config, root, NormKind::RmsOnePlus)?;
    ensure!(!config.flag("attention_bias")?, "`attention_bias` is not supported in this family");
    let interval = config.size("full_attention_interval")?;
    let by_interval = || (1..=text.layers).map(|number| !number.is_multiple_of(interval)).collect();
    let is_linear = text.layer_types(&["linear_attention"])?.unwrap_or_else(by_interval);
    // Checkpoints converted by MLX store `1 + weight` for each norm. Their conv weights end in an axis of length one.
    let conv = |index| text.body.at("layers").at(index).at("linear_attn.conv1d.weight").shape();
    if (0..text.layers).find_map(conv).is_some_and(|shape| shape.last() == Some(&1)) {
        text.hparams.norm_kind = NormKind::Rms;
    }

    let mut rotary = Rotary::read(&config, text.head_dim)?;
    let sections: [usize; 3] = Rotary::parameters(&config)?.or("mrope_section", [11, 11, 10])?;
    for (pair, axis) in rotary.axes.iter_mut().enumerate() {
        *axis = if pair < 3 * sections[pair % 3] { pair as u32 % 3 } else { 0 };
    }
    let rope = rotary.upload(root.loader.ops);

    text.decoder(|index, layer| {
        let mixer: Box<dyn Mixer> = if is_linear[index] {
            Box::new(DeltaNet::load(&text, layer)?)
        } else {
            Box::new(gated_attention(&text, layer, text.attention(Some(&rope)))?)
        };
        Ok(Layer { mixer, feed_forward: feed_forward(&text, layer)?, parallel: false })
    })
}

/// `q_proj` holds each head's query and then its gate. Loading gathers the queries first and the gates last.
fn gated_attention(text: &TextBuilder, layer: &Weights, spec: Attention) -> Result<SelfAttention> {
    let weights = layer.at("self_attn");
    let dim = text.head_dim;
    let paired = weights.at("q_proj").rows(&[2 * text.heads * dim, text.hidden])?;
    let [queries, gates] =
        [0, dim].map(|first| (0..text.heads).map(|head| paired.slice(2 * head * dim + first, dim)).collect());
    let [keys, values] = ["k_proj", "v_proj"].map(|name| weights.at(name).rows(&[text.kv_heads * dim, text.hidden]));
    Ok(SelfAttention {
        norm: text.norm(&layer.at("input_layernorm"))?,
        qkv: weights.assemble([queries, vec![keys?, values?], gates].concat(), None)?,
        full_width_norms: None,
        spec: text.with_head_norms(spec, &weights, ["q_norm", "k_norm"])?,
        output: text.output(&weights.at("o_proj"), text.heads * dim, false)?,
    })
}
