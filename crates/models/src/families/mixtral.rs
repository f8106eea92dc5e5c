//! Mixtral: Mistral with experts.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Attention;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Moe, NormKind, SelfAttention, TextBuilder, softmax_top_k},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Rms)?;
    let rope = text.rope()?;
    let windows = text.windows(|_| true)?;
    let experts = softmax_top_k(&text, "intermediate_size", true)?;
    text.decoder(|index, layer| {
        let spec = Attention { window: windows[index], ..text.attention(Some(&rope)) };
        Ok(Layer::new(SelfAttention::load(&text, layer, spec, Biases::all(false))?, Moe::load(&text, layer, &experts)?))
    })
}
