//! From settings to the server's catalog. Every download happens here, at the start.

use std::{
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use tailrace_engine::Worker;
use tailrace_models::Checkpoint;
use tailrace_server::{Catalog, Loaded, Loader, ModelSpec};

use crate::{
    adapters::named_ids,
    hub,
    model_tables::ModelSettings,
    settings::ModelArgs,
    start::Placement,
    survey::{Allotment, Survey},
};

/// For every model but the default, unless a setting gives another.
const USUAL_IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub struct Opener {
    pub worker: Worker,
    pub progress_interval: Duration,
}

impl Opener {
    /// `server` has the whole memory limit. It fails if the default model cannot be served. Any other such model is
    /// listed with its reason.
    pub fn catalog(&self, server: ModelArgs, mut models: Vec<ModelSettings>) -> Result<Catalog> {
        let worker = self.worker.clone();
        let default_folder = models[0].model.resolve()?;
        let default_checkpoint = models[0].model.open(&default_folder)?;
        if models.len() == 1 {
            let allotment = Allotment::alone(&models[0].model, &default_checkpoint)?;
            let spec = self.spec(models.remove(0), default_folder, allotment, Some(default_checkpoint));
            return Ok(Catalog { worker, models: vec![spec], room: 0 });
        }

        let mut folders = vec![default_folder];
        let mut checkpoints = vec![Ok(default_checkpoint)];
        for model in &models[1..] {
            let folder = model.model.resolve();
            folders.push(folder.as_ref().cloned().unwrap_or_default());
            checkpoints.push(folder.and_then(|folder| model.model.open(&folder)));
        }
        let surveyed = models.clone();
        let survey = worker.call(move || Survey::new(&server, &surveyed, checkpoints));
        let survey = survey.context("cannot plan the models' memory")??;
        let verdict = survey.verdict();

        let mut specs = Vec::new();
        for ((mut model, folder), mut allotment) in models.into_iter().zip(folders).zip(survey.allotments) {
            let name = model.name();
            if !specs.is_empty() {
                model.several.idle_timeout.get_or_insert(USUAL_IDLE_TIMEOUT);
                allotment = allotment.and_then(|allotment| with_capabilities(allotment, &model, &folder));
            }
            specs.push(match allotment {
                Ok(allotment) => {
                    tracing::info!("{name} gets {}", allotment.summary());
                    self.spec(model, folder, allotment, None)
                }
                Err(error) if specs.is_empty() => return Err(error),
                Err(error) => {
                    tracing::error!("cannot serve {name}: {error:#}");
                    let reason = format!("{error:#}; restart the server once that is put right");
                    let adapters = named_ids(&model.model.lora);
                    ModelSpec {
                        source: hub::without_url(&model.model.model),
                        adapters,
                        ..ModelSpec::new(name, Err(reason))
                    }
                }
            });
        }
        tracing::info!("{verdict}");
        // The allocator still holds the pages of the tokenizers that were read.
        _ = worker.call(tailrace_runner::release_memory);
        Ok(Catalog { worker, models: specs, room: survey.limit.room() })
    }

    /// The first load takes `opened`, if there is one. Every other opens the files anew.
    fn spec(
        &self,
        model: ModelSettings,
        folder: PathBuf,
        allotment: Allotment,
        opened: Option<Checkpoint>,
    ) -> ModelSpec {
        let kind = allotment.kind();
        let Allotment { task, share, settings, details } = allotment;
        let name = model.name();
        let source = hub::without_url(&model.model.model);
        let adapters = named_ids(&model.model.lora);
        let idle_timeout = model.several.idle_timeout.filter(|timeout| !timeout.is_zero());
        let span = if share > 0 { tracing::info_span!("load", model = name) } else { tracing::Span::none() };
        let placement = Placement { worker: self.worker.clone(), settings, span };
        let progress_interval = self.progress_interval;
        let opened = Mutex::new(opened);
        let load = move || {
            let opened = opened.lock().unwrap_or_else(PoisonError::into_inner).take();
            let checkpoint = opened.map_or_else(|| model.model.open(&folder), Ok)?;
            let ModelSettings { model, prompts, .. } = &model;
            if let Some(task) = task {
                return model.encoder_at(&placement, &folder, checkpoint, task, prompts).map(Loaded::Encoder);
            }
            anyhow::Ok(Loaded::Generator(model.generator_at(
                &placement,
                &folder,
                checkpoint,
                prompts,
                progress_interval,
            )?))
        };
        let loader: Loader = Box::new(move || load().map_err(|error| format!("{error:#}")));
        ModelSpec {
            source,
            adapters,
            kind,
            memory_bytes: share,
            idle_timeout,
            details,
            ..ModelSpec::new(name, Ok(loader))
        }
    }
}

/// Clients ask what a model can do before their first request loads it, so its template is read at the start.
fn with_capabilities(mut allotment: Allotment, model: &ModelSettings, folder: &Path) -> Result<Allotment> {
    if allotment.task.is_none() {
        allotment.details.learn_from(&model.prompts.processor(folder, model.model.image_pixel_budget)?);
    }
    Ok(allotment)
}
