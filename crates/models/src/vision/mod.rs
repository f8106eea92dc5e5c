//! Vision towers. One [`VisionTower`] runs them all; a family only says what it is made of.

mod configs;
mod gemma3;
mod gemma4;
mod gemma4_layer;
mod idefics3;
mod merger;
mod patches;
mod pixtral;
mod qwen;
mod siglip;
mod stem;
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
    /// Those of parts that are never run, such as an audio tower.
    unused: &'static [&'static str],
    /// `None` if only the text model is supported.
    build: Option<Build>,
}

type Build = fn(&Configs<'_>, &Weights) -> Result<VisionTower>;

const PROJECTED: &[&str] =
    &["vision_tower", "model.vision_tower", "multi_modal_projector", "model.multi_modal_projector"];

pub(crate) const GEMMA3: Wrapper = Wrapper::new(PROJECTED, gemma3::build);
pub(crate) const GEMMA4: Wrapper = Wrapper {
    unused: &["model.audio_tower", "audio_tower", "model.embed_audio", "embed_audio"],
    ..Wrapper::new(&["model.vision_tower", "vision_tower", "model.embed_vision", "embed_vision"], gemma4::build)
};
pub(crate) const GEMMA4_UNIFIED: Wrapper = Wrapper {
    unused: GEMMA4.unused,
    ..Wrapper::new(
        &["model.vision_embedder", "vision_embedder", "model.embed_vision", "embed_vision"],
        gemma4::build_unified,
    )
};
pub(crate) const IDEFICS3: Wrapper =
    Wrapper::new(&["model.vision_model", "vision_model", "model.connector", "connector"], idefics3::build);
pub(crate) const LLAMA4: Wrapper =
    Wrapper { prefixes: &[], unused: &["vision_model", "multi_modal_projector"], build: None };
pub(crate) const PIXTRAL: Wrapper = Wrapper::new(PROJECTED, pixtral::build);
pub(crate) const QWEN2: Wrapper = Wrapper::new(qwen::PREFIXES, qwen::build_qwen2);
pub(crate) const QWEN2_5: Wrapper = Wrapper::new(qwen::PREFIXES, qwen::build_qwen2_5);
pub(crate) const QWEN3: Wrapper = Wrapper::new(qwen::PREFIXES, qwen::build_qwen3_vl);
pub(crate) const QWEN3_5: Wrapper = Wrapper::new(qwen::PREFIXES, qwen::build_qwen3_5);

impl Wrapper {
    const fn new(prefixes: &'static [&'static str], build: Build) -> Self {
        Self { prefixes, unused: &[], build: Some(build) }
    }

    /// There is no tower if none is wanted, or if the checkpoint was saved without it, as mlx-lm saves them.
    pub fn load(&self, outer: &Config, text: &Config, root: &Weights) -> Result<Option<VisionTower>> {
        self.unused.iter().for_each(|prefix| root.at(prefix).ignore());
        let is_stored = root.loader.is_random() || self.prefixes.iter().any(|prefix| root.at(prefix).exists());
        let vision = outer.section("vision_config")?.filter(|_| is_stored && !root.loader.options.text_only);
        let Some((vision, build)) = vision.zip(self.build) else {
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
            build(&Configs { outer, text, vision, image_processor }, &root.with_precision(Precision::AsStored))?;
        let mut footprint = root.loader.footprint.borrow_mut();
        footprint.tower = footprint.resident - before;
        Ok(Some(tower))
    }
}
