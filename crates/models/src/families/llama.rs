//! Llama, and the Mistral models that differ from it by a window or by queries that grow with position.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Attention;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, NormKind, Rotary, SelfAttention, TextBuilder},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(&config.with_defaults(json!({ "max_position_embeddings": 2048, "num_attention_heads": 32 })), root, false)
}

pub fn build_mistral(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096 });
    decoder(&config.with_defaults(defaults), root, true)
}

pub fn build_ministral3(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(&config.with_defaults(json!({ "head_dim": 128, "rms_norm_eps": 1e-5 })), root, true)
}

fn decoder(config: &Config, root: &Weights, slides: bool) -> Result<Decoder> {
    let text = TextBuilder::new(config, root, NormKind::Rms)?;
    let rope = text.rope()?;
    let windows = text.windows(|_| slides)?;
    let query_scaling = Rotary::query_scaling(&Rotary::parameters(config)?)?;
    text.decoder(|index, layer| {
        let spec = Attention { window: windows[index], query_scaling, ..text.attention(Some(&rope)) };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        Ok(Layer::new(attention, text.mlp(layer, config.flag("mlp_bias")?)?))
    })
}
