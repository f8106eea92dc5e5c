//! The settings of a `config.json` that only some architectures have.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::architecture::{Lineage, Model};

/// The one Gemma 3 whose scores are not scaled by the size of its heads.
const GEMMA3_27B_LAYERS: usize = 62;
/// A divisor from this up leaves its pair of dimensions unrotated.
const UNROTATED: f32 = 1e20;

pub fn settings(model: &Model, layers: usize) -> Result<Value> {
    Ok(match model.lineage {
        Lineage::Gemma3 => gemma3(model, layers)?,
        Lineage::Gemma4 => gemma4(model, layers)?,
        Lineage::Glm4 => glm4(model)?,
        // Its activations overflow f16.
        Lineage::GptOss => json!({ "dtype": "bfloat16", "sliding_window": model.size("attention.sliding_window")? }),
        Lineage::Lfm2 => lfm2(model, layers)?,
        Lineage::Nemotron => nemotron(model, layers)?,
        Lineage::Phi3 => json!({
            "original_max_position_embeddings": model.or("rope.scaling.original_context_length", model.size("context_length")?)?,
            "sliding_window": window(model)?,
        }),
        Lineage::Granite => granite(model, layers)?,
        Lineage::Llama if model.width("ffn_down_exps.weight").is_some() => {
            json!({ "model_type": "mixtral", "sliding_window": null })
        }
        Lineage::Llama => json!({}),
        Lineage::Qwen => {
            json!({ "norm_topk_prob": model.model_type == "qwen3_moe", "qkv_bias": model.width("attn_q.bias").is_some() })
        }
        Lineage::Qwen3Next | Lineage::Qwen35 => qwen35(model, layers)?,
    })
}

fn window(model: &Model) -> Result<Option<usize>> {
    Ok(model.optional("attention.sliding_window")?.filter(|&window| window > 0))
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
        "sliding_window": window(model)?,
        "sliding_window_pattern": model.or("attention.sliding_window_pattern", 6)?,
        "rope_local_base_freq": model.or("rope.freq_base_swa", 10_000.0)?,
        "final_logit_softcapping": model.optional::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0),
    }))
}

