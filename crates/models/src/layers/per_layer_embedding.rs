//! Per-layer embeddings: a small input of its own for each layer, from the token and from its main embedding.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::{Result, ensure};
use tailrace_ops::{AroundNorm, Batch, Fused, HiddenStates, Linear, Matrix, Norm, Ops};

use super::TextBuilder;

pub struct PerLayerEmbedding {
    table: Matrix,
    projection: Linear,
    /// Over each layer's share. Its weight holds the `1 / sqrt(2)` of the sum.
    norm: Norm,
}

impl PerLayerEmbedding {
    pub fn load(text: &TextBuilder, width: usize) -> Result<Self> {
        let body = &text.body;
        let rows = text.config.size("vocab_size_per_layer_input")?;
        ensure!(rows >= text.vocab_size, "`vocab_size_per_layer_input` cannot be less than `vocab_size`");
        let table = body.at("embed_tokens_per_layer").rows(&[rows, text.layers * width])?;
        let table = body.loader.matrices(vec![vec![table]], false)?.remove(0);
        body.loader.footprint.borrow_mut().lookup_only +=
            table.arrays().iter().map(|array| array.bytes()).sum::<usize>();
        let mut weight = body.at("per_layer_projection_norm.weight").floats(&[width])?;
        weight.iter_mut().for_each(|value| *value *= FRAC_1_SQRT_2);
        let projection = body.at("per_layer_model_projection").linear(text.layers * width, text.hidden, false)?;
        Ok(Self { table, projection, norm: text.rms_norm(body, &weight) })
    }

    /// `[tokens, layers * width]`.
    pub fn embed(&self, ops: &Ops, x: &HiddenStates, batch: &Batch<'_>) -> HiddenStates {
        let looked_up = ops.embed(&self.table, (self.norm.span as f32).sqrt() * FRAC_1_SQRT_2, batch);
        let projected =
            ops.linear(x, &self.projection, Fused { scale: (x.width() as f32).sqrt().recip(), ..Fused::default() });
        ops.norm(&projected, &self.norm, AroundNorm { residual: Some(&looked_up), ..AroundNorm::default() })
    }
}
