//! Qwen3.5's tower, over a whole image of any shape.

use anyhow::{Result, ensure};
use tailrace_ops::{Activation, Attention};

use super::{
    VisionTower,
    configs::{Configs, hparams},
    patches::{Patches, PositionTable},
};
use crate::{
    layers::{Biases, Layer, Mlp, NormKind, Rotary, SelfAttention},
    weights::Weights,
};

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let Configs { vision, image_processor, .. } = configs;
    let deepstack: Vec<usize> = vision.or("deepstack_visual_indexes", Vec::new())?;
    ensure!(deepstack.is_empty(), "`deepstack_visual_indexes` is not supported; use --text-only");
    let hparams = hparams(vision, NormKind::Layer, 1e-6, "gelu_pytorch_tanh")?;
    let patches =
        Patches::new(image_processor, vision.size("patch_size")?, vision.size("spatial_merge_size")?, [[0.5; 3]; 2])?;

    // The same frequencies twice: for the row, then for the column.
    let half = Rotary::over(&Rotary::parameters(vision)?, hparams.head_dim / 2)?;
    let axes = [1, 2].map(|axis| vec![axis; half.axes.len()]).concat();
    let rope = Rotary { frequencies: half.frequencies.repeat(2), axes, ..half }.upload(root.loader.ops);

    let weights = root.at_any(&["model.visual", "vision_tower", "visual"]);
    let inner = vision.size("intermediate_size")?;
    let layer = |index| {
        let layer = weights.at("blocks").at(index);
        let norm = |name| hparams.norm(&layer.at(name));
        let spec = Attention { causal: false, ..hparams.attention(Some(&rope)) };
        let matrices = [layer.at("attn.qkv"), layer.at("attn.proj")];
        let attention = SelfAttention::fused(&hparams, norm("norm1")?, matrices, spec, Biases::all(true))?;
        let mlp =
            Mlp::plain(&hparams, norm("norm2")?, [layer.at("mlp.linear_fc1"), layer.at("mlp.linear_fc2")], inner)?;
        Ok(Layer::new(attention, mlp))
    };
    let merger = weights.at("merger");
    let merged = hparams.hidden * patches.merge * patches.merge;
    let most_pixels = image_processor
        .section("size")?
        .unwrap_or_default()
        .or("longest_edge", image_processor.or("max_pixels", 1usize << 20)?)?;
    Ok(VisionTower {
        embedding: patches.embedding(
            &weights.at("patch_embed.proj"),
            hparams.hidden,
            vision.size("temporal_patch_size")?,
            true,
        )?,
        position_table: Some(PositionTable::load(
            &weights.at("pos_embed"),
            vision.size("num_position_embeddings")?,
            hparams.hidden,
        )?),
        first_norm: None,
        layers: (0..vision.size("depth")?).map(layer).collect::<Result<_>>()?,
        last_norm: hparams.norm(&merger.at("norm"))?,
        merges_by_channel: false,
        projector: vec![
            (merger.at("linear_fc1").linear(merged, merged, true)?, Some(Activation::Gelu)),
            (merger.at("linear_fc2").linear(configs.text.size("hidden_size")?, merged, true)?, None),
        ],
        is_spatial: true,
        most_patches: most_pixels / (patches.side * patches.side),
        patches,
        inner,
    })
}
