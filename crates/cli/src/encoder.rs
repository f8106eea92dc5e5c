//! From settings to a running model that embeds or reranks.

use std::{num::NonZeroUsize, path::Path, time::Instant};

use anyhow::Result;
use bytesize::ByteSize;
use tailrace_engine::{EncoderEngine, EncoderRunner};
use tailrace_models::{Checkpoint, encoder_task};
use tailrace_ops::Form;
use tailrace_prompt::EncoderProcessor;
use tailrace_runner::{EncoderModel, Settings};
use tailrace_server::Encoder;
use tailrace_types::EncoderTask;

use crate::{
    settings::{ModelArgs, PromptArgs, TaskChoice},
    start::Placement,
};

/// Requests that may be open beside those of `--max-queue`, unless `--max-sequences` gives another number.
const USUAL_REQUESTS: usize = 32;

impl ModelArgs {
    /// `None` if the model is to generate text.
    pub fn encoder_task(&self, checkpoint: &Checkpoint) -> Result<Option<EncoderTask>> {
        match self.task {
            None => encoder_task(checkpoint),
            Some(TaskChoice::Generate) => Ok(None),
            Some(TaskChoice::Embed) => Ok(Some(EncoderTask::Embed)),
            Some(TaskChoice::Rerank) => Ok(Some(EncoderTask::Rerank)),
        }
    }

    /// The engine may still be loading when this returns.
    pub fn encoder_at(
        &self,
        placement: &Placement,
        folder: &Path,
        checkpoint: Checkpoint,
        task: EncoderTask,
        prompts: &PromptArgs,
    ) -> Result<Encoder> {
        let settings = placement.settings.clone();
        let span = placement.span.clone();
        let max_requests = self.max_sequences.map_or(USUAL_REQUESTS, NonZeroUsize::get).saturating_add(self.max_queue);
        let engine = EncoderEngine::start(&placement.worker, max_requests, move || {
            span.in_scope(|| load(&checkpoint, task, &settings)).map_err(|error| format!("{error:#}"))
        });
        // The model's own faults come first: a file of the wrong kind has no tokenizer either.
        let processor = EncoderProcessor::load(folder, task);
        if processor.is_err() {
            engine.lease().blocking_ready()?;
        }
        Ok(Encoder::new(engine, processor?, prompts.prepare_threads.get()))
    }
}

fn load(checkpoint: &Checkpoint, task: EncoderTask, settings: &Settings) -> Result<Box<dyn EncoderRunner>> {
    let start = Instant::now();
    let model = EncoderModel::load(checkpoint, task, settings)?;
    let info = model.info();
    let ops = model.ops();
    tracing::info!(
        "loaded {} of weights in {:.1} s on {} ({}, {} ops); it {} of up to {} tokens",
        ByteSize(model.plan().weights as u64),
        start.elapsed().as_secs_f32(),
        tailrace_mlx::catch(|| ops.device().name())?,
        ops.dtype(),
        if ops.form() == Form::Tuned { "tuned" } else { "portable" },
        match task {
            EncoderTask::Embed => format!("gives {} dimensions for a text", info.dimensions),
            EncoderTask::Rerank => "scores a query and a document".into(),
        },
        info.max_tokens,
    );
    Ok(Box::new(model))
}
