//! GLM-4.5 and 4.7: DeepSeek V3's experts, with plain attention or, in Lite, latent attention.

use anyhow::{Result, ensure};
use serde_json::json;

use super::deepseek::v3_experts;
use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, LatentAttention, Layer, Moe, NormKind, SelfAttention, TextBuilder},
    mtp::MtpNames,
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({
        "max_position_embeddings": 131_072, "num_experts_per_tok": 8, "num_key_value_heads": 8, "partial_rotary_factor": 0.5,
    });
    let text = text(&config.with_defaults(defaults), root)?;
    let rope = text.rope()?;
    let experts = v3_experts(&text)?;
    let biases = Biases { qkv: config.flag("attention_bias")?, output: false };
    let load_layer = |index, layer: &Weights| {
        let mut spec = text.attention(Some(&rope));
        if config.flag("use_qk_norm")? {
            spec = text.with_head_norms(spec, &layer.at("self_attn"), ["q_norm", "k_norm"])?;
        }
        let attention = SelfAttention::load(&text, layer, spec, biases)?;
        Ok(if index < config.or("first_k_dense_replace", 1)? {
            Layer::new(attention, text.mlp(layer, false)?)
        } else {
            Layer::new(attention, Moe::load(&text, layer, &experts)?)
        })
    };
    text.with_mtp_head(text.decoder(load_layer)?, MtpNames::DeepSeek, |layer| load_layer(text.layers, layer))
}

pub fn build_lite(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({
        "kv_lora_rank": 512, "max_position_embeddings": 202_752, "num_experts_per_tok": 4, "q_lora_rank": 768,
        "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "routed_scaling_factor": 1.8, "v_head_dim": 256,
    });
    let text = text(&config.with_defaults(defaults), root)?;
    let rope = LatentAttention::rope(&text)?;
    let experts = v3_experts(&text)?;
    let usual = (0..text.layers).map(|index| if index == 0 { "dense" } else { "sparse" }.to_string());
    let kinds: Vec<String> = config.or("mlp_layer_types", usual.collect())?;
    ensure!(kinds.len() >= text.layers, "`mlp_layer_types` lists {} of {} layers", kinds.len(), text.layers);
    let load_layer = |index: usize, layer: &Weights| {
        let attention = LatentAttention::load(&text, layer, &rope)?;
        Ok(if kinds[index] == "sparse" {
            Layer::new(attention, Moe::load(&text, layer, &experts)?)
        } else {
            Layer::new(attention, text.mlp(layer, false)?)
        })
    };
    text.with_mtp_head(text.decoder(load_layer)?, MtpNames::DeepSeek, |layer| load_layer(text.layers - 1, layer))
}

fn text<'a>(config: &Config, root: &Weights<'a>) -> Result<TextBuilder<'a>> {
    let defaults = json!({
        "n_shared_experts": 1, "norm_topk_prob": true, "num_nextn_predict_layers": config.or("num_mtp_layers", 1)?,
        "rms_norm_eps": 1e-5, "topk_group": 1,
    });
    TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Rms)
}
