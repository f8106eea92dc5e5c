//! Vision towers. One [`VisionTower`] runs them all; a family only says what it is made of.

mod configs;
mod idefics3;
mod patches;
mod pixtral;
mod qwen;
mod tower;

use anyhow::Result;
use configs::Configs;
pub use tower::VisionTower;

use crate::{
    Config,
    weights::{Precision, Weights},
};

/// How a vision model's tower is found and built.
pub(crate) struct Wrapper {
    /// Every spelling of the names that its tensors lie under.
    prefixes: &'static [&'static str],
    build: fn(&Configs<'_>, &Weights) -> Result<VisionTower>,
}

pub(crate) const IDEFICS3: Wrapper = Wrapper {
    prefixes: &["model.vision_model", "vision_model", "model.connector", "connector"],
    build: idefics3::build,
};
pub(crate) const PIXTRAL: Wrapper = Wrapper {
    prefixes: &["vision_tower", "model.vision_tower", "multi_modal_projector", "model.multi_modal_projector"],
    build: pixtral::build,
};
pub(crate) const QWEN: Wrapper = Wrapper { prefixes: &["model.visual", "vision_tower", "visual"], build: qwen::build };

impl Wrapper {
    /// There is no tower if none is wanted, or if the checkpoint was saved without it, as mlx-lm saves them.
    pub fn load(&self, outer: &Config, text: &Config, root: &Weights) -> Result<Option<VisionTower>> {
        let is_stored = root.loader.is_random() || self.prefixes.iter().any(|prefix| root.at(prefix).exists());
        let Some(vision) = outer.section("vision_config")?.filter(|_| is_stored && !root.loader.options.text_only)
        else {
            self.prefixes.iter().for_each(|prefix| root.at(prefix).ignore());
            return Ok(None);
        };
        let read = |name| {
            let file = root.loader.checkpoint.folder.join(name);
            file.exists().then(|| Config::read(&file)).transpose()
        };
        let nested = read("processor_config.json")?.unwrap_or_default().section("image_processor")?;
        let image_processor =
            if nested.is_some() { nested } else { read("preprocessor_config.json")? }.unwrap_or_default();
        let before = root.loader.footprint.borrow().resident;
        let tower =
            (self.build)(&Configs { outer, text, vision, image_processor }, &root.with_precision(Precision::AsStored))?;
        let mut footprint = root.loader.footprint.borrow_mut();
        footprint.tower = footprint.resident - before;
        Ok(Some(tower))
    }
}
