//! Mistral's Pixtral tower, over a whole image of any shape.

use anyhow::{Result, ensure};
use tailrace_ops::Attention;

use super::{
    VisionTower,
    configs::{Configs, hparams},
    patches::Patches,
};
use crate::{
    layers::{Biases, HParams, Layer, Mlp, NormKind, Rotary, SelfAttention},
    weights::Weights,
};

/// CLIP's mean and deviation.
const USUAL_LEVELS: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let Configs { outer, text, vision, image_processor } = configs;
    ensure!(outer.or("vision_feature_layer", -1)? == -1, "`vision_feature_layer` must be -1, the last layer");
    let hparams = hparams(vision, NormKind::Rms, 1e-5, "gelu")?;
    let merge = outer.optional_size("spatial_merge_size")?.unwrap_or(2);
    let patches = Patches::new(image_processor, vision.size("patch_size")?, merge, USUAL_LEVELS)?;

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
    Ok(VisionTower {
        embedding: patches.embedding(&weights.at("patch_conv"), hparams.hidden, 1, false)?,
        position_table: None,
        first_norm: Some(hparams.norm(&weights.at("ln_pre"))?),
        layers: (0..vision.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
        last_norm: HParams { eps: text.or("rms_norm_eps", 1e-6)?, ..hparams }.norm(&projector.at("norm"))?,
        merges_by_channel: true,
        projector: vec![
            (
                projector.at("patch_merger.merging_layer").linear(
                    hparams.hidden,
                    hparams.hidden * merge * merge,
                    false,
                )?,
                None,
            ),
            (
                projector.at("linear_1").linear(hidden, hparams.hidden, biased)?,
                Some(outer.activation("projector_hidden_act", "gelu")?),
            ),
            (projector.at("linear_2").linear(hidden, hidden, biased)?, None),
        ],
        is_spatial: false,
        most_patches: (vision.size("image_size")? / patches.side).pow(2),
        patches,
        inner: 2 * inner,
    })
}
