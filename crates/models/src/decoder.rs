//! The stack of layers that every family is built as.

use tailrace_ops::{Batch, Fused, Linear, Matrix, Norm, Ops, Tokens};

use crate::{LayerSpec, blocks::Layer};

/// A language model. It holds no state of any sequence.
pub trait Model {
    fn spec(&self) -> &ModelSpec;

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> Tokens;

    /// Runs the layers over embedded tokens. Returns the final hidden states of the `wanted` rows, or of all.
    fn forward(&self, ops: &Ops, x: Tokens, batch: &mut Batch<'_>, wanted: Option<&[usize]>) -> Tokens;

    /// In f32.
    fn logits(&self, ops: &Ops, hidden: &Tokens) -> Tokens;
}

#[derive(Debug, Clone)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub context_length: usize,
    pub layers: Vec<LayerSpec>,
}

pub(crate) struct Decoder {
    pub spec: ModelSpec,
    pub embedding: Matrix,
    pub embedding_scale: f32,
    pub layers: Vec<Layer>,
    pub norm: Norm,
    pub head: Linear,
    pub logit_scale: f32,
}

impl Model for Decoder {
    fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> Tokens {
        ops.embed(&self.embedding, self.embedding_scale, batch)
    }

    fn forward(&self, ops: &Ops, x: Tokens, batch: &mut Batch<'_>, wanted: Option<&[usize]>) -> Tokens {
        let last = self.layers.len() - 1;
        let layers = self.layers.iter().enumerate();
        layers.fold(x, |x, (index, layer)| layer.apply(ops, &x, batch, index, wanted.filter(|_| index == last)))
    }

    fn logits(&self, ops: &Ops, hidden: &Tokens) -> Tokens {
        let fused = Fused { norm: Some(&self.norm), scale: self.logit_scale, f32_output: true, ..Fused::default() };
        ops.linear(hidden, &self.head, fused)
    }
}
