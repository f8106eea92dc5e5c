//! Sharing out the memory limit, before anything is loaded.

use anyhow::{Result, bail};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Checkpoint, Footprint, LayerCacheSpec, VisionTower, dry_run};
use tailrace_ops::{Form, Ops};
use tailrace_types::{StateSpec, recent_tile_bytes};

use crate::{Settings, forward::LOGPROB_ROWS};

const MIB: usize = 1 << 20;
/// The program and its threads, then its tables for each token of the vocabulary. They count only on a CPU.
const PROGRAM_BYTES: usize = 40 * MIB;
const BYTES_PER_VOCABULARY_ENTRY: usize = 500;
/// What a busy server holds beyond that: grammars, connections, and the allocator's holes between KV caches that come
/// and go. It is a quarter of the room past this many entries, up to this size.
const ENTRIES_BEFORE_HEADROOM: usize = 2048;
const HEADROOM_BYTES: usize = 64 * MIB;
/// Room for CUDA's kernels and graphs, cuBLAS, and matrices dequantised for a long prompt.
const GPU_WORKSPACE_BYTES: usize = 512 * MIB;
/// A model is refused unless one sequence of this length fits beside it.
const FEWEST_ENTRIES: usize = 256;
/// Offloaded experts leave room for this many entries, or for this share of the limit if that is more.
const ENTRIES_BESIDE_OFFLOAD: usize = 2048;
const SHARE_BESIDE_OFFLOAD: f64 = 0.06;

/// Where the memory limit goes, in bytes.
#[derive(Debug, Clone)]
pub struct MemoryPlan {
    pub limit: usize,
    pub dtype: Dtype,
    pub footprint: Footprint,
    /// How many of each layer's experts are in memory, if not all of them.
    pub expert_slots: Option<usize>,
    /// Everything that is not an array.
    pub program: usize,
    /// One step's activations and logits at their largest, and freed buffers kept for reuse.
    pub scratch: usize,
    /// The share of `scratch` that freed buffers may take.
    pub pool: usize,
    pub kv_cache: StateSpec,
    pub context_length: usize,
    /// On a CPU the limit bounds the whole process.
    covers_host: bool,
}

impl MemoryPlan {
    /// Reads no weights. The plan may not fit: see [`Self::check`].
    pub fn new(checkpoint: &Checkpoint, settings: &Settings) -> Result<Self> {
        Self::with_ops(checkpoint, settings, &settings.ops(checkpoint)?)
    }

    pub(crate) fn with_ops(checkpoint: &Checkpoint, settings: &Settings, ops: &Ops) -> Result<Self> {
        let dry_model = dry_run(checkpoint, ops, &settings.load)?;
        let spec = dry_model.model.spec();
        let footprint = dry_model.footprint;
        let step_tokens = settings.prefill_chunk_size.max(settings.max_sequences);
        let text = step_tokens * (footprint.widest_matmul + 3 * spec.hidden_size);
        let activations = text.max(dry_model.tower.as_ref().map_or(0, VisionTower::most_activations));
        // A lazy graph allocates ahead of the device, and keeps the intermediates that tuned ops never make.
        // CUDA keeps the experts' outputs in f32.
        let copies = match (ops.form(), settings.device) {
            (Form::Portable, _) => 8,
            (Form::Tuned, Device::Cuda) if footprint.experts > 0 => 3,
            (Form::Tuned, _) => 1,
        };
        let activations = copies * activations * ops.activation_dtype().size();
        let logits = settings.max_sequences.max(LOGPROB_ROWS) * spec.vocab_size * Dtype::F32.size();
        let (program, pool) = match settings.device {
            Device::Cpu => (PROGRAM_BYTES + spec.vocab_size * BYTES_PER_VOCABULARY_ENTRY, activations.min(24 * MIB)),
            Device::Cuda | Device::Metal => (GPU_WORKSPACE_BYTES, activations + logits),
        };
        let mut plan = Self {
            limit: settings.memory_limit.map_or_else(|| default_limit(settings.device), Ok)?,
            dtype: ops.dtype(),
            expert_slots: settings.load.expert_slots.filter(|&slots| slots < footprint.experts),
            footprint,
            program,
            scratch: activations + logits + pool,
            pool,
            kv_cache: LayerCacheSpec::total(&spec.layers, ops),
            context_length: spec.context_length,
            covers_host: settings.device == Device::Cpu,
        };
        if settings.load.expert_slots.is_none() && plan.footprint.experts > 0 {
            plan.offload_if_short();
        }
        Ok(plan)
    }

