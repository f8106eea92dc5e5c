//! Phi-3 and Phi-4: Llama with fused projections, and LongRoPE.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Attention;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, NormKind, Positions, Rotary, SelfAttention, TextBuilder},
    weights::Weights,
};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "max_position_embeddings": 4096, ORIGINAL_LENGTH: 4096, "rms_norm_eps": 1e-5 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Rms)?;
    let parameters = Rotary::parameters(&text.config)?;
    let kind = parameters.or(parameters.spelling(&["rope_type", "type"]), "default".to_string())?;
    // Early checkpoints call LongRoPE by the other two names.
    let positions = match kind.as_str() {
        "longrope" | "su" | "yarn" => Positions::long_rope(&text, text.config.size(ORIGINAL_LENGTH)?, None)?,
        _ => Positions::plain(&text)?,
    };
    let windows = text.windows(|_| true)?;
    let mut decoder = text.decoder_within(positions.context_length, Ok, |index, layer| {
        let spec = Attention { window: windows[index], ..text.attention(Some(&positions.rope)) };
        let norm = text.norm(&layer.at("input_layernorm"))?;
        let matrices = [layer.at("self_attn.qkv_proj"), layer.at("self_attn.o_proj")];
        Ok(Layer::new(SelfAttention::fused(&text, norm, matrices, spec, Biases::all(false))?, text.mlp(layer, false)?))
    })?;
    decoder.spec.short_context = positions.short_context;
    Ok(decoder)
}
