//! The stack of layers that every family is built as.

use tailrace_ops::{Batch, Fused, HiddenStates, LayerCacheSpec, Linear, Matrix, Norm, Ops};

use crate::layers::Layer;

/// A language model. The KV cache is passed in with each batch.
pub trait LanguageModel {
    fn spec(&self) -> &ModelSpec;

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> HiddenStates;

    /// Runs the layers over embedded tokens. Returns the final hidden states of `logit_rows`, or of all rows.
    fn forward(&self, ops: &Ops, x: HiddenStates, batch: &mut Batch<'_>, logit_rows: Option<&[usize]>) -> HiddenStates;

    /// In f32.
    fn logits(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates;
}

#[derive(Debug, Clone)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub context_length: usize,
    pub layers: Vec<LayerCacheSpec>,
}

pub(crate) struct Decoder {
    pub spec: ModelSpec,
    pub embedding: Matrix,
    pub embedding_scale: f32,
    pub layers: Vec<Layer>,
    pub norm: Norm,
    pub lm_head: Linear,
    pub logit_scale: f32,
}

impl LanguageModel for Decoder {
    fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> HiddenStates {
        ops.embed(&self.embedding, self.embedding_scale, batch)
    }

    fn forward(&self, ops: &Ops, x: HiddenStates, batch: &mut Batch<'_>, logit_rows: Option<&[usize]>) -> HiddenStates {
        let last = self.layers.len() - 1;
        let layers = self.layers.iter().enumerate();
        layers.fold(x, |x, (index, layer)| layer.apply(ops, &x, batch, index, logit_rows.filter(|_| index == last)))
    }

    fn logits(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates {
        let fused = Fused { norm: Some(&self.norm), scale: self.logit_scale, f32_output: true, ..Fused::default() };
        ops.linear(hidden, &self.lm_head, fused)
    }
}
