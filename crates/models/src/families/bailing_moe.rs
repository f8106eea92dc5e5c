//! Ling: plain attention from one fused matrix, with DeepSeek's experts.

use anyhow::{Result, bail, ensure};
use tailrace_ops::Scoring;

use super::deepseek;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Moe, NormKind, Rotary, SelfAttention, TextBuilder},
    weights::{Rows, Weights},
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = TextBuilder::new(config, root, NormKind::Rms)?;
    let rope = match config.optional_size("rotary_dim")? {
        Some(width) => Rotary::over(&Rotary::parameters(config)?, width)?.upload(root.loader.ops),
        None => text.rope()?,
    };
    let mut experts = deepseek::experts(&text, "num_shared_experts", 2)?;
    experts.router.normalize &= experts.router.top_k > 1;
    experts.router.scoring = match config.or("score_function", "softmax".to_string())?.as_str() {
        "softmax" => Scoring::Softmax,
        "sigmoid" => Scoring::Sigmoid,
        other => bail!("`score_function` is {other:?}; supported: softmax and sigmoid"),
    };
    experts.router_bias = config.flag("moe_router_enable_expert_bias")?.then_some("gate.expert_bias");
    if !config.or("moe_router_enable_shared_expert", true)? {
        experts.shared = None;
    }
    ensure!(!config.flag("use_bias")?, "`use_bias` is not supported in this family");
    let biases = Biases { qkv: config.flag("use_qkv_bias")?, output: false };

    let layer = |index: usize, layer: &Weights| {
        let weights = layer.at("attention");
        let mut spec = text.attention(Some(&rope));
        if config.flag("use_qk_norm")? {
            spec = text.with_head_norms(spec, &weights, ["query_layernorm", "key_layernorm"])?;
        }
        let norm = text.norm(&layer.at("input_layernorm"))?;
        let matrices = [weights.at("query_key_value"), weights.at("dense")];
        let attention = SelfAttention::fused(&text, norm, matrices, spec, biases)?;
        Ok(if index < config.or("first_k_dense_replace", 0)? {
            Layer::new(attention, text.mlp(layer, false)?)
        } else {
            Layer::new(attention, Moe::load(&text, layer, &experts)?)
        })
    };
    // A quantised head was normalised before it was quantised.
    let norms_head = config.flag("norm_head")? && !text.lm_head.is_quantized();
    let adjust = |head: Rows| {
        let normalized = || Ok(with_unit_columns(head.read_floats()?, text.hidden));
        if norms_head { text.lm_head.computed(&[text.vocab_size, text.hidden], normalized) } else { Ok(head) }
    };
    text.decoder_within(Rotary::context_length(config)?, adjust, layer)
}

fn with_unit_columns(mut matrix: Vec<f32>, columns: usize) -> Vec<f32> {
    let mut squares = vec![0f64; columns];
    matrix.iter().enumerate().for_each(|(at, &value)| squares[at % columns] += f64::from(value).powi(2));
    matrix.iter_mut().enumerate().for_each(|(at, value)| *value /= squares[at % columns].sqrt() as f32 + 1e-7);
    matrix
}
