//! BERT's kind of layer: attention that sees the whole text, and a layer norm after each block's residual.

use anyhow::{Result, ensure};
use tailrace_ops::{
    Activation, AroundNorm, Attention, CachelessAttention, Fused, HiddenStates, LayerCacheSpec, Linear, Norm, Ops,
    Projections,
};

use crate::{
    Config,
    layers::{FeedForward, ForwardContext, HParams, Mixer, NormKind},
    weights::{Precision, Weights},
};

/// On a CPU the cacheless op holds all of a query's scores at once, which suits only short texts.
const LONGEST_CACHELESS: usize = 1024;

pub(super) struct PostNormAttention {
    pub qkv: Linear,
    pub kind: AttentionKind,
    pub output: NormedOutput,
}

#[derive(Clone)]
pub(super) enum AttentionKind {
    Cacheless(CachelessAttention),
    /// Through the scratch pool, for long texts and for RoPE.
    Pooled(Box<Attention>),
}

pub(super) struct PostNormMlp {
    pub up: Linear,
    pub activation: Activation,
    pub gated: bool,
    pub output: NormedOutput,
}

/// `norm(residual + linear(x))`.
pub(super) struct NormedOutput {
    linear: Linear,
    norm: Norm,
}

pub(super) fn hparams(config: &Config) -> Result<HParams> {
    let hidden = config.size(config.spelling(&["hidden_size", "n_embd"]))?;
    let heads = config.size(config.spelling(&["num_attention_heads", "n_head"]))?;
    ensure!(hidden.is_multiple_of(heads), "`hidden_size` is not a multiple of `num_attention_heads`");
    Ok(HParams {
        hidden,
        heads,
        kv_heads: heads,
        head_dim: hidden / heads,
        activation: config.activation("hidden_act", "gelu")?,
        norm_kind: NormKind::Layer,
        eps: config.or(config.spelling(&["layer_norm_eps", "layer_norm_epsilon"]), 1e-12)?,
        residual_scale: 1.0,
    })
}

/// The encoder, under the first of these names or under none. `--quantize 4`, which is mostly meant for a chat model
/// beside it, would save little here and cost much.
pub(super) fn body<'a>(root: &Weights<'a>, names: &[&str]) -> Weights<'a> {
    root.at_any(&[&[""], names].concat()).with_precision(Precision::AtLeast8Bits)
}

/// The first BERT checkpoints keep TensorFlow's names.
pub(super) fn layer_norm(hparams: &HParams, weights: &Weights) -> Result<Norm> {
    let vector = |names| weights.at_any(names).floats(&[hparams.hidden]).map(|values| weights.upload(&values));
    let weight = vector(&["weight", "gamma"])?;
    Ok(Norm { centered: true, span: hparams.hidden, eps: hparams.eps, weight, bias: Some(vector(&["bias", "beta"])?) })
}

impl AttentionKind {
    /// For texts of up to `length` tokens, whose positions are in their embeddings.
    pub fn plain(hparams: &HParams, length: usize) -> Self {
        let spec = Attention { causal: false, ..hparams.attention(None) };
        if length > LONGEST_CACHELESS {
            return Self::Pooled(spec.into());
        }
        Self::Cacheless(CachelessAttention { heads: spec.heads, scale: spec.scale, relative_bias: None })
    }
}

impl NormedOutput {
    pub fn load(hparams: &HParams, [linear, norm]: [Weights; 2], inputs: usize, biased: bool) -> Result<Self> {
        Ok(Self { linear: linear.linear(hparams.hidden, inputs, biased)?, norm: layer_norm(hparams, &norm)? })
    }

    fn add_to(&self, ops: &Ops, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let sum = ops.linear(x, &self.linear, Fused { residual: Some(residual), ..Fused::default() });
        ops.norm(&sum, &self.norm, AroundNorm::default())
    }
}

impl Mixer for PostNormAttention {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        if let AttentionKind::Pooled(spec) = &self.kind { Some(LayerCacheSpec::of(spec)) } else { None }
    }

    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let ops = context.ops;
        let [queries, keys, values] = &ops.linear(x, &self.qkv, Fused::default()).split([x.width(); 3]);
        let attended = match &self.kind {
            AttentionKind::Cacheless(spec) => ops.attend_cacheless([queries, keys, values], spec, context.batch),
            AttentionKind::Pooled(spec) => {
                let inputs = Projections { queries, keys, values: Some(values), gate: None };
                ops.attend(inputs, spec, context.batch, context.cache_layer)
            }
        };
        self.output.add_to(ops, &attended, x)
    }
}

impl FeedForward for PostNormMlp {
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        let fused = Fused { activation: Some(self.activation), gated: self.gated, ..Fused::default() };
        self.output.add_to(context.ops, &context.ops.linear(x, &self.up, fused), residual)
    }
}
