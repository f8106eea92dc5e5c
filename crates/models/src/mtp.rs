//! A checkpoint's multi-token prediction (MTP) head: one more layer, which takes the hidden state of a token and the
//! embedding of the next, and guesses the token after that.

use anyhow::{Context, Result};
use tailrace_ops::{AroundNorm, Batch, Fused, HiddenStates, Linear, Matrix, Norm, Ops};

use crate::{
    decoder::Decoder,
    layers::{ForwardContext, Layer, TextBuilder},
    weights::Weights,
};

/// It comes in two halves, since every token must go through its attention, and only a guess needs the rest.
pub struct MtpHead {
    embedding_norm: Norm,
    hidden_norm: Norm,
    projection: Linear,
    layer: Layer,
    norm: Norm,
    /// It is the last layer of the model's KV cache.
    cache_layer: usize,
    /// The model's own.
    embedding: Matrix,
    model_norm: Norm,
    lm_head: Linear,
}

/// Where a family keeps its head.
pub(crate) enum MtpNames {
    /// Under `mtp`.
    Qwen,
    /// As the layer after the last.
    DeepSeek,
}

impl MtpHead {
    /// The model's last norm, which its `forward` leaves to the logits, and which the head's input has been through.
    pub fn input(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates {
        ops.norm(hidden, &self.model_norm, AroundNorm::default())
    }

    /// The first half, which writes the head's keys and values. The batch has the token that follows each row.
    pub fn attend(&self, ops: &Ops, hidden: &HiddenStates, batch: &mut Batch<'_>) -> HiddenStates {
        let embedded = ops.embed(&self.embedding, 1.0, batch);
        let normed = |x, norm| ops.norm(x, norm, AroundNorm::default());
        let joined = ops.concatenate(&[&normed(&embedded, &self.embedding_norm), &normed(hidden, &self.hidden_norm)]);
        let x = ops.linear(&joined.of_batch(batch), &self.projection, Fused::default());
        let mut context = ForwardContext { cache_layer: self.cache_layer, ..ForwardContext::new(ops, batch) };
        self.layer.mixer.mix(&mut context, &x)
    }

    /// The second half: the input for a further guess, and the logits of this one.
    pub fn guess(&self, ops: &Ops, attended: &HiddenStates, batch: &mut Batch<'_>) -> (HiddenStates, HiddenStates) {
        let x = self.layer.feed_forward.add_to(&ForwardContext::new(ops, batch), attended, attended);
        let hidden = ops.norm(&x, &self.norm, AroundNorm::default());
        let logits = ops.linear(&hidden, &self.lm_head, Fused { f32_output: true, ..Fused::default() });
        (hidden, logits)
    }
}

impl TextBuilder<'_> {
    /// Adds the checkpoint's first head, if it has one and the options ask for it.
    pub(crate) fn with_mtp_head(
        &self,
        mut decoder: Decoder,
        names: MtpNames,
        layer: impl FnOnce(&Weights) -> Result<Layer>,
    ) -> Result<Decoder> {
        let (head, [embedding_norm, hidden_norm, projection, block, norm]) = match names {
            MtpNames::Qwen => (
                Weights::root(self.body.loader).at("mtp"),
                ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm"],
            ),
            MtpNames::DeepSeek => {
                (self.body.at("layers").at(self.layers), ["enorm", "hnorm", "eh_proj", "", "shared_head.norm"])
            }
        };
        if !self.body.loader.options.mtp_head || !head.at(projection).exists() {
            return Ok(decoder);
        }
        let layer = layer(&head.at(block))?;
        let cache_layer = decoder.spec.layers.len();
        decoder.spec.layers.extend(layer.mixer.cache_specs());
        decoder.mtp_head = Some(MtpHead {
            embedding_norm: self.norm(&head.at(embedding_norm))?,
            hidden_norm: self.norm(&head.at(hidden_norm))?,
            projection: head.at(projection).linear(self.hidden, 2 * self.hidden, false)?,
            layer,
            norm: self.norm(&head.at(norm))?,
            cache_layer,
            embedding: decoder.embedding.clone(),
            model_norm: decoder.norm.clone().context("the head needs a model with a last norm")?,
            lm_head: decoder.lm_head.clone(),
        });
        Ok(decoder)
    }
}
