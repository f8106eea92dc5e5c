//! From a GGUF file's metadata to a `config.json`. Where the file says nothing, it follows llama.cpp.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::architecture::{Lineage, Model};
use crate::Config;

/// The one Gemma 3 whose scores are not scaled by the size of its heads.
const GEMMA3_27B_LAYERS: usize = 62;

pub fn translate(model: &Model) -> Result<Config> {
    let draft_layers: usize = model.or("nextn_predict_layers", 0)?;
    let layers = model.size("block_count")?.saturating_sub(draft_layers);
    ensure!(layers <= model.tensors.len(), "it has too few tensors for {layers} layers");
    let own = match model.lineage {
        Lineage::Gemma3 => gemma3(model, layers)?,
        Lineage::Granite => granite(model, layers)?,
        Lineage::Llama if model.width("ffn_down_exps.weight").is_some() => {
            json!({ "model_type": "mixtral", "sliding_window": null })
        }
        Lineage::Llama => json!({}),
        Lineage::Qwen => {
            json!({ "norm_topk_prob": model.model_type == "qwen3_moe", "qkv_bias": model.width("attn_q.bias").is_some() })
        }
        Lineage::Qwen35 => qwen35(model, layers)?,
    };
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
    let mut rope = match (
        model.or("rope.scaling.type", "linear".to_string())?.as_str(),
        model.tensors.get("rope_freqs.weight"),
    ) {
        // Llama 3's scaling arrives as a divisor for each frequency. With only the header here, any divisors will do.
        (_, Some(divisors)) => {
            let pairs = divisors.size();
            ensure!(2 * pairs == model.head_dim()?, divisors.wrong_shape(&[model.head_dim()? / 2]));
            let divisors = if divisors.shard.is_open() { divisors.read_floats(0..pairs)? } else { vec![1.0; pairs] };
            json!({ "rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1 })
        }
        (kind, _) if kind == "none" || factor == 0.0 => json!({}),
        ("linear", _) => json!({ "rope_type": "linear", "factor": factor }),
        ("yarn", _) => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": model.optional::<usize>("rope.scaling.original_context_length")?,
            "beta_fast": model.optional::<f64>("rope.scaling.yarn_beta_fast")?,
            "beta_slow": model.optional::<f64>("rope.scaling.yarn_beta_slow")?,
            "attention_factor": model.optional::<f64>("rope.scaling.yarn_attn_factor")?,
            "mscale": 1,
            "mscale_all_dim": model.optional::<f64>("rope.scaling.yarn_log_multiplier")?,
            "llama_4_scaling_beta": model.optional::<f64>("attention.temperature_scale")?,
        }),
        (other, _) => bail!("its RoPE scaling {other:?} cannot be read; supported: linear and yarn"),
    };
    let head_dim = model.head_dim()?;
    let rotated = model.or("rope.dimension_count", head_dim)?;
    ensure!(
        rotated == head_dim || model.lineage == Lineage::Qwen35,
        "it rotates {rotated} of a head's {head_dim} dimensions, which cannot be read"
    );
    rope["partial_rotary_factor"] = json!(rotated as f64 / head_dim as f64);
    if let Some([time, height, width, _]) = model.optional::<[usize; 4]>("rope.dimension_sections")? {
        rope["mrope_section"] = json!([time, height, width]);
    }
    Ok(rope)
}

/// Recurrent layers are known by their tensors.
fn layer_types(model: &Model, layers: usize) -> Vec<&'static str> {
    (0..layers)
        .map(|layer| if model.layer_has(layer, "ssm_a") { "linear_attention" } else { "full_attention" })
        .collect()
}

fn gemma3(model: &Model, layers: usize) -> Result<Value> {
    let query_scalar = match layers {
        GEMMA3_27B_LAYERS => model.size("embedding_length")? / model.size("attention.head_count")?,
        _ => model.head_dim()?,
    };
    Ok(json!({
        // Its activations overflow f16.
        "dtype": "bfloat16",
        "query_pre_attn_scalar": query_scalar,
        "sliding_window": model.optional::<usize>("attention.sliding_window")?.filter(|&window| window > 0),
        "sliding_window_pattern": model.or("attention.sliding_window_pattern", 6)?,
        "rope_local_base_freq": model.or("rope.freq_base_swa", 10_000.0)?,
        "final_logit_softcapping": model.optional::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0),
    }))
}

fn granite(model: &Model, layers: usize) -> Result<Value> {
    let multiplier = |key, default| anyhow::Ok(model.optional::<f64>(key)?.filter(|&it| it != 0.0).unwrap_or(default));
    let has_rope = model.or("rope.scaling.finetuned", true)?;
    let shared_width = model.width("ffn_down_shexp.weight");
    let mut config = json!({
        "attention_multiplier": multiplier("attention.scale", (model.head_dim()? as f64).sqrt().recip())?,
        "embedding_multiplier": multiplier("embedding_scale", 1.0)?,
        "residual_multiplier": multiplier("residual_scale", 1.0)?,
        "logits_scaling": multiplier("logit_scale", 1.0)?,
        "layer_types": layer_types(model, layers),
        "position_embedding_type": if has_rope { "rope" } else { "nope" },
        "shared_intermediate_size": shared_width.or(model.width("ffn_down.weight")),
    });
    // Granite 4 without Mamba layers is filed under the older architectures, which have neither of these.
    if shared_width.is_some() || !has_rope {
        config["model_type"] = json!("granitemoehybrid");
    }
    if model.width("ssm_a").is_some() {
        config["mamba_n_heads"] = json!(model.size("ssm.time_step_rank")?);
        config["mamba_n_groups"] = json!(model.size("ssm.group_count")?);
        config["mamba_d_state"] = json!(model.size("ssm.state_size")?);
        config["mamba_d_conv"] = json!(model.size("ssm.conv_kernel")?);
        config["mamba_expand"] = json!(model.size("ssm.inner_size")? / model.size("embedding_length")?);
        config["mamba_conv_bias"] = json!(model.width("ssm_conv1d.bias").is_some());
    }
    Ok(config)
}

fn qwen35(model: &Model, layers: usize) -> Result<Value> {
    let value_heads = model.size("ssm.time_step_rank")?;
    Ok(json!({
        "layer_types": layer_types(model, layers),
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel")?,
        "linear_num_key_heads": model.size("ssm.group_count")?,
        "linear_key_head_dim": model.size("ssm.state_size")?,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": model.size("ssm.inner_size")? / value_heads,
    }))
}
