//! Phi-3.5-MoE: layer norms, biases, and sparse-mixer routing.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::{Attention, Scoring};

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Moe, NormKind, SelfAttention, TextBuilder, softmax_top_k},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Layer)?;
    let rope = text.rope()?;
    let windows = text.windows(|_| true)?;
    let mut experts = softmax_top_k(&text, "intermediate_size", false)?;
    experts.router.scoring = Scoring::SparseMixer { jitter: config.or("router_jitter_noise", 0.01)? };
    text.decoder(|index, layer| {
        let spec = Attention { window: windows[index], ..text.attention(Some(&rope)) };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        Ok(Layer::new(attention, Moe::load(&text, layer, &experts)?))
    })
}
