//! Granite: Llama with four multipliers, then with experts, then with Mamba-2 in most layers.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::Attention;

use crate::{
    Config,
    decoder::Decoder,
    layers::{
        Biases, FeedForward, Layer, Mamba, MambaShape, Mixer, Mlp, Moe, MoeShape, NormKind, SelfAttention, TextBuilder,
        softmax_top_k,
    },
    weights::Weights,
};

pub fn build_dense(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(config, root, false, |text, layer| Ok(Box::new(text.mlp(layer, text.config.flag("mlp_bias")?)?)))
}

pub fn build_moe(config: &Config, root: &Weights) -> Result<Decoder> {
    decoder(config, root, false, |text, layer| Ok(Box::new(Moe::load(text, layer, &experts(text)?)?)))
}

pub fn build_hybrid(config: &Config, root: &Weights) -> Result<Decoder> {
    let defaults =
        json!({ "mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_conv": 4, "shared_intermediate_size": 1024 });
    decoder(&config.with_defaults(defaults), root, true, |text, layer| {
        let inner = text.config.size("shared_intermediate_size")?;
        if text.config.or("num_local_experts", 0usize)? > 0 {
            return Ok(Box::new(Moe::load(
                text,
                layer,
                &MoeShape { shared: Some(("shared_mlp", inner)), ..experts(text)? },
            )?));
        }
        let norm = text.norm(&layer.at("post_attention_layernorm"))?;
        Ok(Box::new(Mlp::gated(text, Some(norm), &layer.at_any(&["shared_mlp", "mlp"]), inner, false)?))
    })
}

fn experts(text: &TextBuilder) -> Result<MoeShape> {
    softmax_top_k(text, "intermediate_size", true)
}

fn mamba_shape(text: &TextBuilder) -> Result<MambaShape> {
    let config = &text.config;
    Ok(MambaShape {
        heads: config.size("mamba_n_heads")?,
        inner: config.size("mamba_expand")? * text.hidden,
        groups: config.size("mamba_n_groups")?,
        state_dim: config.size("mamba_d_state")?,
        taps: config.size("mamba_d_conv")?,
        conv_bias: config.or("mamba_conv_bias", true)?,
        projection_bias: config.flag("mamba_proj_bias")?,
    })
}

fn decoder(
    config: &Config,
    root: &Weights,
    is_hybrid: bool,
    feed_forward: fn(&TextBuilder, &Weights) -> Result<Box<dyn FeedForward>>,
) -> Result<Decoder> {
    let multiplier = |key| config.or(key, 1f32);
    let mut text = TextBuilder::new(config, root, NormKind::Rms)?;
    text.hparams.residual_scale = multiplier("residual_multiplier")?;
    let is_mamba = text.layer_types(&["mamba", "linear_attention"])?.unwrap_or(vec![is_hybrid; text.layers]);
    let has_positions = !is_hybrid || config.optional::<String>("position_embedding_type")?.as_deref() == Some("rope");
    let rope = has_positions.then(|| text.rope()).transpose()?;
    let decoder = text.decoder(|index, layer| {
        let mixer: Box<dyn Mixer> = if is_mamba[index] {
            Box::new(Mamba::load(
                &text,
                text.norm(&layer.at("input_layernorm"))?,
                &layer.at("mamba"),
                &mamba_shape(&text)?,
            )?)
        } else {
            let spec = Attention { scale: multiplier("attention_multiplier")?, ..text.attention(rope.as_ref()) };
            Box::new(SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?)
        };
        Ok(Layer { mixer, feed_forward: feed_forward(&text, layer)?, parallel: false })
    })?;
    let embedding_scale = multiplier("embedding_multiplier")?;
    let logit_scale = multiplier("logits_scaling")?.recip();
    Ok(Decoder { embedding_scale, logit_scale, ..decoder })
}
