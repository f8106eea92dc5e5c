//! What each of several models needs and gets, from its headers alone.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tailrace_models::Checkpoint;
use tailrace_runner::{EncoderPlan, MemoryPlan, Need, Settings, SharedLimit};
use tailrace_server::{Kind, ModelDetails};
use tailrace_types::EncoderTask;

use crate::{model_tables::ModelSettings, settings::ModelArgs};

/// How one model is run.
pub struct Allotment {
    /// `None` if it generates text.
    pub task: Option<EncoderTask>,
    /// Zero for a model that is alone.
    pub share: usize,
    pub settings: Settings,
    pub details: ModelDetails,
}

impl Allotment {
    /// It has the whole limit, and its load fills in the rest of its details.
    pub fn alone(model: &ModelArgs, checkpoint: &Checkpoint) -> Result<Self> {
        let settings = model.runner_settings()?;
        let task = model.encoder_task(checkpoint)?;
        ensure!(
            task.is_none() || model.lora.is_empty(),
            "--lora is for models that generate, not embedders or rerankers"
        );
        let precision = match settings.load.quantize {
            _ if checkpoint.is_quantized() => "quantized".into(),
            Some(bits) => format!("{bits}-bit"),
            None if task.is_some() => EncoderPlan::dtype(checkpoint, &settings)?.to_string(),
            None => settings.dtype_of(checkpoint)?.to_string(),
        };
        let details = ModelDetails { model_type: checkpoint.model_type(), precision, ..ModelDetails::default() };
        Ok(Self { task, share: 0, settings, details })
    }

    pub fn kind(&self) -> Kind {
        match self.task {
            None => Kind::Generate,
            Some(EncoderTask::Embed) => Kind::Embed,
            Some(EncoderTask::Rerank) => Kind::Rerank,
        }
    }

    /// A model's own `memory_limit` is all that it gets.
    fn need(&self, checkpoint: &Checkpoint, limit: &SharedLimit) -> Result<Need> {
        if let Some(task) = self.task {
            let bytes = EncoderPlan::new(checkpoint, task, &self.settings)?.total();
            return Ok(limit.fixed_need(bytes.min(self.settings.memory_limit.unwrap_or(usize::MAX))));
        }
        match self.settings.memory_limit {
            Some(own) => Ok(limit.fixed_need(own)),
            None => limit.generator_need(checkpoint, &self.settings),
        }
    }

    /// Fails if the model cannot run in that share.
    fn within(mut self, checkpoint: &Checkpoint, limit: &SharedLimit, share: usize) -> Result<Self> {
        self.share = share;
        self.settings = limit.settings(&self.settings, share);
        if let Some(task) = self.task {
            let plan = EncoderPlan::new(checkpoint, task, &self.settings)?;
            plan.check(&self.settings)?;
            self.details.max_model_len = plan.info.max_tokens;
            self.details.weight_bytes = plan.weights;
            return Ok(self);
        }
        let plan = MemoryPlan::new(checkpoint, &self.settings)?;
        plan.check(&self.settings)?;
        let longest = plan.longest_sequence();
        let is_endless = self.settings.max_kv_size.is_some_and(|cap| cap <= longest);
        let longest = if is_endless { plan.demand.context_length } else { longest };
        self.details.max_model_len = longest.min(self.settings.load.longest_sequence.unwrap_or(usize::MAX));
        self.details.weight_bytes = plan.weights();
        self.details.takes_images = plan.footprint.tower > 0;
        Ok(self)
    }

    pub fn summary(&self) -> String {
        let ModelDetails { weight_bytes, max_model_len, precision, .. } = &self.details;
        let share = ByteSize(self.share as u64);
        let weights = ByteSize(*weight_bytes as u64);
        format!("{share}, for {weights} of {precision} weights and sequences of up to {max_model_len} tokens")
    }
}

pub struct Survey {
    pub limit: SharedLimit,
    /// In the order of the models. One that cannot be served has the reason.
    pub allotments: Vec<Result<Allotment>>,
}

impl Survey {
    /// `server` has the whole limit. This uses MLX, so it must run on the thread that will load the models.
    pub fn new(server: &ModelArgs, models: &[ModelSettings], checkpoints: Vec<Result<Checkpoint>>) -> Result<Self> {
        let limit = SharedLimit::new(&server.runner_settings()?).context("cannot measure the device's memory")?;
        let ask = |(model, checkpoint): (&ModelSettings, Result<Checkpoint>)| {
            let checkpoint = checkpoint?;
            let allotment = Allotment::alone(&model.model, &checkpoint)?;
            let need = allotment.need(&checkpoint, &limit)?;
            Ok((allotment, checkpoint, need))
        };
        let asked: Vec<Result<_>> = models.iter().zip(checkpoints).map(ask).collect();
        let needs: Vec<Need> = asked.iter().map(|it| it.as_ref().map_or(Need::default(), |it| it.2)).collect();
        let grant = |(asked, share): (Result<(Allotment, Checkpoint, Need)>, usize)| {
            let (allotment, checkpoint, _) = asked?;
            allotment.within(&checkpoint, &limit, share)
        };
        Ok(Self { limit, allotments: asked.into_iter().zip(limit.divide(&needs)).map(grant).collect() })
    }

    /// Says whether all of the models can be loaded at once.
    pub fn verdict(&self) -> String {
        let total: usize = self.allotments.iter().flatten().map(|allotment| allotment.share).sum();
        let outcome = if total <= self.limit.room() { "they all fit at once" } else { "they take turns in memory" };
        let [total, room] = [total, self.limit.room()].map(|bytes| ByteSize(bytes as u64));
        format!("the models' shares add up to {total} and the memory limit has room for {room}, so {outcome}")
    }
}
