//! Models that embed or rerank: one file for each family, and the table that finds it from `model_type`.

mod bert;
mod embeddings;
mod encoder;
mod head;
mod modules;
mod mpnet;
mod nomic_bert;
mod post_norm;
mod qwen3;

use anyhow::{Context, Result, ensure};
use tailrace_ops::Ops;
use tailrace_types::{EncoderInfo, EncoderTask};

use encoder::Body;
pub use encoder::{Encoder, EncoderPass};
use modules::Modules;
pub use modules::module_files;

use crate::{
    Checkpoint, Config, LoadOptions,
    weights::{Loader, Weights},
};

/// Memory is set aside for the longest input, so a model that allows more gets it only when asked.
const USUAL_MAX_TOKENS: usize = 8192;

/// The flag asks for the family's own classifier.
type Build = fn(&Config, &Weights, bool) -> Result<Body>;

const FAMILIES: &[(&str, Build)] = &[
    ("bert", bert::build),
    ("camembert", bert::build_roberta),
    ("mpnet", mpnet::build),
    ("nomic_bert", nomic_bert::build),
    ("qwen3", qwen3::build),
    ("roberta", bert::build_roberta),
    ("xlm-roberta", bert::build_roberta),
];

/// Whether models of this `model_type` can embed or rerank.
pub fn is_encoder_family(checkpoint: &Checkpoint) -> bool {
    family(&checkpoint.config).is_ok()
}

/// What the checkpoint's files say that it is for, or `None` if it generates text.
pub fn encoder_task(checkpoint: &Checkpoint) -> Result<Option<EncoderTask>> {
    if let Some(task) = Modules::read(checkpoint)?.task() {
        return Ok(Some(task));
    }
    let architectures: Vec<String> = checkpoint.config.or("architectures", Vec::new())?;
    Ok(if !is_encoder_family(checkpoint) {
        None
    } else if architectures.iter().any(|name| name.ends_with("ForSequenceClassification")) {
        Some(EncoderTask::Rerank)
    } else {
        crate::check_family(checkpoint).is_err().then_some(EncoderTask::Embed)
    })
}

impl Encoder {
    /// Checks every name and shape and adds up the sizes, from the headers alone. The result must not be run.
    pub fn dry_run(checkpoint: &Checkpoint, task: EncoderTask, ops: &Ops, options: &LoadOptions) -> Result<Self> {
        tailrace_mlx::catch(|| Self::build(Loader::new(checkpoint, ops, options, true), task))?
    }

    pub fn load(checkpoint: &Checkpoint, task: EncoderTask, ops: &Ops, options: &LoadOptions) -> Result<Self> {
        let encoder = tailrace_mlx::catch(|| Self::build(Loader::new(checkpoint, ops, options, false), task))??;
        encoder.footprint.warn_of_unexplained();
        Ok(encoder)
    }

    fn build(loader: Loader<'_>, task: EncoderTask) -> Result<Self> {
        let Loader { checkpoint, options, .. } = loader;
        ensure!(
            options.quantize.is_none_or(|bits| bits == 4 || bits == 8),
            "weights can be quantised to 4 or 8 bits only"
        );
        ensure!(!checkpoint.is_gguf(), "a GGUF file cannot embed or rerank; use the model's safetensors");
        ensure!(checkpoint.adapters.is_empty(), "a model that embeds or reranks takes no adapters");
        let modules = Modules::read(checkpoint)?;
        let classifies = task == EncoderTask::Rerank && !modules.pools();
        let mut body = family(&checkpoint.config)?(&checkpoint.config, &Weights::root(&loader), classifies)?;
        let head = body.classifier.take().map_or_else(|| modules.head(&loader, body.hidden, body.pooling), Ok)?;
        let dimensions = head.width(body.hidden);
        ensure!(
            task == EncoderTask::Embed || dimensions == 1,
            "it gives {dimensions} numbers, but a reranker gives one"
        );
        let limits = [Some(body.positions), modules.max_tokens()?, options.longest_sequence.or(Some(USUAL_MAX_TOKENS))];
        let info = EncoderInfo {
            task,
            vocab_size: body.embeddings.words.rows(),
            max_tokens: limits.into_iter().flatten().fold(usize::MAX, usize::min),
            dimensions,
            is_normalized: head.normalizes(),
        };
        ensure!(info.max_tokens > 0, "its longest input has no tokens");
        loader.footprint.borrow_mut().resident += head.bytes();
        Ok(Self { info, footprint: loader.finish(), body, head })
    }
}

fn family(config: &Config) -> Result<Build> {
    let model_type: String = config.get("model_type")?;
    FAMILIES.iter().find(|it| it.0 == model_type).map(|it| it.1).with_context(|| {
        let names: Vec<_> = FAMILIES.iter().map(|it| it.0).collect();
        format!("the model type {model_type:?} cannot embed or rerank; supported: {}", names.join(", "))
    })
}
