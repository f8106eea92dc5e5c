//! From settings to a running engine.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use tailrace_engine::{DiskCache, Engine, Runner, Worker};
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Checkpoint, LoadOptions};
use tailrace_ops::Form;
use tailrace_prompt::Processor;
use tailrace_runner::{ModelRunner, Settings};
use tailrace_server::{Generator, GeneratorConfig, SamplingOptions};

use crate::{
    adapters, hub,
    settings::{ModelArgs, OpsChoice, Precision, PromptArgs},
    text_file::read_text,
};

/// Where a model loads, and within what.
pub struct Placement {
    pub worker: Worker,
    pub settings: Settings,
    /// For the load's lines in the log.
    pub span: tracing::Span,
}

impl ModelArgs {
    pub fn device(&self) -> Result<Device> {
        crate::device::choose(self.device)
    }

    pub fn runner_settings(&self) -> Result<Settings> {
        let threads = self.threads.map_or_else(tailrace_ops::default_threads, NonZeroUsize::get);
        let expert_slots = self.expert_slots.map(NonZeroUsize::get);
        let device = self.device()?;
        // cuBLAS runs about a fifth faster on the larger chunk, which CUDA still prefills in a moment.
        let usual_chunk = if device == Device::Cuda { 2048 } else { 512 };
        Ok(Settings {
            device,
            form: match self.ops {
                OpsChoice::Tuned => Form::Tuned,
                OpsChoice::Portable => Form::Portable,
            },
            dtype: self.dtype.map(|precision| match precision {
                Precision::F32 => Dtype::F32,
                Precision::Bf16 => Dtype::Bf16,
                Precision::F16 => Dtype::F16,
            }),
            threads,
            load: LoadOptions {
                quantize: self.quantize,
                widens_blocks: false,
                text_only: self.text_only,
                expert_slots,
                longest_sequence: self.max_model_len,
                image_pixel_budget: Some(self.image_pixel_budget),
                ..LoadOptions::default()
            },
            memory_limit: self.memory_limit,
            shared_limit: None,
            prefill_chunk_size: self.prefill_chunk_size.map_or(usual_chunk, NonZeroUsize::get),
            max_sequences: self.max_sequences.map(NonZeroUsize::get),
            max_kv_size: self.max_kv_size,
            kv_bits: self.kv_bits,
            quantizes_activations: self.activation_bits.is_some(),
            speculation: self.speculation()?,
        })
    }

    /// With its adapters.
    pub fn open(&self, folder: &Path) -> Result<Checkpoint> {
        Ok(Checkpoint::open(folder)?.with_adapters(adapters::open_all(&self.lora)?))
    }

    /// The same from the headers alone, with no weights downloaded.
    pub fn describe(&self) -> Result<Checkpoint> {
        Ok(hub::describe(&self.model)?.with_adapters(adapters::open_all(&self.lora)?))
    }

    /// Downloads the model and its draft model if need be, once its adapters are known to be readable.
    pub fn resolve(&self) -> Result<PathBuf> {
        adapters::open_all(&self.lora)?;
        let folder = hub::resolve(&self.model)?;
        self.fetch_draft_model(&folder)?;
        Ok(folder)
    }

    pub fn start_worker(&self) -> Worker {
        Worker::start(self.stall_timeout, tailrace_runner::release_memory)
    }

    /// On a worker of its own.
    fn alone(&self) -> Result<Placement> {
        Ok(Placement { settings: self.runner_settings()?, worker: self.start_worker(), span: tracing::Span::none() })
    }

    /// Returns at once, while the worker thread loads the model.
    pub fn start_engine(&self, checkpoint: Checkpoint) -> Result<Engine> {
        self.start_engine_with(checkpoint, None, |_| {})
    }

    /// `loaded` is called on the worker thread, before the first request.
    pub fn start_engine_with(
        &self,
        checkpoint: Checkpoint,
        disk: Option<DiskCache>,
        loaded: impl FnOnce(&ModelRunner) + Send + 'static,
    ) -> Result<Engine> {
        if !self.lora.is_empty() {
            tracing::warn!("this command runs the base model, without the adapters of --lora");
        }
        Ok(self.engine_at(&self.alone()?, checkpoint, disk, loaded))
    }

    fn engine_at(
        &self,
        placement: &Placement,
        checkpoint: Checkpoint,
        disk: Option<DiskCache>,
        loaded: impl FnOnce(&ModelRunner) + Send + 'static,
    ) -> Engine {
        let settings = placement.settings.clone();
        let span = placement.span.clone();
        let config = tailrace_engine::Config {
            prefill_chunk_size: settings.prefill_chunk_size,
            max_queue: self.max_queue,
            max_kv_size: self.max_kv_size,
            max_model_len: self.max_model_len,
            prefix_cache_bytes: self.prefix_cache_size,
            stall_timeout: self.stall_timeout,
        };
        Engine::start_on(&placement.worker, config, disk, move || {
            match span.in_scope(|| load_runner(&checkpoint, &settings, config.max_model_len)).inspect(loaded) {
                Ok(runner) => Ok(Box::new(runner) as Box<dyn Runner>),
                Err(error) => Err(format!("{error:#}")),
            }
        })
    }

