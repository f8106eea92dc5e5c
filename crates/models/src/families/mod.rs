//! One file for each family, and the table that finds it from `model_type`.

mod bailing_moe;
mod common;
mod deepseek;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod hunyuan;
mod jamba;
mod lfm2;
mod llama;
mod llama4;
mod minimax_m2;
mod mixtral;
mod nemotron_h;
mod olmoe;
mod phi3;
mod phimoe;
mod qwen;
mod qwen3_5;
mod qwen3_next;
mod qwen4;
mod smollm3;
mod stablelm;

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    Checkpoint, Config, VisionTower,
    decoder::Decoder,
    vision::{self, Wrapper},
    weights::Weights,
};

type Build = fn(&Config, &Weights) -> Result<Decoder>;

const TEXT_MODELS: &[(&str, Build)] = &[
    ("bailing_moe", bailing_moe::build),
    ("deepseek_v2", deepseek::build_v2),
    ("deepseek_v3", deepseek::build_v3),
    ("gemma3_text", gemma3::build),
    ("gemma4_text", gemma4::build),
    ("gemma4_unified_text", gemma4::build_unified),
    ("glm4_moe", glm4_moe::build),
    ("glm4_moe_lite", glm4_moe::build_lite),
    ("gpt_oss", gpt_oss::build),
    ("granite", granite::build_dense),
    ("granitemoe", granite::build_moe),
    ("granitemoehybrid", granite::build_hybrid),
    ("hunyuan_v1_dense", hunyuan::build),
    ("jamba", jamba::build),
    ("lfm2", lfm2::build_dense),
    ("lfm2_moe", lfm2::build_moe),
    ("llama", llama::build),
    ("llama4_text", llama4::build),
    ("minimax_m2", minimax_m2::build),
    ("ministral3", llama::build_ministral3),
    ("mistral", llama::build_mistral),
    ("mistral4", deepseek::build_mistral4),
    ("mixtral", mixtral::build),
    ("nemotron_h", nemotron_h::build),
    ("olmoe", olmoe::build),
    ("phi3", phi3::build),
    ("phimoe", phimoe::build),
    ("qwen2", qwen::build_qwen2),
    ("qwen2_5_vl_text", qwen::build_qwen2_vl),
    ("qwen2_moe", qwen::build_qwen2_moe),
    ("qwen2_vl_text", qwen::build_qwen2_vl),
    ("qwen3", qwen::build_qwen3),
    ("qwen3_5_moe_text", qwen3_5::build_moe),
    ("qwen3_5_text", qwen3_5::build_dense),
    ("qwen3_moe", qwen::build_qwen3_moe),
    ("qwen3_next", qwen3_next::build),
    ("qwen3_vl_moe_text", qwen::build_qwen3_vl_moe),
    ("qwen3_vl_text", qwen::build_qwen3_vl),
    ("qwen4_text", qwen4::build),
    ("smollm3", smollm3::build),
    ("stablelm", stablelm::build),
];

/// Models that put a text model and a vision tower together, with the text model's usual type.
const WRAPPERS: &[(&str, &str, Wrapper)] = &[
    ("gemma3", "gemma3_text", vision::GEMMA3),
    ("gemma4", "gemma4_text", vision::GEMMA4),
    ("gemma4_unified", "gemma4_unified_text", vision::GEMMA4_UNIFIED),
    ("idefics3", "llama", vision::IDEFICS3),
    ("llama4", "llama4_text", vision::LLAMA4),
    ("mistral3", "mistral", vision::PIXTRAL),
    ("qwen2_5_vl", "qwen2_5_vl_text", vision::QWEN2_5),
    ("qwen2_vl", "qwen2_vl_text", vision::QWEN2),
    ("qwen3_5", "qwen3_5_text", vision::QWEN3_5),
    ("qwen3_5_moe", "qwen3_5_moe_text", vision::QWEN3_5),
    ("qwen3_vl", "qwen3_vl_text", vision::QWEN3),
    ("qwen3_vl_moe", "qwen3_vl_moe_text", vision::QWEN3),
    ("qwen4", "qwen4_text", vision::QWEN3_5),
    ("smolvlm", "llama", vision::IDEFICS3),
];

/// Every `model_type` that can be loaded.
pub fn supported_families() -> Vec<&'static str> {
    let mut names: Vec<_> = TEXT_MODELS.iter().map(|it| it.0).chain(WRAPPERS.iter().map(|it| it.0)).collect();
    names.sort_unstable();
    names
}

/// Refuses a `model_type` that cannot be loaded.
pub fn check_family(checkpoint: &Checkpoint) -> Result<()> {
    find(&checkpoint.config).map(drop)
}

pub(crate) fn build(config: &Config, root: &Weights) -> Result<(Decoder, Option<VisionTower>)> {
    let (build, wrapped) = find(config)?;
    let Some((text, wrapper)) = wrapped else { return Ok((build(config, root)?, None)) };
    Ok((build(&text, root)?, wrapper.load(config, &text, root)?))
}

/// The text model's family and, if it is wrapped, its own config and the wrapper.
fn find(config: &Config) -> Result<(Build, Option<(Config, &'static Wrapper)>)> {
    let model_type: String = config.get("model_type")?;
    let Some((_, usual_text_type, wrapper)) = WRAPPERS.iter().find(|it| it.0 == model_type) else {
        return Ok((text_model(&model_type)?, None));
    };
    let mut text = config.section("text_config")?.unwrap_or_else(|| config.clone());
    text = text.with_defaults(json!({ "model_type": usual_text_type })).inheriting(config, &["tie_word_embeddings"]);
    let text_type = Some(text.get::<String>("model_type")?).filter(|text_type| *text_type != model_type);
    Ok((text_model(text_type.as_deref().unwrap_or(usual_text_type))?, Some((text, wrapper))))
}

fn text_model(model_type: &str) -> Result<Build> {
    let found = TEXT_MODELS.iter().find(|it| it.0 == model_type).map(|it| it.1);
    found.with_context(|| {
        format!("the model type {model_type:?} is unknown; supported: {}", supported_families().join(", "))
    })
}
