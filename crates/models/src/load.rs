//! Turning a checkpoint into a model.

use std::rc::Rc;

use anyhow::{Result, ensure};
use tailrace_ops::{Matrix, Ops};
use tailrace_types::AdapterId;

use crate::{
    Checkpoint, ExpertOffload, Export, Footprint, LanguageModel, LoadOptions, VisionTower, families, is_encoder_family,
    weights::{Loader, Weights},
};

pub struct LoadedModel {
    pub model: Box<dyn LanguageModel>,
    pub tower: Option<VisionTower>,
    pub footprint: Footprint,
    /// Present when experts are offloaded.
    pub offload: Option<Rc<ExpertOffload>>,
    pub adapters: Vec<AdapterId>,
}

/// Checks every name and shape and adds up the sizes, from the headers alone. The model that it returns has the right
/// shape but no weights, and must not be run.
pub fn dry_run(checkpoint: &Checkpoint, ops: &Ops, options: &LoadOptions) -> Result<LoadedModel> {
    build(Loader::new(checkpoint, ops, options, true))
}

pub fn load(checkpoint: &Checkpoint, ops: &Ops, options: &LoadOptions) -> Result<LoadedModel> {
    let loaded = build(Loader::new(checkpoint, ops, options, false))?;
    loaded.footprint.warn_of_unexplained();
    Ok(loaded)
}

/// Plans a copy with 4 or 8 bits for each weight, from the headers alone.
pub fn export(checkpoint: &Checkpoint, ops: &Ops, bits: usize) -> Result<Export> {
    let plan = |mtp_head| {
        let options = LoadOptions { quantize: Some(bits), widens_blocks: true, mtp_head, ..LoadOptions::default() };
        let loader = Loader::new(checkpoint, ops, &options, true);
        let build = || families::build(&checkpoint.config, &Weights::root(&loader));
        loader.export(bits, || tailrace_mlx::catch(build)?.map(drop))
    };
    // mlx-lm skips the draft heads of these families, and would refuse another's. A broken one is left out too.
    let skips_head = |family: String| family.starts_with("qwen3_5") || family == "glm4_moe";
    if checkpoint.config.model_type().is_some_and(skips_head) {
        plan(true).or_else(|_| plan(false))
    } else {
        plan(false)
    }
}

/// One module's matrix as a model would hold it, to compare with what its format's own tools make of it.
pub fn load_matrix(
    checkpoint: &Checkpoint,
    ops: &Ops,
    options: &LoadOptions,
    module: &str,
    shape: &[usize],
) -> Result<Matrix> {
    let loader = Loader::new(checkpoint, ops, options, false);
    let rows = Weights::root(&loader).at(module).rows(shape)?;
    Ok(loader.matrices(vec![vec![rows]], false)?.remove(0))
}

fn build(loader: Loader<'_>) -> Result<LoadedModel> {
    let LoadOptions { quantize, expert_slots, .. } = *loader.options;
    ensure!(quantize.is_none_or(|bits| bits == 4 || bits == 8), "weights can be quantised to 4 or 8 bits only");
    ensure!(expert_slots != Some(0), "offloaded experts need at least one slot");
    ensure!(
        !is_encoder_family(loader.checkpoint) || families::check_family(loader.checkpoint).is_ok(),
        "this model embeds or reranks, and generates no text; run it with `tailrace serve`"
    );
    let (decoder, tower) =
        tailrace_mlx::catch(|| families::build(&loader.checkpoint.config, &Weights::root(&loader)))??;
    loader.check_adapters(tower.is_some())?;
    let offload = loader.offload.clone();
    let adapters = loader.checkpoint.adapters.iter().map(|adapter| adapter.id()).collect();
    let footprint = loader.finish();
    let is_offloaded = expert_slots.is_some_and(|slots| slots < footprint.experts);
    Ok(LoadedModel { model: Box::new(decoder), tower, footprint, offload: is_offloaded.then_some(offload), adapters })
}
