//! Gemma 3's tower: SigLIP over one square tile, average pooling, a norm and a projection.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{
    VisionTower,
    configs::Configs,
    merger::{Join, Merger},
    patches::Patches,
    siglip,
    tower::Placement,
};
use crate::{
    layers::{HParams, NormKind},
    weights::Weights,
};

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let vision = configs.vision.with_defaults(json!({
        "hidden_size": 768, "image_size": 224, "intermediate_size": 3072, "num_attention_heads": 12,
        "num_hidden_layers": 12, "patch_size": 16,
    }));
    let patch_size = vision.size("patch_size")?;
    let side = vision.size("image_size")?;
    let features = configs.outer.optional_size("mm_tokens_per_image")?.unwrap_or(256);
    let across = features.isqrt();
    ensure!(
        across * across == features && side.is_multiple_of(across * patch_size),
        "`mm_tokens_per_image` must be a square that divides the patches"
    );
    let patches = Patches::new(&configs.image_processor, patch_size, side / patch_size / across, [[0.5; 3]; 2])?;

    let weights = root.at_any(&["vision_tower", "model.vision_tower"]).at_any(&["vision_model", ""]);
    weights.at("head").ignore();
    let tower = siglip::build(&vision, &weights, patches, |hparams, norm| {
        let projector = root.at_any(&["multi_modal_projector", "model.multi_modal_projector"]);
        let hidden = configs.text.size("hidden_size")?;
        let stored = projector.at("mm_input_projection_weight").rows(&[hparams.hidden, hidden])?;
        let projection = projector.assemble(vec![projector.columns(stored, 0, 1, hidden)], None)?;
        let norm_after =
            Some(HParams { norm_kind: NormKind::RmsOnePlus, ..*hparams }.norm(&projector.at("mm_soft_emb_norm"))?);
        Ok(Merger { join: Join::Mean, norm_after, ..Merger::new(norm, vec![(projection, None)]) })
    })?;
    Ok(VisionTower { placement: Placement::Bidirectional, ..tower })
}