fn granite(model: &Model, layers: usize) -> Result<Value> {
    let has_rope = model.or("rope.scaling.finetuned", true)?;
    let shared_width = model.width("ffn_down_shexp.weight");
    let mut config = json!({
        "attention_multiplier": model.factor("attention.scale", (model.head_dim()? as f64).sqrt().recip())?,
        "embedding_multiplier": model.factor("embedding_scale", 1.0)?,
        "residual_multiplier": model.factor("residual_scale", 1.0)?,
        "logits_scaling": model.factor("logit_scale", 1.0)?,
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

fn gemma4(model: &Model, layers: usize) -> Result<Value> {
    let shared_layers = model.or("attention.shared_kv_layers", 0)?;
    let mut layer_types = Vec::new();
    let mut by_layer = Map::new();
    let mut reuses_keys = false;
    for layer in 0..layers {
        let slides = model.of_layer("attention.sliding_window_pattern", layer)?;
        layer_types.push(if slides { "sliding_attention" } else { "full_attention" });
        let head_dim = model.size(if slides { "attention.key_length_swa" } else { "attention.key_length" })?;
        let kv_heads: usize = model.of_layer("attention.head_count_kv", layer)?;
        by_layer.insert(layer.to_string(), json!({ "head_dim": head_dim, "num_key_value_heads": kv_heads }));
        reuses_keys |= layer + shared_layers < layers && !model.layer_has(layer, "attn_v.weight");
    }
    let pairs = model.head_dim()? / 2;
    let divisors = model.divisors("rope_freqs.weight", pairs)?.unwrap_or_else(|| vec![1.0; pairs]);
    let turning = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    ensure!(divisors[turning..].iter().all(|&it| it >= UNROTATED), "its `rope_freqs` are no proportional RoPE");
    let [first_width, last_width] =
        [0, layers.saturating_sub(1)].map(|layer| model.of_layer::<usize>("feed_forward_length", layer));
    Ok(json!({
        // Its activations overflow f16.
        "dtype": "bfloat16",
        "layer_types": layer_types,
        "per_layer_config": by_layer,
        "sliding_window": window(model)?,
        "attention_k_eq_v": reuses_keys,
        "num_kv_shared_layers": shared_layers,
        "use_double_wide_mlp": first_width? != last_width?,
        "hidden_size_per_layer_input": model.or("embedding_length_per_layer_input", 0)?,
        "vocab_size_per_layer_input": model.tensors.get("per_layer_token_embd.weight").map(|table| table.shape[0]),
        "enable_moe_block": model.width("ffn_gate_inp.weight").is_some(),
        "top_k_experts": model.optional::<usize>("expert_used_count")?,
        "final_logit_softcapping": Some(model.or("final_logit_softcapping", 30.0)?).filter(|&cap| cap != 0.0),
        "rope_parameters": {
            "sliding_attention": { "rope_theta": model.or("rope.freq_base_swa", 10_000.0)? },
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": model.or("rope.freq_base", 10_000.0)?,
                // Half a dimension more, so that rounding down loses no pair.
                "partial_rotary_factor": (turning as f64 + 0.25) / pairs as f64,
            },
        },
    }))
}

/// DeepSeek V3's routing.
fn grouped_sigmoid(model: &Model, own: Value) -> Result<Value> {
    let mut config = own;
    config["n_group"] = json!(model.or("expert_group_count", 1)?.max(1));
    config["topk_group"] = json!(model.or("expert_group_used_count", 1)?.max(1));
    config["norm_topk_prob"] = json!(model.or("expert_weights_norm", false)?);
    config["routed_scaling_factor"] = json!(model.factor("expert_weights_scale", 1.0)?);
    Ok(config)
}

fn glm4(model: &Model) -> Result<Value> {
    let own = json!({
        "first_k_dense_replace": model.or("leading_dense_block_count", 0)?,
        "n_shared_experts": model.or("expert_shared_count", 0)?,
        "use_qk_norm": model.width("attn_q_norm.weight").is_some(),
    });
    grouped_sigmoid(model, own)
}

fn lfm2(model: &Model, layers: usize) -> Result<Value> {
    ensure!(window(model)?.is_none(), "it has a sliding window, which cannot be read for LFM2");
    let kind = |layer| if model.layer_has(layer, "shortconv.conv.weight") { "conv" } else { "full_attention" };
    Ok(json!({
        "layer_types": (0..layers).map(kind).collect::<Vec<_>>(),
        "block_auto_adjust_ff_dim": false,
        "conv_L_cache": model.size("shortconv.l_cache")?,
        "norm_eps": model.optional::<f64>("attention.layer_norm_rms_epsilon")?,
        "num_dense_layers": model.or("leading_dense_block_count", 0)?,
    }))
}

fn nemotron(model: &Model, layers: usize) -> Result<Value> {
    let kinds = [("ssm_a", "mamba"), ("attn_q.weight", "attention"), ("ffn_gate_inp.weight", "moe")];
    let kind = |layer| kinds.iter().find(|(tensor, _)| model.layer_has(layer, tensor)).map_or("mlp", |it| it.1);
    let heads = model.size("ssm.time_step_rank")?;
    let own = json!({
        "layers_block_type": (0..layers).map(kind).collect::<Vec<_>>(),
        "layer_norm_epsilon": model.optional::<f64>("attention.layer_norm_rms_epsilon")?,
        "mamba_num_heads": heads,
        "mamba_head_dim": model.size("ssm.inner_size")? / heads,
        "n_groups": model.size("ssm.group_count")?,
        "ssm_state_size": model.size("ssm.state_size")?,
        "conv_kernel": model.size("ssm.conv_kernel")?,
        "use_conv_bias": model.width("ssm_conv1d.bias").is_some(),
        "moe_shared_expert_intermediate_size": model.width("ffn_down_shexp.weight"),
        "moe_latent_size": model.width("ffn_latent_up.weight"),
    });
    grouped_sigmoid(model, own)
}
