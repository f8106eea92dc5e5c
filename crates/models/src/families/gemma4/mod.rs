//! Gemma 4's text models: dense, with experts, and the E models with per-layer embeddings and shared KV.

mod attention;
mod feed_forward;

use anyhow::{Result, ensure};
use attention::AttentionLoader;
use feed_forward::Gemma4FeedForward;
use serde_json::json;
use tailrace_ops::ImageMask;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Layer, NormKind, PerLayerEmbedding, TextBuilder},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({
        "hidden_size_per_layer_input": 256, "max_position_embeddings": 131_072, "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144,
    });
    decoder(&config.with_defaults(defaults), root, [ImageMask::Ahead, ImageMask::Causal])
}

pub fn build_unified(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults =
        json!({ "max_position_embeddings": 262_144, "sliding_window": 1024, "use_bidirectional_attention": "vision" });
    decoder(
        &config.with_defaults(defaults).with(json!({ "enable_moe_block": false, "hidden_size_per_layer_input": 0 })),
        root,
        [ImageMask::Whole; 2],
    )
}

/// `images` is for windowed layers and then full ones, if the config lets images look both ways.
fn decoder(config: &Config, root: &Weights, images: [ImageMask; 2]) -> Result<Decoder> {
    let config = config.with_defaults(json!({
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "num_attention_heads": 8, "num_key_value_heads": 4,
        "vocab_size": 262_144,
    }));
    let bidirectional: Option<String> = config.optional("use_bidirectional_attention")?;
    ensure!(
        bidirectional.as_deref() != Some("all"),
        "`use_bidirectional_attention` is \"all\", so this model cannot generate text"
    );
    let text = TextBuilder::new(&config, root, NormKind::Rms)?;
    let attention = AttentionLoader::new(&text, if bidirectional.is_some() { images } else { [ImageMask::Causal; 2] })?;
    let per_layer_width = config.or("hidden_size_per_layer_input", 0usize)?;
    let mut decoder = text.decoder(|index, layer| {
        let is_wide = attention.is_shared(index) && config.flag("use_double_wide_mlp")?;
        let inner = config.size("intermediate_size")? * if is_wide { 2 } else { 1 };
        Ok(Layer::new(attention.load(index, layer)?, Gemma4FeedForward::load(&text, layer, inner, per_layer_width)?))
    })?;
    if per_layer_width > 0 {
        decoder.per_layer_embedding = Some(PerLayerEmbedding::load(&text, per_layer_width)?);
        decoder.spec.pad_token = Some(config.or("pad_token_id", 0)?);
    }
    let logit_cap: Option<f32> = config.optional("final_logit_softcapping")?;
    root.loader.footprint.borrow_mut().caps_logits = logit_cap.is_some();
    Ok(Decoder { embedding_scale: (text.hidden as f32).sqrt(), logit_cap, ..decoder })
}
