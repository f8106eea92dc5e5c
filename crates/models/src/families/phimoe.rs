//! Phi-3.5-MoE: layer norms, biases, and sparse-mixer routing.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::{Attention, Scoring};

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Moe, NormKind, Positions, Rotary, SelfAttention, TextBuilder, softmax_top_k},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Layer)?;
    let positions = positions(&text)?;
    let windows = text.windows(|_| true)?;
    let mut experts = softmax_top_k(&text, "intermediate_size", false)?;
    experts.router.scoring = Scoring::SparseMixer { jitter: config.or("router_jitter_noise", 0.01)? };
    let mut decoder = text.decoder_within(positions.context_length, Ok, |index, layer| {
        let spec = Attention { window: windows[index], ..text.attention(Some(&positions.rope)) };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        Ok(Layer::new(attention, Moe::load(&text, layer, &experts)?))
    })?;
    decoder.spec.short_context = positions.short_context;
    Ok(decoder)
}

/// Past the original context it takes `long_factor`, as the config means it to. transformers 5.27 overlooks that
/// in this family, and changes only the scale.
fn positions(text: &TextBuilder) -> Result<Positions> {
    let parameters = Rotary::parameters(&text.config)?;
    let kind = parameters.or(parameters.spelling(&["rope_type", "type"]), "default".to_string())?;
    if kind != "longrope" && kind != "su" {
        return Positions::plain(text);
    }
    let original = Rotary::context_length(&text.config)?;
    Positions::long_rope(text, original, Some(["short_mscale", "long_mscale"]))
}
