//! SmolVLM's tower: SigLIP over square tiles, a pixel shuffle and one projection.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{VisionTower, configs::Configs, merger::Merger, patches::Patches, siglip};
use crate::weights::Weights;

pub fn build(configs: &Configs<'_>, root: &Weights) -> Result<VisionTower> {
    let vision = configs.vision.with_defaults(json!({
        "hidden_size": 1152, "image_size": 224, "intermediate_size": 3072, "num_attention_heads": 16,
        "num_hidden_layers": 12, "patch_size": 32,
    }));
    let merge = configs.outer.optional_size("scale_factor")?.unwrap_or(2);
    let patches = Patches::new(&configs.image_processor, vision.size("patch_size")?, merge, [[0.5; 3]; 2])?;
    let tile_side = vision.size("image_size")?;
    let processor_side =
        configs.image_processor.section("max_image_size")?.unwrap_or_default().or("longest_edge", tile_side)?;
    ensure!(
        processor_side == tile_side,
        "the image processor cuts tiles of {processor_side} pixels, but the tower takes {tile_side}"
    );

    siglip::build(&vision, &root.at_any(&["model.vision_model", "vision_model"]), patches, |hparams, norm| {
        let projection = root.at_any(&["model.connector", "connector"]).at("modality_projection.proj");
        let projection = projection.linear(configs.text.size("hidden_size")?, hparams.hidden * merge * merge, false)?;
        Ok(Merger::new(norm, vec![(projection, None)]))
    })
}
