//! SmolLM3: Llama with no RoPE in every few layers.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Attention;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, NormKind, SelfAttention, TextBuilder},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Rms)?;
    let rope = text.rope()?;
    let rotates = text.rope_layers()?;
    let uses_windows = config.flag("use_sliding_window")?;
    let windows = text.windows(|index| uses_windows && !rotates[index])?;
    text.decoder(|index, layer| {
        let spec = Attention { window: windows[index], ..text.attention(rotates[index].then_some(&rope)) };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        Ok(Layer::new(attention, text.mlp(layer, config.flag("mlp_bias")?)?))
    })
}
