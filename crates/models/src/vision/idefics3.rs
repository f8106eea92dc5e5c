//! SmolVLM's tower: SigLIP over square tiles, a pixel shuffle and one projection.

use anyhow::{Result, ensure};
use serde_json::json;
use tailrace_ops::Attention;

use super::{
    VisionTower,
    configs::{Configs, hparams},
    patches::{Patches, PositionTable},
};
use crate::{
    layers::{Biases, Layer, Mlp, NormKind, SelfAttention},
    weights::Weights,
};

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let vision = configs.vision.with_defaults(json!({
        "hidden_size": 1152, "image_size": 224, "intermediate_size": 3072, "num_attention_heads": 16,
        "num_hidden_layers": 12, "patch_size": 32,
    }));
    let hparams = hparams(&vision, NormKind::Layer, vision.or("layer_norm_eps", 1e-6)?, "gelu_pytorch_tanh")?;
    let merge = configs.outer.optional_size("scale_factor")?.unwrap_or(2);
    let patches = Patches::new(&configs.image_processor, vision.size("patch_size")?, merge, [[0.5; 3]; 2])?;
    let tile_side = vision.size("image_size")?;
    let inner = vision.size("intermediate_size")?;
    let processor_side =
        configs.image_processor.section("max_image_size")?.unwrap_or_default().or("longest_edge", tile_side)?;
    ensure!(
        processor_side == tile_side,
        "the image processor cuts tiles of {processor_side} pixels, but the tower takes {tile_side}"
    );

    let weights = root.at_any(&["model.vision_model", "vision_model"]);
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
    let most_patches = (tile_side / patches.side).pow(2);
    let projection = root.at_any(&["model.connector", "connector"]).at("modality_projection.proj");
    Ok(VisionTower {
        embedding: patches.embedding(&weights.at("embeddings.patch_embedding"), hparams.hidden, 1, true)?,
        position_table: Some(PositionTable::load(
            &weights.at("embeddings.position_embedding"),
            most_patches,
            hparams.hidden,
        )?),
        first_norm: None,
        layers: (0..vision.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
        last_norm: hparams.norm(&weights.at("post_layernorm"))?,
        merges_by_channel: false,
        projector: vec![(
            projection.linear(configs.text.size("hidden_size")?, hparams.hidden * merge * merge, false)?,
            None,
        )],
        is_spatial: false,
        patches,
        most_patches,
        inner,
    })
}
