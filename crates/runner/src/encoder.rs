//! The runner of a model that embeds or reranks, and its share of the memory limit.

use anyhow::{Context, Result, ensure};
use tailrace_engine::{BatchSize, EncoderRunner, MemoryUse, StepError};
use tailrace_mlx::{
    Dtype,
    device::{self, Device},
};
use tailrace_models::{Checkpoint, Encoder, EncoderPass, LoadOptions};
use tailrace_ops::{Form, Ops};
use tailrace_types::{BLOCK_SIZE, EncoderInfo, EncoderInput, EncoderTask};

use crate::{
    Settings,
    machine::default_limit,
    memory::{CUDA_WORKSPACE_BYTES, empty_stale_pool, process_bytes},
    settings::CPU_POOL_BYTES,
    tally::Tally,
};

const MIB: usize = 1 << 20;
/// A GPU gets through a layer of so small a model too quickly for one prefill chunk to fill it.
const CHUNKS_ON_GPU: usize = 4;
/// A batch has room for an input for every this many of its tokens.
const TOKENS_PER_INPUT: usize = 4;
/// A Unigram tokenizer keeps a node of its trie for each character, each with a table of its own.
const BYTES_PER_VOCABULARY_ENTRY: usize = 1500;

/// What an encoder takes of the memory limit, in bytes. It has no cache, so this never grows.
#[derive(Debug, Clone)]
pub struct EncoderPlan {
    pub info: EncoderInfo,
    pub batch_size: BatchSize,
    pub weights: usize,
    /// Everything that is not an array.
    pub program: usize,
    /// The largest batch's activations, and freed buffers kept for reuse.
    pub scratch: usize,
    /// The share of `scratch` that freed buffers may take.
    pub pool: usize,
}

pub struct EncoderModel {
    ops: Ops,
    encoder: Encoder,
    plan: EncoderPlan,
    /// The whole memory limit, and this model's entry under it.
    limit: usize,
    tally: Tally,
    pass: Option<EncoderPass>,
}

impl EncoderPlan {
    /// Reads no weights.
    pub fn new(checkpoint: &Checkpoint, task: EncoderTask, settings: &Settings) -> Result<Self> {
        Self::with_ops(checkpoint, task, settings, &settings.ops_in(Self::dtype(checkpoint, settings)?)?)
    }

    fn with_ops(checkpoint: &Checkpoint, task: EncoderTask, settings: &Settings, ops: &Ops) -> Result<Self> {
        let encoder = Encoder::dry_run(checkpoint, task, ops, &load_options(settings))?;
        let tokens = settings.prefill_chunk_size * if settings.device == Device::Cpu { 1 } else { CHUNKS_ON_GPU };
        let batch_size = BatchSize { tokens, inputs: tokens.div_ceil(TOKENS_PER_INPUT) };
        let most_tokens = tokens.max(encoder.info.max_tokens);
        // A lazy graph keeps the intermediates that tuned ops never make.
        let copies = if ops.form() == Form::Portable { 8 } else { 1 };
        let activations = copies * most_tokens * encoder.token_activations() * ops.activation_dtype().size();
        let blocks = (most_tokens / BLOCK_SIZE + batch_size.inputs) * encoder.block_bytes(ops);
        let (tokenizer, pool) = match settings.device {
            Device::Cpu => (encoder.info.vocab_size * BYTES_PER_VOCABULARY_ENTRY, CPU_POOL_BYTES),
            Device::Metal => (0, activations),
            Device::Cuda => (0, CUDA_WORKSPACE_BYTES + activations),
        };
        Ok(Self {
            batch_size,
            weights: encoder.footprint.resident,
            program: process_bytes(settings.device) + tokenizer,
            scratch: activations + blocks + pool + ops.attention_workspace(),
            pool,
            info: encoder.info,
        })
    }

    /// Most encoders are published in f32. In f16 they take half the memory and the fast matmuls, and lose little.
    pub fn dtype(checkpoint: &Checkpoint, settings: &Settings) -> Result<Dtype> {
        let dtype = settings.dtype_of(checkpoint)?;
        Ok(if dtype == Dtype::F32 && settings.dtype.is_none() { Dtype::F16 } else { dtype })
    }

    pub fn total(&self) -> usize {
        self.program + self.weights + self.scratch
    }

