//! OLMoE, whose query and key norms span all the heads.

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
    let text = TextBuilder::new(&config.with_defaults(json!({ "rms_norm_eps": 1e-5 })), root, NormKind::Rms)?;
    let rope = text.rope()?;
    let experts = softmax_top_k(&text, "intermediate_size", config.flag("norm_topk_prob")?)?;
    text.decoder(|_, layer| {
        let spec = Attention { clip: config.optional("clip_qkv")?, ..text.attention(Some(&rope)) };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        Ok(Layer::new(attention.with_full_width_norms(&text, layer)?, Moe::load(&text, layer, &experts)?))
    })
}
