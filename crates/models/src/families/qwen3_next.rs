//! Qwen3-Next: Qwen3.5's layers, with DeltaNet's inputs fused and grouped by key head.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Linear;

use super::{qwen, qwen3_5};
use crate::{
    Config,
    decoder::Decoder,
    layers::{DeltaShape, Moe},
    weights::{Rows, Weights},
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let config = config.with_defaults(json!({
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_value_head_dim": 128, "max_position_embeddings": 32_768, "norm_topk_prob": true,
        "num_experts_per_tok": 10, "num_key_value_heads": 2,
    }));
    qwen3_5::decoder(&config, root, delta_input, |text, index, layer| {
        if text.config.optional::<usize>("num_experts")? == Some(0) || !qwen::sparse_layers(text)?[index] {
            return Ok(Box::new(text.mlp(layer, false)?));
        }
        Ok(Box::new(Moe::load(text, layer, &qwen::with_shared_expert(text, text.config.flag("norm_topk_prob")?)?)?))
    })
}

fn delta_input(weights: &Weights, shape: DeltaShape, hidden: usize) -> Result<Linear> {
    let DeltaShape { key_heads, key_dim, value_heads, value_dim } = shape;
    let group = value_heads / key_heads;
    // Each key head has one piece of every width in turn. Gathers the pieces of each width.
    let regrouped = |name, widths: &[usize]| {
        let stride: usize = widths.iter().sum();
        let rows = weights.at(name).rows(&[key_heads * stride, hidden])?;
        let gather = |piece: usize| -> Vec<Rows> {
            let first: usize = widths[..piece].iter().sum();
            (0..key_heads).map(|head| rows.slice(head * stride + first, widths[piece])).collect()
        };
        anyhow::Ok((0..widths.len()).map(gather).collect::<Vec<_>>())
    };
    // llama.cpp's converter has regrouped these already.
    let mut pieces = if weights.at("in_proj_qkv").exists() {
        let values = value_heads * value_dim;
        let inputs = weights.at("in_proj_qkv").rows(&[2 * key_heads * key_dim + values, hidden])?;
        vec![vec![inputs, weights.at("in_proj_z").rows(&[values, hidden])?]]
    } else {
        regrouped("in_proj_qkvz", &[key_dim, key_dim, group * value_dim, group * value_dim])?
    };
    pieces.extend(regrouped("in_proj_ba", &[group, group])?.into_iter().rev());
    weights.assemble(pieces.concat(), None)
}
