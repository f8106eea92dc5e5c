//! From llama.cpp's tensors to transformers': their names, and the undoing of what its converter did to them.

use anyhow::{Result, ensure};

use super::architecture::{Lineage, Model};
use crate::weights::{
    rewrite::{Rewrite, Shuffle},
    tensor::Tensor,
};

/// The name that a family looks for. The tensor keeps the file's name, for messages.
pub fn translate(model: &Model, tensor: &Tensor) -> Result<(String, Tensor)> {
    let in_layer = || {
        let (layer, rest) = tensor.name.strip_prefix("blk.")?.split_once('.')?;
        Some((Some(layer.parse::<usize>().ok()?), rest))
    };
    let (layer, rest) = in_layer().unwrap_or((None, &tensor.name));
    let (stem, suffix) = rest.split_at(rest.rfind('.').unwrap_or(rest.len()));
    let name = match (layer, stem) {
        (None, "token_embd") => format!("model.embed_tokens{suffix}"),
        (None, "output_norm" | "token_embd_norm") => format!("model.norm{suffix}"),
        (None, "output") => format!("lm_head{suffix}"),
        (None, "per_layer_token_embd") => format!("model.embed_tokens_per_layer{suffix}"),
        (None, "per_layer_model_proj") => format!("model.per_layer_model_projection{suffix}"),
        (None, "per_layer_proj_norm") => format!("model.per_layer_projection_norm{suffix}"),
        (None, _) => tensor.name.clone(),
        (Some(layer), _) => {
            let own = parameter(model.lineage, rest)
                .map_or_else(|| module(model, layer, stem).to_string() + suffix, String::from);
            format!("model.layers.{layer}.{}", moved(model.lineage, own))
        }
    };
    let shape = match stem {
        "ffn_gate_inp_shexp" => vec![1, tensor.size()],
        "ssm_norm" => vec![tensor.size()],
        _ => tensor.shape.clone(),
    };
    let rewrite = rewrite(model, stem)?;
    let fits = |order: Option<Shuffle>, length: usize| order.is_none_or(|order| order.fits(length));
    ensure!(
        fits(rewrite.rows, shape[0]) && fits(rewrite.columns, shape[shape.len() - 1]),
        "the tensor {} has shape {shape:?}, which is not whole heads",
        tensor.name
    );
    Ok((name, Tensor { shape, rewrite, ..tensor.clone() }))
}

/// The tensors that are no module's weight or bias in transformers.
fn parameter(lineage: Lineage, name: &str) -> Option<&'static str> {
    Some(match (lineage, name) {
        (Lineage::Gemma4, "ffn_gate_inp.scale") => "router.scale",
        (Lineage::Gemma4, "ffn_down_exps.scale") => "router.per_expert_scale",
        (Lineage::Gemma4, "layer_output_scale.weight") => "layer_scalar",
        (Lineage::GptOss, "attn_sinks.weight") => "self_attn.sinks",
        (Lineage::Granite | Lineage::Nemotron, "ssm_dt.bias") => "mamba.dt_bias",
        (_, "ssm_dt.bias") => "linear_attn.dt_bias",
        (Lineage::Lfm2, "exp_probs_b.bias") => "mlp.expert_bias",
        (_, "exp_probs_b.bias") => "mlp.gate.e_score_correction_bias",
        _ => return None,
    })
}

/// Some families keep the usual modules under another parent.
fn moved(lineage: Lineage, name: String) -> String {
    let moves: &[(&str, &str)] = match lineage {
        Lineage::Gemma4 => {
            &[("mlp.experts.", "experts."), ("mlp.switch_mlp.", "switch_mlp."), ("mlp.gate.", "router.proj.")]
        }
        Lineage::Glm4 => &[("mlp.shared_expert.", "mlp.shared_experts.")],
        Lineage::GptOss => &[("mlp.switch_mlp.", "mlp.experts."), ("mlp.gate.", "mlp.router.")],
        Lineage::Lfm2 => &[("mlp.", "feed_forward.")],
        Lineage::Nemotron => &[
            ("mlp.switch_mlp.", "mixer.experts."),
            ("mlp.shared_expert.", "mixer.shared_experts."),
            ("mlp.", "mixer."),
            ("mamba.", "mixer."),
            ("self_attn.", "mixer."),
        ],
        _ => &[],
    };
    moves.iter().find_map(|(usual, own)| Some(format!("{own}{}", name.strip_prefix(usual)?))).unwrap_or(name)
}

