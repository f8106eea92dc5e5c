//! SigLIP, the encoder of square tiles that SmolVLM and Gemma 3 share.

use anyhow::Result;
use tailrace_ops::{Attention, Norm};

use super::{
    VisionTower,
    configs::hparams,
    merger::Merger,
    patches::{Patches, PositionTable},
    stem::PatchEmbedding,
};
use crate::{
    Config,
    layers::{Biases, HParams, Layer, Mlp, NormKind, SelfAttention},
    weights::Weights,
};

/// `merger` is given the encoder's last norm.
pub fn build(
    vision: &Config,
    weights: &Weights,
    patches: Patches,
    merger: impl FnOnce(&HParams, Norm) -> Result<Merger>,
) -> Result<VisionTower> {
    let hparams = hparams(vision, NormKind::Layer, vision.or("layer_norm_eps", 1e-6)?, "gelu_pytorch_tanh")?;
    let inner = vision.size("intermediate_size")?;
    let layer = |index| {
        let layer = weights.at("encoder.layers").at(index);
        let norm = |name| hparams.norm(&layer.at(name));
        let spec = Attention { causal: false, ..hparams.attention(None) };
        let attention =
            SelfAttention::separate(&hparams, norm("layer_norm1")?, &layer.at("self_attn"), spec, Biases::all(true))?;
        Ok(Layer::new(
            attention,
            Mlp::plain(&hparams, norm("layer_norm2")?, [layer.at("mlp.fc1"), layer.at("mlp.fc2")], inner)?,
        ))
    };
    let most_patches = (vision.size("image_size")? / patches.side).pow(2);
    let stem = PatchEmbedding {
        linear: patches.embedding(&weights.at("embeddings.patch_embedding"), hparams.hidden, 1, true)?,
        positions: Some(PositionTable::load(
            &weights.at("embeddings.position_embedding"),
            most_patches,
            hparams.hidden,
        )?),
        norm: None,
    };
    let layers = (0..vision.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?;
    let merger = merger(&hparams, hparams.norm(&weights.at("post_layernorm"))?)?;
    Ok(VisionTower::new(patches, stem, layers, merger, most_patches, inner + 4 * hparams.hidden))
}
