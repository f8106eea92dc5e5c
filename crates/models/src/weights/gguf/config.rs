//! From a GGUF file's metadata to a `config.json`. Where the file says nothing, it follows llama.cpp.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    architecture::{Lineage, Model},
    lineages,
};
use crate::Config;

pub fn translate(model: &Model) -> Result<Config> {
    let draft_layers: usize = model.or("nextn_predict_layers", 0)?;
    let layers = model.size("block_count")?.saturating_sub(draft_layers);
    ensure!(layers <= model.tensors.len(), "it has too few tensors for {layers} layers");
    let own = lineages::settings(model, layers)?;
    let heads = model.size("attention.head_count")?;
    // A hybrid lists them by layer, with zero where there is no attention.
    let kv_heads = match model.or("attention.head_count_kv", json!(heads))? {
        Value::Array(by_layer) => json!(by_layer.iter().filter_map(Value::as_u64).max()),
        count => count,
    };
    let embeddings = model.tensors.get("token_embd.weight").context("it has no tensor token_embd.weight")?;
    let expert_width = model.width("ffn_down_exps.weight");
    let shared = json!({
        "model_type": model.model_type,
        // The type of the scales in most blocks.
        "dtype": "float16",
        "vocab_size": embeddings.shape[0],
        "tie_word_embeddings": !model.tensors.contains_key("output.weight"),
        "hidden_size": model.size("embedding_length")?,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": draft_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": model.head_dim()?,
        "attention_bias": model.width("attn_q.bias").is_some(),
        "mlp_bias": model.width("ffn_down.bias").is_some(),
        "intermediate_size": model.width("ffn_down.weight").or(expert_width),
        "moe_intermediate_size": expert_width,
        "shared_expert_intermediate_size": model.width("ffn_down_shexp.weight"),
        "num_local_experts": model.optional::<usize>("expert_count")?,
        "num_experts_per_tok": model.optional::<usize>("expert_used_count")?,
        "rms_norm_eps": model.optional::<f64>("attention.layer_norm_rms_epsilon")?,
        "max_position_embeddings": model.size("context_length")?,
        "rope_theta": model.or("rope.freq_base", 10_000.0)?,
        "rope_scaling": rope(model)?,
    });
    Ok(Config::default().with_defaults(own).with_defaults(shared))
}

fn rope(model: &Model) -> Result<Value> {
    let factor: f64 = model.or("rope.scaling.factor", model.or("rope.scale_linear", 0.0)?)?;
    let head_dim = model.head_dim()?;
    let rotated = model.or("rope.dimension_count", head_dim)?;
    match model.lineage {
        // One has a RoPE for each kind of layer, and the other has none.
        Lineage::Gemma4 | Lineage::Nemotron => return Ok(Value::Null),
        Lineage::Glm4 | Lineage::Phi3 | Lineage::Qwen3Next | Lineage::Qwen35 => {}
        _ => {
            ensure!(rotated == head_dim, "it rotates {rotated} of a head's {head_dim} dimensions, which cannot be read")
        }
    }
    let divisors = |name| model.divisors(name, rotated / 2);
    let kind = model.or("rope.scaling.type", "linear".to_string())?;
    let mut rope = match (kind.as_str(), divisors("rope_freqs.weight")?) {
        // Llama 3's scaling arrives as a divisor for each frequency.
        (_, Some(divisors)) => {
            json!({ "rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1 })
        }
        _ if model.tensors.contains_key("rope_factors_long.weight") => json!({
            "rope_type": "longrope",
            "short_factor": divisors("rope_factors_short.weight")?,
            "long_factor": divisors("rope_factors_long.weight")?,
            "attention_factor": model.or("rope.scaling.attn_factor", 1.0)?,
        }),
        (kind, _) if kind == "none" || factor == 0.0 => json!({}),
        ("linear", _) => json!({ "rope_type": "linear", "factor": factor }),
        ("yarn", _) => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": model.optional::<usize>("rope.scaling.original_context_length")?,
            "beta_fast": model.optional::<f64>("rope.scaling.yarn_beta_fast")?,
            "beta_slow": model.optional::<f64>("rope.scaling.yarn_beta_slow")?,
            "attention_factor": model.optional::<f64>("rope.scaling.yarn_attn_factor")?,
            // llama.cpp always rounds the ends of the ramp, but gpt-oss's own config says not to.
            "truncate": model.lineage != Lineage::GptOss,
            "mscale": 1,
            "mscale_all_dim": model.optional::<f64>("rope.scaling.yarn_log_multiplier")?,
            "llama_4_scaling_beta": model.optional::<f64>("attention.temperature_scale")?,
        }),
        (other, _) => bail!("its RoPE scaling {other:?} cannot be read; supported: linear and yarn"),
    };
    rope["partial_rotary_factor"] = json!(rotated as f64 / head_dim as f64);
    if let Some([time, height, width, _]) = model.optional::<[usize; 4]>("rope.dimension_sections")? {
        rope["mrope_section"] = json!([time, height, width]);
    }
    Ok(rope)
}