    /// Returns the limit, or fails if the model cannot run within it, saying what would help.
    pub fn check(&self, settings: &Settings) -> Result<usize> {
        let limit = settings.memory_limit.map_or_else(|| default_limit(settings.device), Ok)?;
        let needed = self.total().div_ceil(MIB);
        ensure!(
            self.total() <= limit,
            "the model needs {needed} MiB, {} of them for weights, but the memory limit is {} MiB; \
             try --memory-limit {needed}MiB or more, or --quantize 8, or a smaller --max-model-len",
            self.weights.div_ceil(MIB),
            limit / MIB
        );
        Ok(limit)
    }
}

impl EncoderModel {
    /// Plans memory, loads the weights and warms up. The model belongs to the calling thread.
    pub fn load(checkpoint: &Checkpoint, task: EncoderTask, settings: &Settings) -> Result<Self> {
        let ops = settings.ops_in(EncoderPlan::dtype(checkpoint, settings)?)?;
        let plan = EncoderPlan::with_ops(checkpoint, task, settings, &ops)?;
        let limit = plan.check(settings)?;
        tailrace_mlx::catch(|| settings.limit_memory(&ops, limit, plan.program, plan.pool))?;
        let encoder = Encoder::load(checkpoint, task, &ops, &load_options(settings))?;
        let limit = settings.shared_limit.unwrap_or(limit);
        let mut model = Self { ops, encoder, plan, limit, tally: Tally::join(), pass: None };
        model.warm_up().context("the model failed its first batch")?;
        Ok(model)
    }

    pub fn ops(&self) -> &Ops {
        &self.ops
    }

    pub fn plan(&self) -> &EncoderPlan {
        &self.plan
    }

    /// Shows that the model runs at all. On a GPU it also has kernels compiled, so that no request waits for one.
    fn warm_up(&mut self) -> Result<(), StepError> {
        let lengths: &[usize] = if self.ops.device() == Device::Cpu { &[2] } else { &[512, 100, 24, 4] };
        for &length in lengths {
            let tokens = vec![0; length.min(self.plan.info.max_tokens)];
            self.start(&[&EncoderInput { tokens, ..EncoderInput::default() }])?;
            while self.advance(false)?.is_none() {}
        }
        Ok(())
    }

    /// Turns whatever goes wrong in `work` into an error, and forgets the batch.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T, StepError> {
        tailrace_mlx::catch(|| work(self)).map_err(|error| {
            self.pass = None;
            let cause = error.to_string();
            if self.ops.is_lost() { StepError::DeviceLost(cause) } else { StepError::Failed(cause) }
        })
    }
}

impl EncoderRunner for EncoderModel {
    fn info(&self) -> &EncoderInfo {
        &self.plan.info
    }

    fn batch_size(&self) -> BatchSize {
        self.plan.batch_size
    }

    fn start(&mut self, inputs: &[&EncoderInput]) -> Result<(), StepError> {
        self.guarded(|model| {
            model.pass = None;
            empty_stale_pool(&model.ops, model.plan.pool);
            model.pass = Some(model.encoder.start(&model.ops, inputs));
        })
    }

    fn advance(&mut self, waits: bool) -> Result<Option<Vec<Vec<f32>>>, StepError> {
        self.guarded(|model| {
            let outputs = model.encoder.advance(&model.ops, model.pass.as_mut().expect("a batch has been started"));
            // A lazy graph would otherwise allocate every layer's activations ahead of the device.
            if model.ops.form() == Form::Portable || waits && model.ops.device() != Device::Cpu {
                device::synchronize();
            }
            model.pass.take_if(|_| outputs.is_some());
            outputs
        })
    }

    fn memory(&self) -> MemoryUse {
        let own = tailrace_mlx::catch(|| self.ops.memory()).unwrap_or_default();
        let device::Memory { active, pooled, peak } = self.tally.total(own);
        MemoryUse { weights: self.plan.weights, active, pooled, peak, limit: self.limit, offload: None }
    }
}

/// An encoder has no KV cache, so the cap on that is no limit on its input.
fn load_options(settings: &Settings) -> LoadOptions {
    LoadOptions { longest_sequence: settings.load.longest_sequence, ..settings.load_options() }
}
