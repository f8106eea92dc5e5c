//! The stack of layers that every family is built as.

use tailrace_ops::{Batch, Fused, HiddenStates, LayerCacheSpec, Linear, Matrix, Norm, Ops, Pointwise};
use tailrace_types::TokenId;

use crate::{
    MtpHead,
    layers::{ForwardContext, Layer, PerLayerEmbedding},
};

/// A language model. The KV cache is passed in with each batch.
pub trait LanguageModel {
    fn spec(&self) -> &ModelSpec;

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> HiddenStates;

    /// Runs the layers over embedded tokens. Returns the final hidden states of `logit_rows`, or of all rows.
    ///
    /// Any columns of `x` past the hidden size are deepstack features, to be added after each of the first layers.
    fn forward(&self, ops: &Ops, x: HiddenStates, batch: &mut Batch<'_>, logit_rows: Option<&[usize]>) -> HiddenStates;

    /// In f32.
    fn logits(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates;

    fn mtp_head(&self) -> Option<&MtpHead> {
        None
    }
}

#[derive(Debug, Clone)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub context_length: usize,
    /// See [`tailrace_types::ModelInfo::short_context`].
    pub short_context: Option<usize>,
    /// What must stand in for an image's tokens, in a model that looks at them as well as at the image's features.
    pub pad_token: Option<TokenId>,
    /// Of the layers that cache anything.
    pub layers: Vec<LayerCacheSpec>,
}

pub(crate) struct Decoder {
    pub spec: ModelSpec,
    pub embedding: Matrix,
    pub embedding_scale: f32,
    pub per_layer_embedding: Option<PerLayerEmbedding>,
    pub layers: Vec<Layer>,
    pub norm: Option<Norm>,
    pub lm_head: Linear,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
    pub mtp_head: Option<MtpHead>,
}

impl LanguageModel for Decoder {
    fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> HiddenStates {
        ops.embed(&self.embedding, self.embedding_scale, batch)
    }

    fn forward(&self, ops: &Ops, x: HiddenStates, batch: &mut Batch<'_>, logit_rows: Option<&[usize]>) -> HiddenStates {
        let hidden = self.spec.hidden_size;
        let deepstack = (x.width() > hidden).then(|| x.to_array().pieces(1, &vec![hidden; x.width() / hidden]));
        let mut deepstack = deepstack.into_iter().flatten().map(HiddenStates::new);
        let mut x = deepstack.next().unwrap_or(x).of_batch(batch);
        let per_layer_inputs = self.per_layer_embedding.as_ref().map(|embedding| embedding.embed(ops, &x, batch));
        let mut context = ForwardContext { per_layer_inputs, ..ForwardContext::new(ops, batch) };
        for (index, layer) in self.layers.iter().enumerate() {
            context.layer = index;
            context.logit_rows = logit_rows.filter(|_| index + 1 == self.layers.len());
            x = layer.apply(&mut context, &x);
            context.cache_layer += layer.mixer.cache_specs().len();
            if let Some(features) = deepstack.next().filter(|_| x.count() > 0) {
                x = x.with_values(x.to_array() + context.narrowed(&features).to_array());
            }
        }
        x
    }

    fn logits(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates {
        let fused = Fused { norm: self.norm.as_ref(), scale: self.logit_scale, f32_output: true, ..Fused::default() };
        let logits = ops.linear(hidden, &self.lm_head, fused);
        self.logit_cap.map_or(logits.clone(), |cap| ops.pointwise(&logits, Pointwise::SoftCap(cap)))
    }

    fn mtp_head(&self) -> Option<&MtpHead> {
        self.mtp_head.as_ref()
    }
}
