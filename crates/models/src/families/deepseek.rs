//! DeepSeek V2 and V3, and Mistral Small 4: latent attention, with routed and shared experts.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::{Groups, Scoring};

use crate::{
    Config,
    decoder::Decoder,
    layers::{LatentAttention, Layer, Moe, MoeShape, NormKind, TextBuilder, softmax_top_k},
    mtp::MtpNames,
    weights::Weights,
};

pub fn build_v2(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = TextBuilder::new(
        &config.with_defaults(json!({ "q_lora_rank": 1536, "n_shared_experts": 2 })),
        root,
        NormKind::Rms,
    )?;
    let mut experts = experts(&text, "n_shared_experts", 1)?;
    if config.or("topk_method", "greedy".to_string())? == "greedy" {
        experts.router.groups = None;
    }
    decoder(&text, &experts)
}

pub fn build_v3(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({
        "first_k_dense_replace": 3, "n_group": 8, "n_shared_experts": 1, "norm_topk_prob": true, "q_lora_rank": 1536,
        "routed_scaling_factor": 2.5, "topk_group": 4,
    });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Rms)?;
    decoder(&text, &v3_experts(&text)?)
}

pub fn build_mistral4(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults = json!({ "n_shared_experts": 1, "norm_topk_prob": true, "q_lora_rank": 1024 });
    let text = TextBuilder::new(&config.with_defaults(defaults), root, NormKind::Rms)?;
    decoder(&text, &experts(&text, "n_shared_experts", 2)?)
}

/// Scaled top-k within the best groups, each ranked by its best `ranked_by` experts, beside an ungated shared expert.
pub(super) fn experts(text: &TextBuilder, shared_key: &str, ranked_by: usize) -> Result<MoeShape> {
    let config = &text.config;
    let mut shape = softmax_top_k(text, "moe_intermediate_size", config.flag("norm_topk_prob")?)?;
    shape.router.scale = config.or("routed_scaling_factor", 1.0)?;
    if let Some(count) = config.optional::<usize>("n_group")?.filter(|&count| count > 1) {
        let kept = config.size("topk_group")?;
        let size = shape.experts / count;
        let fits =
            size * count == shape.experts && ranked_by <= size && kept <= count && shape.router.top_k <= kept * size;
        ensure!(fits, "`n_group` and `topk_group` do not fit the number of experts");
        shape.router.groups = Some(Groups { count, kept, ranked_by });
    }
    let shared_inner =
        config.or("moe_shared_expert_intermediate_size", shape.inner)? * config.or(shared_key, 0usize)?;
    shape.shared = (shared_inner > 0).then_some(("mlp.shared_experts", shared_inner));
    Ok(shape)
}

/// The same with sigmoid scores, and a bias that only helps to choose.
pub(super) fn v3_experts(text: &TextBuilder) -> Result<MoeShape> {
    let mut experts = experts(text, "n_shared_experts", 2)?;
    experts.router.scoring = Scoring::Sigmoid;
    experts.router_bias = Some("gate.e_score_correction_bias");
    Ok(experts)
}

fn decoder(text: &TextBuilder, experts: &MoeShape) -> Result<Decoder> {
    let rope = LatentAttention::rope(text)?;
    let dense_layers = text.config.or("first_k_dense_replace", 0)?;
    let load_layer = |index, layer: &Weights| {
        let attention = LatentAttention::load(text, layer, &rope)?;
        Ok(if index < dense_layers {
            Layer::new(attention, text.mlp(layer, false)?)
        } else {
            Layer::new(attention, Moe::load(text, layer, experts)?)
        })
    };
    text.with_mtp_head(text.decoder(load_layer)?, MtpNames::DeepSeek, |layer| load_layer(text.layers, layer))
}
