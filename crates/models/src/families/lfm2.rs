//! LFM2, dense and with experts: most mixers are a short convolution between two gates.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::{Conv, HiddenStates, LayerCacheSpec, Linear, Norm, Scoring};

use crate::{
    Config,
    decoder::Decoder,
    layers::{
        Biases, FeedForward, ForwardContext, Layer, Mixer, Mlp, Moe, NormKind, Output, SelfAttention, TextBuilder,
        conv, normed, softmax_top_k,
    },
    weights::Weights,
};

pub fn build_dense(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(&config.with_defaults(json!({ "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256 })), root)?;
    let config = &text.config;
    let mut inner = config.size(config.spelling(&["block_ff_dim", "intermediate_size"]))?;
    if config.or("block_auto_adjust_ff_dim", true)? {
        inner = 2 * inner / 3;
        if let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? {
            inner = ((multiplier * inner as f64) as usize).next_multiple_of(config.size("block_multiple_of")?);
        }
    }
    decoder(&text, |_, layer| mlp(&text, layer, inner))
}

pub fn build_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = text(&config.with_defaults(json!({ "num_experts_per_tok": 4 })), root)?;
    let mut experts = softmax_top_k(&text, "moe_intermediate_size", config.or("norm_topk_prob", true)?)?;
    experts.router.scoring = Scoring::Sigmoid;
    experts.router.scale = config.or("routed_scaling_factor", 1.0)?;
    experts.router_bias = config.or("use_expert_bias", true)?.then_some("expert_bias");
    decoder(&text, |index, layer| {
        if index < config.or("num_dense_layers", 2)? {
            return mlp(&text, layer, config.size("intermediate_size")?);
        }
        Ok(Box::new(Moe::load(&text, layer, &experts)?))
    })
}

fn text<'a>(config: &Config, root: &Weights<'a>) -> Result<TextBuilder<'a>> {
    let defaults =
        json!({ "conv_L_cache": 3, "max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6 });
    let tied: Option<bool> = config.optional(config.spelling(&["tie_embedding", "tie_word_embeddings"]))?;
    let renamed = json!({ "rms_norm_eps": config.or("norm_eps", 1e-5)?, "tie_word_embeddings": tied });
    TextBuilder::new(&config.with_defaults(defaults).with(renamed), root, NormKind::Rms)
}

fn mlp(text: &TextBuilder, layer: &Weights, inner: usize) -> Result<Box<dyn FeedForward>> {
    let norm = text.norm(&layer.at("ffn_norm"))?;
    Ok(Box::new(Mlp::gated(text, Some(norm), &layer.at("feed_forward"), inner, false)?))
}

fn decoder(
    text: &TextBuilder,
    feed_forward: impl Fn(usize, &Weights) -> Result<Box<dyn FeedForward>>,
) -> Result<Decoder> {
    let rope = text.rope()?;
    let attending: Vec<usize> = text.config.or("full_attn_idxs", (0..text.layers).collect())?;
    let by_index = || (0..text.layers).map(|index| !attending.contains(&index)).collect();
    let is_conv = text.layer_types(&["conv"])?.unwrap_or_else(by_index);
    text.decoder(|index, layer| {
        let norm = text.norm(&layer.at("operator_norm"))?;
        let mixer: Box<dyn Mixer> = if is_conv[index] {
            Box::new(ShortConv::load(text, norm, &layer.at("conv"))?)
        } else {
            let weights = layer.at("self_attn");
            let spec = text.with_head_norms(text.attention(Some(&rope)), &weights, ["q_layernorm", "k_layernorm"])?;
            Box::new(SelfAttention::separate(text, norm, &weights, spec, Biases::all(false))?)
        };
        Ok(Layer { mixer, feed_forward: feed_forward(index, layer)?, parallel: false })
    })
}

struct ShortConv {
    norm: Norm,
    /// The gate before the convolution, the gate after it, and its input.
    input: Linear,
    conv: Conv,
    output: Output,
}

impl ShortConv {
    fn load(text: &TextBuilder, norm: Norm, weights: &Weights) -> Result<Self> {
        let biased = text.config.flag("conv_bias")?;
        let mut conv = conv(&weights.at("conv"), text.hidden, text.config.size("conv_L_cache")?, biased)?;
        conv.is_activated = false;
        conv.is_gated = true;
        let input = weights.at("in_proj").linear(3 * text.hidden, text.hidden, biased)?;
        Ok(Self { norm, input, conv, output: text.output(&weights.at("out_proj"), text.hidden, biased)? })
    }
}

impl Mixer for ShortConv {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        // It has no matrices, but the pool has no empty arrays.
        Some(LayerCacheSpec::Recurrent { conv: [self.conv.taps() - 1, self.conv.channels()], matrices: [1; 3] })
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let input = ops.linear(x, &self.input, normed(&self.norm));
        self.output.add_to(ops, &ops.conv(&input, &self.conv, context.batch, context.cache_layer), x)
    }
}
