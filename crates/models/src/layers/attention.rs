//! Self-attention with grouped heads.

use anyhow::Result;
use tailrace_ops::{AroundNorm, Attention, HiddenStates, LayerCacheSpec, Linear, Norm, Projections};

use super::{ForwardContext, HParams, Mixer, Output, normed};
use crate::weights::Weights;

/// Which projections have a bias.
#[derive(Debug, Clone, Copy)]
pub struct Biases {
    pub qkv: bool,
    pub output: bool,
}

impl Biases {
    pub fn all(biased: bool) -> Self {
        Self { qkv: biased, output: biased }
    }
}

pub struct SelfAttention {
    pub norm: Norm,
    /// Queries, keys and values, then the output's gate if it has one.
    pub qkv: Linear,
    /// Norms over all of the queries and all of the keys, before they are cut into heads.
    pub full_width_norms: Option<[Norm; 2]>,
    pub spec: Attention,
    pub output: Output,
}

impl SelfAttention {
    /// With the usual names in a text model's layer.
    pub fn load(hparams: &HParams, layer: &Weights, spec: Attention, biases: Biases) -> Result<Self> {
        Self::separate(hparams, hparams.norm(&layer.at("input_layernorm"))?, &layer.at("self_attn"), spec, biases)
    }

    /// From `q_proj`, `k_proj` and `v_proj`.
    pub fn separate(hparams: &HParams, norm: Norm, weights: &Weights, spec: Attention, biases: Biases) -> Result<Self> {
        let [queries, keys, values] = widths(&spec);
        let qkv =
            weights.joined(&[("q_proj", queries), ("k_proj", keys), ("v_proj", values)], hparams.hidden, biases.qkv)?;
        let output = hparams.output(&weights.at_any(&["o_proj", "out_proj"]), queries, biases.output)?;
        Ok(Self { norm, qkv, full_width_norms: None, spec, output })
    }

    /// Adds `q_norm` and `k_norm`, each over all of its heads.
    pub fn with_full_width_norms(self, hparams: &HParams, layer: &Weights) -> Result<Self> {
        let [queries, keys, _] = widths(&self.spec);
        let norm = |name, width| hparams.norm_over(&layer.at("self_attn").at(name), width);
        Ok(Self { full_width_norms: Some([norm("q_norm", queries)?, norm("k_norm", keys)?]), ..self })
    }

    /// From one matrix that holds all three, and the output's.
    pub fn fused(
        hparams: &HParams,
        norm: Norm,
        [qkv, output]: [Weights; 2],
        spec: Attention,
        biases: Biases,
    ) -> Result<Self> {
        let qkv = qkv.linear(widths(&spec).iter().sum(), hparams.hidden, biases.qkv)?;
        let output = hparams.output(&output, widths(&spec)[0], biases.output)?;
        Ok(Self { norm, qkv, full_width_norms: None, spec, output })
    }
}

impl Mixer for SelfAttention {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        Some(LayerCacheSpec::of(&self.spec))
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ForwardContext { ops, cache_layer: layer, .. } = *context;
        let [q, k, v] = widths(&self.spec);
        let projected = ops.linear(x, &self.qkv, normed(&self.norm));
        let [mut queries, mut keys, values, gate] = projected.split([q, k, v, projected.width() - q - k - v]);
        if let Some([query_norm, key_norm]) = &self.full_width_norms {
            queries = ops.norm(&queries, query_norm, AroundNorm::default());
            keys = ops.norm(&keys, key_norm, AroundNorm::default());
        }
        let gate = (gate.width() > 0).then_some(&gate);
        let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate };
        self.output.add_to(ops, &ops.attend(inputs, &self.spec, context.batch, layer), x)
    }
}

fn widths(spec: &Attention) -> [usize; 3] {
    [spec.heads * spec.key_dim, spec.kv_heads * spec.key_dim, spec.kv_heads * spec.value_dim]
}