    pub fn weights(&self) -> usize {
        self.footprint.weights(self.expert_slots)
    }

    /// What is left for sequences, cached prefixes and image encodings.
    pub fn kv_cache_budget(&self) -> usize {
        let spare = self.limit.saturating_sub(self.total(0));
        if !self.covers_host {
            return spare;
        }
        let headroom = (spare.saturating_sub(self.kv_cache.bytes(ENTRIES_BEFORE_HEADROOM)) / 4).min(HEADROOM_BYTES);
        spare - headroom - if self.footprint.tower > 0 { recent_tile_bytes(spare) } else { 0 }
    }

    /// The most that is in use while KV caches take `kv_cache_bytes`.
    pub fn total(&self, kv_cache_bytes: usize) -> usize {
        self.program + self.weights() + self.scratch + kv_cache_bytes
    }

    /// The longest sequence that fits, within the model's context.
    pub fn longest_sequence(&self) -> usize {
        let Some(room) = self.kv_cache_budget().checked_sub(self.kv_cache.recurrent_bytes) else { return 0 };
        room.checked_div(self.kv_cache.bytes_per_entry)
            .map_or(self.context_length, |most| most.min(self.context_length))
    }

    /// How many sequences of this length fit at once.
    pub fn streams(&self, tokens: usize) -> usize {
        self.kv_cache_budget() / self.kv_cache.bytes(tokens).max(1)
    }

    /// Fails if the model cannot run within the limit, saying what would help.
    pub fn check(&self, settings: &Settings) -> Result<()> {
        let needed = self.total(self.kv_cache.bytes(FEWEST_ENTRIES.min(self.context_length)));
        if needed <= self.limit {
            return Ok(());
        }
        let mut remedies = vec![format!("--memory-limit {}MiB or more", needed.div_ceil(MIB))];
        if self.footprint.has_floats && settings.load.quantize != Some(4) {
            remedies.push("--quantize 4".into());
        }
        if self.dtype == Dtype::F32 {
            remedies.push("--dtype bf16".into());
        }
        if self.footprint.tower > 0 {
            remedies.push("--text-only".into());
        }
        if needed - self.limit < self.scratch {
            remedies.push("a smaller --prefill-chunk-size or --max-sequences".into());
        }
        bail!(
            "the model needs {} MiB, {} of them for weights, but the memory limit is {} MiB; try {}",
            needed.div_ceil(MIB),
            self.weights().div_ceil(MIB),
            self.limit / MIB,
            remedies.join(", or ")
        )
    }

    fn offload_if_short(&mut self) {
        let least_kv_cache = self.kv_cache.bytes(ENTRIES_BESIDE_OFFLOAD.min(self.context_length));
        if self.total(least_kv_cache) <= self.limit {
            return;
        }
        self.expert_slots = Some(0);
        let kv_cache = least_kv_cache.max((self.limit as f64 * SHARE_BESIDE_OFFLOAD) as usize);
        let slots = self.limit.saturating_sub(self.total(kv_cache)) / self.footprint.expert_slot;
        // With fewer than one token's experts, even decoding would go in waves.
        let slots = slots.max(self.footprint.experts_per_token);
        self.expert_slots = (slots < self.footprint.experts).then_some(slots);
    }
}

fn default_limit(device: Device) -> Result<usize> {
    if let Some(usable) = tailrace_mlx::catch(|| device.usable_memory())? {
        return Ok(usable / 10 * 9);
    }
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    Ok(system.total_memory().min(container) as usize / 4 * 3)
}
