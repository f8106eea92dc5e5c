//! Qwen2 and Qwen3, dense and with experts, and the text models of their vision models.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Attention;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Moe, MoeShape, NormKind, Rotary, SelfAttention, TextBuilder, softmax_top_k},
    weights::Weights,
};

#[derive(Clone, Copy)]
enum Generation {
    /// Biases on the queries, keys and values.
    Two,
    /// A norm over each head of the queries and keys instead.
    Three,
}

pub fn build_qwen2(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(config, root)?;
    decoder(&text, rotary(&text)?, Generation::Two, None, |index, first_sliding| index >= first_sliding)
}

pub fn build_qwen3(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(&config.with_defaults(json!({ "head_dim": 128 })), root)?;
    decoder(&text, rotary(&text)?, Generation::Three, None, |index, first_sliding| index >= first_sliding)
}

pub fn build_qwen2_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(config, root)?;
    let experts = with_shared_expert(&text, config.flag("norm_topk_prob")?)?;
    decoder(&text, rotary(&text)?, Generation::Two, Some(experts), |index, end| index < end && index.is_multiple_of(2))
}

pub fn build_qwen3_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(config, root)?;
    let experts = softmax_top_k(&text, "moe_intermediate_size", config.flag("norm_topk_prob")?)?;
    decoder(&text, rotary(&text)?, Generation::Three, Some(experts), |_, _| true)
}

pub fn build_qwen2_vl(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults =
        json!({ "max_window_layers": 80, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6 });
    let text = text(&config.with_defaults(defaults), root)?;
    let rotary = rotary(&text)?.with_consecutive_axes(config, [16, 24, 24])?;
    decoder(&text, rotary, Generation::Two, None, |index, first_sliding| index >= first_sliding)
}

pub fn build_qwen3_vl(config: &Config, root: &Weights) -> Result<Decoder> {
    qwen3_vl(&config.with_defaults(json!({ "head_dim": 128 })), root, false)
}

pub fn build_qwen3_vl_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    qwen3_vl(&config.with_defaults(json!({ "num_experts_per_tok": 4 })), root, true)
}

fn qwen3_vl(config: &Config, root: &Weights, has_experts: bool) -> Result<Decoder> {
    let text = text(&config.with_defaults(json!({ "max_position_embeddings": 128_000, "rope_theta": 5e5 })), root)?;
    let rotary = rotary(&text)?.with_interleaved_axes(config, [24, 20, 20])?;
    let experts = has_experts.then(|| softmax_top_k(&text, "moe_intermediate_size", true)).transpose()?;
    decoder(&text, rotary, Generation::Three, experts, |_, _| false)
}

fn rotary(text: &TextBuilder) -> Result<Rotary> {
    Rotary::read(&text.config, text.head_dim)
}

/// Whether each layer has experts, in a model that has any.
pub(super) fn sparse_layers(text: &TextBuilder) -> Result<Vec<bool>> {
    let dense: Vec<usize> = text.config.or("mlp_only_layers", Vec::new())?;
    let step = text.config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    Ok((0..text.layers).map(|index| !dense.contains(&index) && (index + 1).is_multiple_of(step)).collect())
}

pub(super) fn with_shared_expert(text: &TextBuilder, normalize: bool) -> Result<MoeShape> {
    let shared = Some(("mlp.shared_expert", text.config.size("shared_expert_intermediate_size")?));
    Ok(MoeShape { shared, gates_shared: true, ..softmax_top_k(text, "moe_intermediate_size", normalize)? })
}

fn text<'a>(config: &Config, root: &Weights<'a>) -> Result<TextBuilder<'a>> {
    TextBuilder::new(
        &config.with_defaults(json!({ "max_position_embeddings": 32_768, "sliding_window": 4096 })),
        root,
        NormKind::Rms,
    )
}

/// `slides` says, from a layer's index and `max_window_layers`, whether it has a window when windows are on.
fn decoder(
    text: &TextBuilder,
    rotary: Rotary,
    generation: Generation,
    experts: Option<MoeShape>,
    slides: fn(usize, usize) -> bool,
) -> Result<Decoder> {
    let config = &text.config;
    let rope = rotary.upload(text.body.loader.ops);
    let uses_windows = config.flag("use_sliding_window")?;
    let window_layers = config.or("max_window_layers", 28)?;
    let windows = text.windows(|index| uses_windows && slides(index, window_layers))?;
    let is_sparse = sparse_layers(text)?;
    text.decoder(|index, layer| {
        let spec = Attention { window: windows[index], ..text.attention(Some(&rope)) };
        let (spec, biases) = match generation {
            Generation::Two => (spec, Biases { qkv: config.or("qkv_bias", true)?, output: false }),
            Generation::Three => (
                text.with_head_norms(spec, &layer.at("self_attn"), ["q_norm", "k_norm"])?,
                Biases::all(config.flag("attention_bias")?),
            ),
        };
        let attention = SelfAttention::load(text, layer, spec, biases)?;
        Ok(match experts.as_ref().filter(|_| is_sparse[index]) {
            Some(experts) => Layer::new(attention, Moe::load(text, layer, experts)?),
            None => Layer::new(attention, text.mlp(layer, false)?),
        })
    })
}