fn module<'a>(model: &Model, layer: usize, stem: &'a str) -> &'a str {
    match (model.lineage, stem) {
        (Lineage::Gemma3 | Lineage::Gemma4, "ffn_norm") => "pre_feedforward_layernorm",
        (Lineage::Gemma3 | Lineage::Gemma4, "post_ffw_norm") => "post_feedforward_layernorm",
        (Lineage::Gemma4, "pre_ffw_norm_2") => "pre_feedforward_layernorm_2",
        (Lineage::Gemma4, "post_ffw_norm_1") => "post_feedforward_layernorm_1",
        (Lineage::Gemma4, "post_ffw_norm_2") => "post_feedforward_layernorm_2",
        (Lineage::Gemma4, "inp_gate") => "per_layer_input_gate",
        (Lineage::Gemma4, "proj") => "per_layer_projection",
        (Lineage::Gemma4, "post_norm") => "post_per_layer_input_norm",

        (Lineage::Lfm2, "attn_norm") => "operator_norm",
        (Lineage::Lfm2, "ffn_norm") => "ffn_norm",
        (Lineage::Lfm2, "attn_q_norm") => "self_attn.q_layernorm",
        (Lineage::Lfm2, "attn_k_norm") => "self_attn.k_layernorm",
        (Lineage::Lfm2, "shortconv.conv") => "conv.conv",
        (Lineage::Lfm2, "shortconv.in_proj") => "conv.in_proj",
        (Lineage::Lfm2, "shortconv.out_proj") => "conv.out_proj",

        (Lineage::Nemotron, "attn_norm") => "norm",
        (Lineage::Nemotron, "ffn_latent_down") => "mlp.fc1_latent_proj",
        (Lineage::Nemotron, "ffn_latent_up") => "mlp.fc2_latent_proj",

        (Lineage::Phi3, "attn_qkv") => "self_attn.qkv_proj",
        (Lineage::Phi3, "ffn_up") => "mlp.gate_up_proj",

        (Lineage::Granite, "ffn_gate_shexp") => "shared_mlp.gate_proj",
        (Lineage::Granite, "ffn_up_shexp") => "shared_mlp.up_proj",
        (Lineage::Granite, "ffn_down_shexp") => "shared_mlp.down_proj",
        (Lineage::Granite | Lineage::Nemotron, "ssm_in") => "mamba.in_proj",
        (Lineage::Granite | Lineage::Nemotron, "ssm_conv1d") => "mamba.conv1d",
        (Lineage::Granite | Lineage::Nemotron, "ssm_a") => "mamba.A_log",
        (Lineage::Granite | Lineage::Nemotron, "ssm_d") => "mamba.D",
        (Lineage::Granite | Lineage::Nemotron, "ssm_norm") => "mamba.norm",
        (Lineage::Granite | Lineage::Nemotron, "ssm_out") => "mamba.out_proj",

        (Lineage::Qwen3Next, "ssm_in") => "linear_attn.in_proj_qkvz",
        (Lineage::Qwen3Next, "ssm_ba") => "linear_attn.in_proj_ba",
        (Lineage::Qwen3Next | Lineage::Qwen35, "attn_qkv") => "linear_attn.in_proj_qkv",
        (Lineage::Qwen3Next | Lineage::Qwen35, "attn_gate") => "linear_attn.in_proj_z",
        (Lineage::Qwen35, "ssm_alpha") => "linear_attn.in_proj_a",
        (Lineage::Qwen35, "ssm_beta") => "linear_attn.in_proj_b",
        (Lineage::Qwen3Next | Lineage::Qwen35, "ssm_conv1d") => "linear_attn.conv1d",
        (Lineage::Qwen3Next | Lineage::Qwen35, "ssm_a") => "linear_attn.A_log",
        (Lineage::Qwen3Next | Lineage::Qwen35, "ssm_norm") => "linear_attn.norm",
        (Lineage::Qwen3Next | Lineage::Qwen35, "ssm_out") => "linear_attn.out_proj",

        (_, "attn_norm") => "input_layernorm",
        (_, "attn_q") => "self_attn.q_proj",
        (_, "attn_k") => "self_attn.k_proj",
        (_, "attn_v") => "self_attn.v_proj",
        (_, "attn_output") => "self_attn.o_proj",
        (_, "attn_q_norm") => "self_attn.q_norm",
        (_, "attn_k_norm") => "self_attn.k_norm",
        (_, "ffn_norm" | "post_attention_norm") => "post_attention_layernorm",
        (_, "ffn_gate") => "mlp.gate_proj",
        (_, "ffn_up") => "mlp.up_proj",
        (_, "ffn_down") => "mlp.down_proj",
        (_, "ffn_gate_inp") => "mlp.gate",
        (_, "ffn_gate_up_exps") => "mlp.experts.gate_up_proj",
        (_, "ffn_down_exps") if model.layer_has(layer, "ffn_gate_up_exps.weight") => "mlp.experts.down_proj",
        (_, "ffn_gate_exps") => "mlp.switch_mlp.gate_proj",
        (_, "ffn_up_exps") => "mlp.switch_mlp.up_proj",
        (_, "ffn_down_exps") => "mlp.switch_mlp.down_proj",
        (_, "ffn_gate_inp_shexp") => "mlp.shared_expert_gate",
        (_, "ffn_gate_shexp") => "mlp.shared_expert.gate_proj",
        (_, "ffn_up_shexp") => "mlp.shared_expert.up_proj",
        (_, "ffn_down_shexp") => "mlp.shared_expert.down_proj",
        _ => stem,
    }
}

