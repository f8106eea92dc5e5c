//! Phi-3 and Phi-4: Llama with fused projections, and LongRoPE.

use std::rc::Rc;

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::{Attention, Rope};

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, NormKind, Rotary, SelfAttention, TextBuilder},
    weights::Weights,
};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "max_position_embeddings": 4096, ORIGINAL_LENGTH: 4096, "rms_norm_eps": 1e-5 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Rms)?;
    let original = text.config.size(ORIGINAL_LENGTH)?;
    let mut context_length = text.config.size("max_position_embeddings")?;
    let parameters = Rotary::parameters(&text.config)?;
    let kind = parameters.or(parameters.spelling(&["rope_type", "type"]), "default".to_string())?;
    // Early checkpoints call LongRoPE by the other two names.
    let is_long_rope = ["longrope", "su", "yarn"].contains(&kind.as_str());
    let rope = if is_long_rope {
        if root.loader.options.longest_sequence.is_some_and(|longest| longest <= original) {
            context_length = context_length.min(original);
        }
        long_rope(&text, &parameters, original, context_length > original)?
    } else {
        text.rope()?
    };
    let windows = text.windows(|_| true)?;
    let mut decoder = text.decoder_within(context_length, Ok, |index, layer| {
        let spec = Attention { window: windows[index], ..text.attention(Some(&rope)) };
        let norm = text.norm(&layer.at("input_layernorm"))?;
        let matrices = [layer.at("self_attn.qkv_proj"), layer.at("self_attn.o_proj")];
        Ok(Layer::new(SelfAttention::fused(&text, norm, matrices, spec, Biases::all(false))?, text.mlp(layer, false)?))
    })?;
    decoder.spec.short_context = is_long_rope.then_some(original);
    Ok(decoder)
}

/// Both sets of frequencies, or only the short ones if no sequence can outgrow them.
fn long_rope(text: &TextBuilder, parameters: &Config, original: usize, can_outgrow: bool) -> Result<Rc<Rope>> {
    let width = (text.head_dim as f64 * parameters.or("partial_rotary_factor", 1.0)?) as usize;
    ensure!(width <= text.head_dim, "`partial_rotary_factor` cannot be more than 1");
    let with_factors = |key| {
        let factors: Vec<f64> = parameters.get(key)?;
        ensure!(factors.len() == width / 2, "`{key}` must have {} entries", width / 2);
        let overrides = json!({ "rope_type": "longrope", "short_factor": factors, "short_mscale": null, ORIGINAL_LENGTH: original });
        Rotary::over(&parameters.with(overrides), width)
    };
    let ops = text.body.loader.ops;
    let short = with_factors("short_factor")?;
    if !can_outgrow {
        return Ok(short.upload(ops));
    }
    let long = with_factors("long_factor")?;
    let mut rope = ops.rope(&long.frequencies, &long.axes, 0, false, long.scale);
    rope.short_frequencies = Some(ops.upload(&short.frequencies, &[short.frequencies.len()]));
    Ok(Rc::new(rope))
}
