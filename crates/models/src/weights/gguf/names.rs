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
        (None, "output_norm") => format!("model.norm{suffix}"),
        (None, "output") => format!("lm_head{suffix}"),
        (None, _) => tensor.name.clone(),
        (Some(layer), "ssm_dt") => format!("model.layers.{layer}.{}", module(model, layer, stem)),
        (Some(layer), _) => format!("model.layers.{layer}.{}{suffix}", module(model, layer, stem)),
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

fn module<'a>(model: &Model, layer: usize, stem: &'a str) -> &'a str {
    match (model.lineage, stem) {
        (Lineage::Gemma3, "ffn_norm") => "pre_feedforward_layernorm",
        (Lineage::Gemma3, "post_ffw_norm") => "post_feedforward_layernorm",

        (Lineage::Granite, "ffn_gate_shexp") => "shared_mlp.gate_proj",
        (Lineage::Granite, "ffn_up_shexp") => "shared_mlp.up_proj",
        (Lineage::Granite, "ffn_down_shexp") => "shared_mlp.down_proj",
        (Lineage::Granite, "ssm_in") => "mamba.in_proj",
        (Lineage::Granite, "ssm_conv1d") => "mamba.conv1d",
        (Lineage::Granite, "ssm_dt") => "mamba.dt_bias",
        (Lineage::Granite, "ssm_a") => "mamba.A_log",
        (Lineage::Granite, "ssm_d") => "mamba.D",
        (Lineage::Granite, "ssm_norm") => "mamba.norm",
        (Lineage::Granite, "ssm_out") => "mamba.out_proj",

        (Lineage::Qwen35, "attn_qkv") => "linear_attn.in_proj_qkv",
        (Lineage::Qwen35, "attn_gate") => "linear_attn.in_proj_z",
        (Lineage::Qwen35, "ssm_alpha") => "linear_attn.in_proj_a",
        (Lineage::Qwen35, "ssm_beta") => "linear_attn.in_proj_b",
        (Lineage::Qwen35, "ssm_conv1d") => "linear_attn.conv1d",
        (Lineage::Qwen35, "ssm_dt") => "linear_attn.dt_bias",
        (Lineage::Qwen35, "ssm_a") => "linear_attn.A_log",
        (Lineage::Qwen35, "ssm_norm") => "linear_attn.norm",
        (Lineage::Qwen35, "ssm_out") => "linear_attn.out_proj",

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
    let has_one_added = matches!(model.lineage, Lineage::Gemma3 | Lineage::Qwen35);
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
