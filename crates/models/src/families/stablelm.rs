//! StableLM: layer norms, partly rotated heads, and in the larger models, attention beside the MLP.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Norm;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Mlp, NormKind, SelfAttention, TextBuilder},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Layer)?;
    let rope = text.rope()?;
    let biases = Biases { qkv: config.flag("use_qkv_bias")?, output: false };
    text.decoder(|_, layer| {
        let mut spec = text.attention(Some(&rope));
        if config.flag("qk_layernorm")? {
            spec.query_norm = Some(norm_for_each_head(&text, &layer.at("self_attn.q_layernorm"), text.heads)?);
            spec.key_norm = Some(norm_for_each_head(&text, &layer.at("self_attn.k_layernorm"), text.kv_heads)?);
        }
        let attention = SelfAttention::load(&text, layer, spec, biases)?;
        if !config.flag("use_parallel_residual")? {
            return Ok(Layer::new(attention, text.mlp(layer, false)?));
        }
        let mlp = Mlp::gated(
            &text,
            Some(attention.norm.clone()),
            &layer.at("mlp"),
            config.size("intermediate_size")?,
            false,
        )?;
        Ok(Layer { parallel: true, ..Layer::new(attention, mlp) })
    })
}

fn norm_for_each_head(text: &TextBuilder, weights: &Weights, heads: usize) -> Result<Norm> {
    let by_head = (0..heads).map(|head| weights.at("norms").at(head).at("weight").floats(&[text.head_dim]));
    let weight = weights.upload(&by_head.collect::<Result<Vec<_>>>()?.concat());
    Ok(Norm { centered: true, span: text.head_dim, eps: text.eps, weight, bias: None })
}
