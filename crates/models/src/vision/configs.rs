//! The configs that a vision tower is built from.

use anyhow::Result;

use crate::{
    Config,
    layers::{HParams, NormKind},
};

pub struct Configs<'a> {
    pub outer: &'a Config,
    pub text: &'a Config,
    pub vision: Config,
    /// From `processor_config.json` or `preprocessor_config.json`.
    pub image_processor: Config,
}

pub(super) fn hparams(vision: &Config, norm_kind: NormKind, eps: f32, activation: &str) -> Result<HParams> {
    let hidden = vision.size("hidden_size")?;
    let heads = vision.size(vision.spelling(&["num_attention_heads", "num_heads"]))?;
    let activation = vision.activation("hidden_act", activation)?;
    Ok(HParams {
        hidden,
        heads,
        kv_heads: heads,
        head_dim: hidden / heads,
        activation,
        norm_kind,
        eps,
        residual_scale: 1.0,
    })
}