fn rewrite(model: &Model, stem: &str) -> Result<Rewrite> {
    let mut rewrite = match (model.lineage, stem) {
        // llama.cpp rotates neighbouring dimensions of these heads, where transformers pairs their halves.
        (Lineage::Llama | Lineage::Granite, "attn_q" | "attn_k") => {
            let rows = Shuffle { skip: 0, major: model.head_dim()? / 2, minor: 2, width: 1 };
            Rewrite { rows: Some(rows), ..Rewrite::default() }
        }
        (Lineage::Qwen35, _) => value_heads(model, stem)?,
        _ => Rewrite::default(),
    };
    let has_one_added = matches!(model.lineage, Lineage::Gemma3 | Lineage::Qwen3Next | Lineage::Qwen35);
    if has_one_added && stem.ends_with("norm") && stem != "ssm_norm" {
        rewrite.values = Some(|weight| weight - 1.0);
    } else if stem == "ssm_a" {
        rewrite.values = Some(|rate| (-rate).ln());
    }
    Ok(rewrite)
}

/// The file has every key head's first value head, then every second one. Ours lie together by key head.
fn value_heads(model: &Model, stem: &str) -> Result<Rewrite> {
    let key_heads = model.size("ssm.group_count")?;
    let heads = model.size("ssm.time_step_rank")?;
    let width = model.size("ssm.inner_size")? / heads;
    let order = Shuffle { skip: 0, major: heads / key_heads, minor: key_heads, width };
    let rows = match stem {
        "attn_qkv" | "ssm_conv1d" => Shuffle { skip: 2 * key_heads * model.size("ssm.state_size")?, ..order },
        "attn_gate" => order,
        "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => Shuffle { width: 1, ..order },
        "ssm_out" => return Ok(Rewrite { columns: Some(order), ..Rewrite::default() }),
        _ => return Ok(Rewrite::default()),
    };
    Ok(Rewrite { rows: Some(rows), ..Rewrite::default() })
}
