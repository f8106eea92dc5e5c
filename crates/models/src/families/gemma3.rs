//! Gemma 3's text model: norms on both sides of each block, and windowed layers with a rotation of their own.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::{Attention, ImageMask};

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, Mlp, NormKind, Rotary, SelfAttention, TextBuilder},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let config = config.with_defaults(json!({
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072,
        "num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "rope_theta": 1e6,
        "sliding_window": 4096, "sliding_window_pattern": 6, "vocab_size": 262_208,
    }));
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        ensure!(!config.has(key), "`{key}` is not supported");
    }
    ensure!(!config.flag("use_bidirectional_attention")?, "this is an embedding model, which cannot generate text");
    let text = TextBuilder::new(&config, root, NormKind::RmsOnePlus)?;
    let pattern = config.size("sliding_window_pattern")?;
    let windows = text.windows(|index| !(index + 1).is_multiple_of(pattern))?;

    let by_kind = config.section("rope_parameters")?.unwrap_or_default();
    let local = Config::default().with_defaults(json!({ "rope_theta": config.or("rope_local_base_freq", 1e4)? }));
    let [local, global] =
        [("sliding_attention", local), ("full_attention", Rotary::parameters(&config)?)].map(|(kind, old_form)| {
            let parameters = by_kind.section(kind)?.map(|new_form| new_form.inheriting(&old_form, &["rope_theta"]));
            anyhow::Ok(Rotary::over(&parameters.unwrap_or(old_form), text.head_dim)?.upload(root.loader.ops))
        });
    let local = local?;
    let global = global?;

    let decoder = text.decoder(|index, layer| {
        let window = windows[index];
        let norm = |name| text.norm(&layer.at(name)).map(Some);
        let scale = config.get::<f32>("query_pre_attn_scalar")?.sqrt().recip();
        let spec = Attention {
            window,
            scale,
            images: ImageMask::Ahead,
            ..text.attention(Some(if window.is_some() { &local } else { &global }))
        };
        let spec = text.with_head_norms(spec, &layer.at("self_attn"), ["q_norm", "k_norm"])?;
        let mut attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        attention.output.norm = norm("post_attention_layernorm")?;
        let inner = config.size("intermediate_size")?;
        let mut mlp = Mlp::gated(&text, norm("pre_feedforward_layernorm")?, &layer.at("mlp"), inner, false)?;
        mlp.output.norm = norm("post_feedforward_layernorm")?;
        Ok(Layer::new(attention, mlp))
    })?;
    Ok(Decoder { embedding_scale: (text.hidden as f32).sqrt(), ..decoder })
}