    fn open_disk_cache(
        &self,
        path: &Path,
        bytes: usize,
        checkpoint: &Checkpoint,
        settings: &Settings,
    ) -> Result<DiskCache> {
        ensure!(self.prefix_cache_size != Some(0), "--disk-cache needs the prefix cache, but --prefix-cache-size is 0");
        let dtype = settings.dtype_of(checkpoint)?;
        // Searching for scales gives other weights than plain rounding to the same bits, so the key names the method.
        let method = if self.quantize == Some(4) { " searched" } else { "" };
        let activations = if settings.quantizes_activations { " fp8" } else { "" };
        let precision =
            format!("{dtype} {}{method} {}{activations}", self.quantize.unwrap_or(0), self.kv_bits.unwrap_or(0));
        let model = [&checkpoint.digest(settings.threads)?, precision.as_bytes()].concat();
        DiskCache::open(path, bytes as u64, &model)
            .with_context(|| format!("cannot use {} for --disk-cache", path.display()))
    }

    /// Downloads the model if need be. The engine may still be loading when this returns.
    pub fn start_generator(&self, prompts: &PromptArgs, progress_interval: Duration) -> Result<Generator> {
        ensure!(self.lora.len() <= 1, "only `serve` can choose between adapters; give one --lora");
        let folder = self.resolve()?;
        let checkpoint = self.open(&folder)?;
        ensure!(
            self.encoder_task(&checkpoint)?.is_none(),
            "this model embeds or reranks, and generates no text; run it with `tailrace serve`"
        );
        let generator = self.generator_at(&self.alone()?, &folder, checkpoint, prompts, progress_interval)?;
        Ok(match adapters::named_ids(&self.lora).pop() {
            Some((name, adapter)) => generator.with_adapter(name, adapter),
            None => generator,
        })
    }

    /// The engine may still be loading when this returns.
    pub fn generator_at(
        &self,
        placement: &Placement,
        folder: &Path,
        checkpoint: Checkpoint,
        prompts: &PromptArgs,
        progress_interval: Duration,
    ) -> Result<Generator> {
        let open = |path| self.open_disk_cache(path, prompts.disk_cache_size, &checkpoint, &placement.settings);
        let disk = prompts.disk_cache.as_deref().map(open).transpose()?;
        let engine = self.engine_at(placement, checkpoint, disk, |_| {});
        let config = GeneratorConfig {
            model_name: prompts.name_for(self),
            sampling: SamplingOptions {
                temperature: prompts.temperature,
                top_p: prompts.top_p,
                top_k: prompts.top_k,
                min_p: prompts.min_p,
                presence_penalty: prompts.presence_penalty,
                frequency_penalty: prompts.frequency_penalty,
                repetition_penalty: prompts.repetition_penalty,
                repeat_penalty: None,
            },
            max_images: prompts.max_images,
            max_image_bytes: prompts.max_image_size,
            image_timeout: prompts.image_timeout,
            allow_private_image_urls: prompts.allow_private_image_urls,
            progress_interval,
            prepare_threads: prompts.prepare_threads.get(),
        };
        Generator::new(engine, prompts.processor(folder, self.image_pixel_budget)?, config)
            .map_err(|error| anyhow!("{error}"))
    }
}

impl PromptArgs {
    pub fn processor(&self, folder: &Path, image_pixel_budget: usize) -> Result<Processor> {
        let chat_template = self.chat_template.as_deref().map(read_template).transpose()?;
        let options = tailrace_prompt::Options {
            chat_template,
            tool_format: self.tool_format,
            max_image_pixels: self.max_image_pixels,
            image_pixel_budget: Some(image_pixel_budget),
        };
        Ok(Processor::load(folder, &options)?)
    }
}

/// Any text is a valid template, so the wrong file would otherwise become the prompt.
fn read_template(file: &Path) -> Result<String> {
    let text = read_text(file)?;
    let is_json = serde_json::from_str::<serde_json::Value>(&text).is_ok();
    ensure!(text.contains("messages") && !is_json, "{} is not a Jinja template that reads `messages`", file.display());
    Ok(text)
}

pub fn load_runner(checkpoint: &Checkpoint, settings: &Settings, max_model_len: Option<usize>) -> Result<ModelRunner> {
    let start = Instant::now();
    let runner = ModelRunner::load(checkpoint, settings)?;
    let plan = runner.plan();
    let ops = runner.ops();
    tracing::info!(
        "loaded {} of weights in {:.1} s on {} ({}, {} ops, speculation: {}); {} is left for the KV cache, and a sequence can reach {} tokens",
        ByteSize(plan.weights() as u64),
        start.elapsed().as_secs_f32(),
        tailrace_mlx::catch(|| ops.device().name())?,
        ops.dtype(),
        if ops.form() == Form::Tuned { "tuned" } else { "portable" },
        plan.drafter.kind.label(),
        ByteSize(plan.kv_cache_budget() as u64),
        plan.longest_sequence().min(max_model_len.unwrap_or(usize::MAX)),
    );
    Ok(runner)
}

/// MLX's version and the device.
pub fn backend(device: Device) -> String {
    let name = tailrace_mlx::catch(|| device.name()).unwrap_or_else(|error| error.to_string());
    format!("MLX {}, {name}", tailrace_mlx::device::mlx_version())
}
