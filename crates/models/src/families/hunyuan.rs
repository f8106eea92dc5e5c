//! Hunyuan's dense models, which norm each head after it is rotated.

use anyhow::Result;
use serde_json::json;
use tailrace_ops::{Attention, Norm};

use crate::{
    Config,
    decoder::Decoder,
    layers::{Biases, Layer, NormKind, SelfAttention, TextBuilder},
    weights::Weights,
};

pub fn build(config: &Config, root: &Weights) -> Result<Decoder> {
    let text = TextBuilder::new(&config.with_defaults(json!({ "rms_norm_eps": 1e-5 })), root, NormKind::Rms)?;
    let rope = text.rope()?;
    text.decoder(|_, layer| {
        let [query, key] = ["query_layernorm", "key_layernorm"].map(|name| layer.at("self_attn").at(name).at("weight"));
        let query = query.floats(&[text.head_dim])?;
        let key = key.floats(&[text.head_dim])?;
        // A trim rotates cached keys again, which is wrong if they were weighted after RoPE. So the keys' norm weights
        // are folded into the queries', which gives the same scores.
        let both: Vec<f32> = query.iter().zip(key).map(|(query, key)| query * key).collect();
        let [query_norm, key_norm] = [both, vec![1.0; text.head_dim]].map(|weight| {
            Some(Norm {
                centered: false,
                span: text.head_dim,
                eps: text.eps,
                weight: layer.upload(&weight),
                bias: None,
            })
        });
        let spec = Attention { query_norm, key_norm, norm_after_rope: true, ..text.attention(Some(&rope)) };
        let attention = SelfAttention::load(&text, layer, spec, Biases::all(config.flag("attention_bias")?))?;
        Ok(Layer::new(attention, text.mlp(layer, false)?))
    })
}
