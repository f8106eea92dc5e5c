//! Mistral's Pixtral tower, over a whole image of any shape.

use anyhow::{Result, ensure};
use tailrace_ops::Attention;

use super::{
    VisionTower,
    configs::{Configs, hparams},
    merger::{Join, Merger},
    patches::{CLIP_LEVELS, Patches},
    stem::PatchEmbedding,
};
use crate::{
    layers::{Biases, HParams, Layer, Mlp, NormKind, Rotary, SelfAttention},
    weights::Weights,
};

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let Configs { outer, text, vision, image_processor } = configs;
    ensure!(outer.or("vision_feature_layer", -1)? == -1, "`vision_feature_layer` must be -1, the last layer");
    let hparams = hparams(vision, NormKind::Rms, 1e-5, "gelu")?;
    let merge = outer.optional_size("spatial_merge_size")?.unwrap_or(2);
    let patches = Patches::new(image_processor, vision.size("patch_size")?, merge, CLIP_LEVELS)?;

    // Every other frequency follows the row; the rest, placed after them, follow the column.
    let mut rotary = Rotary::over(&Rotary::parameters(vision)?, hparams.head_dim)?;
    let by_axis =
        [1, 2].map(|axis| rotary.frequencies.iter().skip(axis as usize - 1).step_by(2).map(move |&it| (it, axis)));
    (rotary.frequencies, rotary.axes) = by_axis.into_iter().flatten().unzip();
    let rope = rotary.upload(root.loader.ops);

    let weights = root.at_any(&["vision_tower", "model.vision_tower"]).at_any(&["vision_model", ""]);
    let inner = vision.size("intermediate_size")?;
    let layer = |index| {
        let layer = weights.at("transformer.layers").at(index);
        let norm = |name| hparams.norm(&layer.at(name));
        let spec = Attention { causal: false, ..hparams.attention(Some(&rope)) };
        let attention = SelfAttention::separate(
            &hparams,
            norm("attention_norm")?,
            &layer.at("attention"),
            spec,
            Biases::all(false),
        )?;
        Ok(Layer::new(
            attention,
            Mlp::gated(&hparams, Some(norm("ffn_norm")?), &layer.at("feed_forward"), inner, false)?,
        ))
    };
    let projector = root.at_any(&["multi_modal_projector", "model.multi_modal_projector"]);
    let hidden = text.size("hidden_size")?;
    let biased = outer.flag("multimodal_projector_bias")?;
    let stem = PatchEmbedding {
        linear: patches.embedding(&weights.at("patch_conv"), hparams.hidden, 1, false)?,
        positions: None,
        norm: Some(hparams.norm(&weights.at("ln_pre"))?),
    };
    let layers = (0..vision.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?;
    let norm = HParams { eps: text.or("rms_norm_eps", 1e-6)?, ..hparams }.norm(&projector.at("norm"))?;
    let linears = vec![
        (
            projector.at("patch_merger.merging_layer").linear(hparams.hidden, hparams.hidden * merge * merge, false)?,
            None,
        ),
        (
            projector.at("linear_1").linear(hidden, hparams.hidden, biased)?,
            Some(outer.activation("projector_hidden_act", "gelu")?),
        ),
        (projector.at("linear_2").linear(hidden, hidden, biased)?, None),
    ];
    let merger = Merger { join: Join::ByChannel, ..Merger::new(norm, linears) };
    // The image processor rounds a side up to whole features.
    let budget_side = root
        .loader
        .options
        .image_pixel_budget
        .map_or(usize::MAX, |pixels| pixels.isqrt().next_multiple_of(patches.side * merge));
    let most_patches = (vision.size("image_size")?.min(budget_side) / patches.side).pow(2);
    Ok(VisionTower::new(patches, stem, layers, merger, most_patches, 2 * inner + 4 * hparams.hidden))
}
