//! Building a decoder around a family's layers: the embeddings, the last norm and the LM head.

use anyhow::Result;
use tailrace_ops::Linear;

use crate::{
    ModelSpec,
    decoder::Decoder,
    layers::{Layer, Rotary, TextBuilder},
    weights::{Rows, Weights},
};

impl TextBuilder<'_> {
    pub fn decoder(&self, layer: impl Fn(usize, &Weights) -> Result<Layer>) -> Result<Decoder> {
        self.decoder_within(Rotary::context_length(&self.config)?, Ok, layer)
    }

    /// `adjust` may change the rows of an output layer that is not tied.
    pub fn decoder_within(
        &self,
        context_length: usize,
        adjust: impl FnOnce(Rows) -> Result<Rows>,
        layer: impl Fn(usize, &Weights) -> Result<Layer>,
    ) -> Result<Decoder> {
        let loader = self.body.loader;
        let shape = [self.vocab_size, self.hidden];
        let embedding = self.body.at_any(&["embed_tokens", "word_embeddings", "embeddings"]);
        let table = embedding.rows(&shape)?;
        loader.footprint.borrow_mut().has_floats = !embedding.is_quantized();
        let untied_head = self.untied_head(&table)?.map(adjust).transpose()?;
        let head_rows = untied_head.clone().unwrap_or_else(|| table.clone());
        let embedding = loader.matrices(vec![vec![table]], false)?.remove(0);
        let parts = match untied_head {
            Some(rows) => {
                loader.footprint.borrow_mut().lookup_only = embedding.arrays().iter().map(|array| array.bytes()).sum();
                loader.matrices(vec![vec![rows]], false)?
            }
            None => vec![embedding.clone()],
        };
        let bias = self
            .config
            .flag("lm_head_bias")?
            .then(|| self.lm_head.at("bias").floats(&[self.vocab_size]))
            .transpose()?;
        let lora = self.lm_head.head_lora(&head_rows, bias.as_deref())?;
        let lm_head = Linear { parts, bias: bias.map(|bias| self.lm_head.upload(&bias)), lora };

        let layers = (0..self.layers).map(|index| layer(index, &self.body.at("layers").at(index)));
        let layers: Vec<Layer> = layers.collect::<Result<_>>()?;
        let spec = ModelSpec {
            vocab_size: self.vocab_size,
            hidden_size: self.hidden,
            context_length,
            short_context: None,
            pad_token: None,
            layers: layers
                .iter()
                .flat_map(|layer| layer.mixer.cache_specs())
                .map(|it| it.within(context_length))
                .collect(),
        };
        let norm = self.body.at_any(&["norm", "norm_f", "embedding_norm", "final_layernorm"]);
        let norm = self.has_final_norm.then(|| self.norm(&norm)).transpose()?;
        Ok(Decoder {
            spec,
            embedding,
            embedding_scale: 1.0,
            per_layer_embedding: None,
            layers,
            norm,
            lm_head,
            logit_scale: 1.0,
            logit_cap: None,
            mtp_head: None,
        })
    }

    /// The LM head, unless it is tied to the embeddings. As in transformers, a stored one that differs overrides the
    /// config.
    fn untied_head(&self, table: &Rows) -> Result<Option<Rows>> {
        let tied: Option<bool> = self.config.optional("tie_word_embeddings")?;
        if !self.lm_head.at("weight").exists() && !self.lm_head.is_quantized() && tied != Some(false) {
            return Ok(None);
        }
        let lm_head = self.lm_head.rows(&[self.vocab_size, self.hidden])?;
        if tied == Some(true) {
            // An untied head differs in every row, so a few are enough. With only headers, both reads fail and it
            // counts as tied.
            let row = |rows: &Rows, at| rows.slice(at, 1).read_floats().ok();
            if (0..self.vocab_size).step_by(self.vocab_size.div_ceil(32)).all(|at| row(&lm_head, at) == row(table, at))
            {
                self.lm_head.ignore();
                return Ok(None);
            }
            if !self.body.loader.is_dry_run {
                tracing::warn!(
                    "`tie_word_embeddings` is true, but the checkpoint has an lm_head of its own; using that"
                );
            }
        }
        Ok(Some(lm_head))
    }
}
