//! Qwen2 and Qwen3, dense and with experts.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Attention;

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Moe, MoeShape, NormKind, SelfAttention, TextBuilder, softmax_top_k},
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
    decoder(&text(config, root)?, Generation::Two, None, |index, first_sliding| index >= first_sliding)
}

pub fn build_qwen3(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(&config.with_defaults(json!({ "head_dim": 128 })), root)?;
    decoder(&text, Generation::Three, None, |index, first_sliding| index >= first_sliding)
}

pub fn build_qwen2_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(config, root)?;
    let experts = with_shared_expert(&text, config.flag("norm_topk_prob")?)?;
    decoder(&text, Generation::Two, Some(experts), |index, end| index < end && index.is_multiple_of(2))
}

pub fn build_qwen3_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(config, root)?;
    let experts = softmax_top_k(&text, "moe_intermediate_size", config.flag("norm_topk_prob")?)?;
    decoder(&text, Generation::Three, Some(experts), |_, _| true)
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
    generation: Generation,
    experts: Option<MoeShape>,
    slides: fn(usize, usize) -> bool,
) -> Result<Decoder> {
    let config = &text.config;
    let rope = text.rope()?;
    let uses_windows = config.flag("use_sliding_window")?;
    let window_layers = config.or("max_window_layers", 28)?;
    let windows = text.windows(|index| uses_windows && slides(index, window_layers))?;
    let dense_layers: Vec<usize> = config.or("mlp_only_layers", Vec::new())?;
    let sparse_step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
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
        Ok(
            match experts.as_ref().filter(|_| !dense_layers.contains(&index) && (index + 1).is_multiple_of(sparse_step))
            {
                Some(experts) => Layer::new(attention, Moe::load(text, layer, experts)?),
                None => Layer::new(attention, text.mlp(layer, false)?),
            },
        )
    })
}
