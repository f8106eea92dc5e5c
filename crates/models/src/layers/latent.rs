//! Multi-head latent attention (MLA), in its absorbed form. The KV cache holds only the latent and one rotary key:
//! queries are mapped into the latent space, and the result out of it, so keys and values are never expanded.

use std::rc::Rc;

use anyhow::Result;
use tailrace_ops::{Attention, HiddenStates, LayerCacheSpec, Linear, Matrix, Norm, Projections, Rope};

use super::{ForwardContext, HParams, Mixer, Output, Rotary, TextBuilder, normed};
use crate::weights::{Rows, Weights};

/// The two inner norms do not follow `rms_norm_eps`.
const INNER_EPS: f32 = 1e-6;

pub struct LatentAttention {
    norm: Norm,
    /// The queries, or their low-rank form, then the latent and the rotary key.
    input: Linear,
    expand_queries: Option<(Norm, Linear)>,
    into_latent: Matrix,
    spec: Attention,
    out_of_latent: Matrix,
    output: Output,
}

impl LatentAttention {
    /// The rotation of the part of a key that follows the latent.
    pub fn rope(text: &TextBuilder) -> Result<Rc<Rope>> {
        let rotary = Rotary::over(&Rotary::parameters(&text.config)?, text.config.size("qk_rope_head_dim")?)?;
        let first = text.config.size("kv_lora_rank")?;
        let interleaved = text.config.or("rope_interleave", true)?;
        Ok(Rotary { first, interleaved, ..rotary }.upload(text.body.loader.ops))
    }

    pub fn load(text: &TextBuilder, layer: &Weights, rope: &Rc<Rope>) -> Result<Self> {
        let config = &text.config;
        let weights = layer.at("self_attn");
        let heads = text.heads;
        let latent = rope.first;
        let rope_dim = 2 * rope.pairs();
        let nope_dim = config.size("qk_nope_head_dim")?;
        let value_dim = config.size("v_head_dim")?;
        let inner = HParams { eps: INNER_EPS, ..text.hparams };
        let biased = config.flag("attention_bias")?;

        let query_width = heads * (nope_dim + rope_dim);
        let compressed = ("kv_a_proj_with_mqa", latent + rope_dim);
        let (input, expand_queries) = match config.optional_size("q_lora_rank")? {
            None => (weights.joined(&[("q_proj", query_width), compressed], text.hidden, biased)?, None),
            Some(rank) => {
                let norm = inner.norm_over(&weights.at("q_a_layernorm"), rank)?;
                let expand = weights.at("q_b_proj").linear(query_width, rank, false)?;
                (weights.joined(&[("q_a_proj", rank), compressed], text.hidden, biased)?, Some((norm, expand)))
            }
        };
        let parameters = Rotary::parameters(config)?;
        let spec = Attention {
            kv_heads: 1,
            key_dim: latent + rope_dim,
            value_dim: latent,
            latent: true,
            scale: Rotary::score_factor(&parameters)? / ((nope_dim + rope_dim) as f32).sqrt(),
            key_norm: Some(inner.norm_over(&weights.at("kv_a_layernorm"), latent)?),
            query_scaling: Rotary::query_scaling(&parameters)?,
            ..text.attention(Some(rope))
        };
        let [into_latent, out_of_latent] = head_maps(&weights, heads, latent, nope_dim, value_dim)?;
        let norm = text.norm(&layer.at("input_layernorm"))?;
        let output = text.output(&weights.at("o_proj"), heads * value_dim, biased)?;
        Ok(Self { norm, input, expand_queries, into_latent, spec, out_of_latent, output })
    }
}

/// Each head's `[latent, nope_dim]` and `[value_dim, latent]` maps: as MLX stores them, or cut from `kv_b_proj`.
fn head_maps(weights: &Weights, heads: usize, latent: usize, nope_dim: usize, value_dim: usize) -> Result<[Matrix; 2]> {
    let by_head = |rows: &Rows, first, count| {
        weights.stack((0..heads).map(|head| rows.slice(head * rows.count() / heads + first, count)))
    };
    if weights.at("embed_q").exists() {
        let into = weights.at("embed_q").rows(&[heads, latent, nope_dim])?;
        let out_of = weights.at("unembed_out").rows(&[heads, value_dim, latent])?;
        return Ok([by_head(&into, 0, latent)?, by_head(&out_of, 0, value_dim)?]);
    }
    let both = weights.at("kv_b_proj").rows(&[heads * (nope_dim + value_dim), latent])?;
    let into = weights.computed(&[heads, latent, nope_dim], || {
        let mut transposed = Vec::with_capacity(heads * latent * nope_dim);
        for head in 0..heads {
            let keys = both.slice(head * (nope_dim + value_dim), nope_dim).read_floats()?;
            transposed.extend((0..latent * nope_dim).map(|at| keys[at % nope_dim * latent + at / nope_dim]));
        }
        Ok(transposed)
    })?;
    Ok([by_head(&into, 0, latent)?, by_head(&both, nope_dim, value_dim)?])
}

impl Mixer for LatentAttention {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        Some(LayerCacheSpec::of(&self.spec))
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ForwardContext { ops, cache_layer: layer, .. } = *context;
        let projected = ops.linear(x, &self.input, normed(&self.norm));
        let [mut queries, keys] = projected.split([projected.width() - self.spec.key_dim, self.spec.key_dim]);
        if let Some((norm, expand)) = &self.expand_queries {
            queries = ops.linear(&queries, expand, normed(norm));
        }
        let queries = ops.linear_by_head(&queries, &self.into_latent);
        let attended = ops.attend(
            Projections { queries: &queries, keys: &keys, values: None, gate: None },
            &self.spec,
            context.batch,
            layer,
        );
        self.output.add_to(ops, &ops.linear_by_head(&attended, &self.out_of_latent), x)
    }
}
