//! The config keys and tensor names that every text model shares.

use std::{ops::Deref, rc::Rc};

use anyhow::{Result, ensure};
use tailrace_ops::Rope;

use super::{HParams, Mlp, NormKind, Rotary};
use crate::{Config, weights::Weights};

/// Where transformers, mlx-lm and mlx-vlm put the text model, alone or inside a vision model.
const BODIES: [&str; 7] =
    ["model", "model.language_model", "model.text_model", "language_model.model", "language_model", "backbone", ""];
const HEADS: [&str; 2] = ["lm_head", "language_model.lm_head"];

pub struct TextBuilder<'a> {
    pub config: Config,
    pub hparams: HParams,
    pub layers: usize,
    pub vocab_size: usize,
    pub body: Weights<'a>,
    pub lm_head: Weights<'a>,
    /// False where the last layer's result goes straight to the LM head.
    pub has_final_norm: bool,
}

impl Deref for TextBuilder<'_> {
    type Target = HParams;

    fn deref(&self) -> &HParams {
        &self.hparams
    }
}

impl<'a> TextBuilder<'a> {
    pub fn new(config: &Config, root: &Weights<'a>, norm_kind: NormKind) -> Result<Self> {
        let hidden = config.size("hidden_size")?;
        let heads = config.size("num_attention_heads")?;
        let kv_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
        ensure!(heads.is_multiple_of(kv_heads), "`num_attention_heads` is not a multiple of `num_key_value_heads`");
        let hparams = HParams {
            hidden,
            heads,
            kv_heads,
            head_dim: config.optional_size("head_dim")?.unwrap_or(hidden / heads),
            activation: config.activation(config.spelling(&["hidden_activation", "hidden_act"]), "silu")?,
            norm_kind,
            eps: config.or(config.spelling(&["rms_norm_eps", "layer_norm_eps"]), 1e-6)?,
            residual_scale: 1.0,
        };
        let mut bodies = BODIES.iter().map(|name| root.at(name));
        let body = bodies.find(|body| body.at("layers.0").exists()).unwrap_or_else(|| root.at(BODIES[0]));
        let layers = config.size("num_hidden_layers")?;
        let vocab_size = config.size("vocab_size")?;
        // Draft heads: under a name of their own, or as further layers.
        root.at("mtp").ignore();
        for draft in 0..config.or("num_nextn_predict_layers", 0usize)?.min(layers) {
            body.at("layers").at(layers + draft).ignore();
        }
        let lm_head = root.at_any(&HEADS);
        Ok(Self { config: config.clone(), hparams, layers, vocab_size, body, lm_head, has_final_norm: true })
    }

    /// Rotary positions over the whole head, or the config's share of it.
    pub fn rope(&self) -> Result<Rc<Rope>> {
        Ok(Rotary::read(&self.config, self.head_dim)?.upload(self.body.loader.ops))
    }

    /// Each layer's kind from `layer_types`, if the config lists them: true for the kinds in `special`.
    pub fn layer_types(&self, special: &[&str]) -> Result<Option<Vec<bool>>> {
        let Some(kinds) = self.config.optional::<Vec<String>>("layer_types")? else { return Ok(None) };
        ensure!(kinds.len() >= self.layers, "`layer_types` lists {} of {} layers", kinds.len(), self.layers);
        let known = |kind: &str| special.contains(&kind) || ["attention", "full_attention"].contains(&kind);
        ensure!(kinds.iter().all(|kind| known(kind)), "`layer_types` may hold only full_attention and {special:?}");
        Ok(Some(kinds.iter().map(|kind| special.contains(&kind.as_str())).collect()))
    }

    /// Each layer's window: `sliding_window` where `layer_types` says so or, without that list, where `slides` does.
    pub fn windows(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let sliding =
            self.layer_types(&["sliding_attention"])?.unwrap_or_else(|| (0..self.layers).map(slides).collect());
        sliding
            .into_iter()
            .map(|slides| if slides { self.config.optional_size("sliding_window") } else { Ok(None) })
            .collect()
    }

    /// Whether each layer rotates. `no_rope_layers` has a 1 for those that do.
    pub fn rope_layers(&self) -> Result<Vec<bool>> {
        let listed: Vec<u8> = self.config.or("no_rope_layers", Vec::new())?;
        if listed.is_empty() {
            let interval = self.config.optional_size("no_rope_layer_interval")?.unwrap_or(4);
            return Ok((1..=self.layers).map(|number| !number.is_multiple_of(interval)).collect());
        }
        ensure!(listed.len() >= self.layers, "`no_rope_layers` lists {} of {} layers", listed.len(), self.layers);
        Ok(listed.into_iter().map(|rotates| rotates != 0).collect())
    }

    /// The usual gated MLP of a layer, with the norm before it.
    pub fn mlp(&self, layer: &Weights, biased: bool) -> Result<Mlp> {
        let norm = self.norm(&layer.at("post_attention_layernorm"))?;
        Mlp::gated(self, Some(norm), &layer.at("mlp"), self.config.size("intermediate_size")?, biased)
    }
}
