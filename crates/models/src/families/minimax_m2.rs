//! MiniMax M2: query and key norms over all the heads, and sigmoid routing with a bias.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Scoring;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Moe, NormKind, SelfAttention, TextBuilder, softmax_top_k},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let mut config = config.with_defaults(json!({
        "head_dim": 128, "max_position_embeddings": 196_608, "num_experts_per_tok": 8, "num_key_value_heads": 8, "rope_theta": 5e6,
    }));
    if let Some(width) = config.optional_size("rotary_dim")? {
        config =
            config.with_defaults(json!({ "partial_rotary_factor": width as f64 / config.size("head_dim")? as f64 }));
    }
    let text = TextBuilder::new(&config, root, NormKind::Rms)?;
    let rope = text.rope()?;
    let mut experts = softmax_top_k(&text, "intermediate_size", true)?;
    experts.router.scoring = Scoring::Sigmoid;
    experts.router_bias = Some("e_score_correction_bias");
    text.decoder(|_, layer| {
        let attention = SelfAttention::load(&text, layer, text.attention(Some(&rope)), Biases::all(false))?;
        Ok(Layer::new(attention.with_full_width_norms(&text, layer)?, Moe::load(&text, layer, &experts)?))
    })
}
