//! Sharing out the memory limit, before anything is loaded.

use anyhow::{Result, bail, ensure};
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Checkpoint, Footprint, LoadedModel, VisionTower, dry_run};
use tailrace_ops::{Form, GraphKind, LayerCacheSpec, Ops};
use tailrace_types::{KvCacheSpec, PoolSize, logit_rows, open_tile_bytes, recent_tile_bytes};

use crate::{
    Demand, DrafterKind, DrafterPlan, Settings, forward::LOGPROB_ROWS, machine::default_limit, settings::CPU_POOL_BYTES,
};

const MIB: usize = 1 << 20;
/// More memory than any machine has.
pub(crate) const HIGHEST_LIMIT: usize = 1 << 50;
/// The program and its threads, then its tables for each token of the vocabulary. They count only on a CPU.
const PROGRAM_BYTES: usize = 40 * MIB;
const BYTES_PER_VOCABULARY_ENTRY: usize = 500;
/// What a busy server holds beyond that: grammars, connections, and the allocator's holes. It is a quarter of the room
/// past this many entries, up to this size.
const ENTRIES_BEFORE_HEADROOM: usize = 2048;
const HEADROOM_BYTES: usize = 64 * MIB;
/// Room for Metal's kernels, and for matrices dequantised for a long prompt.
const METAL_WORKSPACE_BYTES: usize = 512 * MIB;
/// What `nvidia-smi` counts beside arrays on an H200: the context and loaded kernels, then each layer of each size of
/// graph. A card with fewer multiprocessors has a smaller context.
pub(crate) const CUDA_CONTEXT_BYTES: usize = 640 * MIB;
const CUDA_GRAPH_LAYER_BYTES: usize = 64 << 10;
/// cuBLASLt's workspace, attention's partial results, and a matrix dequantised for a long prompt.
pub(crate) const CUDA_WORKSPACE_BYTES: usize = 384 * MIB;
/// A model is refused unless one sequence of this length fits beside it.
pub(crate) const FEWEST_ENTRIES: usize = 256;
/// Offloaded experts leave room for this many entries, or for this share of the limit if that is more.
const ENTRIES_BESIDE_OFFLOAD: usize = 2048;
const SHARE_BESIDE_OFFLOAD: f64 = 0.06;
/// Sequences in a step, unless a setting says otherwise.
pub(crate) const USUAL_SEQUENCES: usize = 32;
/// A GPU with its own memory takes the first of these for which each sequence has room for the fewest entries. Few are
/// enough, since sequences share their prefixes.
const MORE_SEQUENCES: [usize; 3] = [256, 128, 64];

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
    /// One step's activations, attention scores and logits at their largest, and freed buffers kept for reuse.
    pub scratch: usize,
    /// The share of `scratch` that freed buffers may take.
    pub pool: usize,
    /// It includes the drafter's share of each block.
    pub demand: Demand,
    pub drafter: DrafterPlan,
    /// On a CPU the limit bounds the whole process.
    covers_host: bool,
    /// The portable form holds one of this many arrays twice while it grows.
    growing_arrays: Option<usize>,
}

impl MemoryPlan {
    /// Reads no weights. The plan may not fit: see [`Self::check`].
    pub fn new(checkpoint: &Checkpoint, settings: &Settings) -> Result<Self> {
        Self::with_ops(checkpoint, settings, &settings.ops(checkpoint)?)
    }

    pub(crate) fn with_ops(checkpoint: &Checkpoint, settings: &Settings, ops: &Ops) -> Result<Self> {
        ensure!(settings.kv_bits.is_none_or(|bits| bits == 8), "the KV cache can be quantised to 8 bits only");
        let dry_model = dry_run(checkpoint, ops, &settings.load_options())?;
        let limit = settings.memory_limit.map_or_else(|| default_limit(settings.device), Ok)?;
        let drafter = DrafterPlan::new(settings, ops)?;
        let head = DrafterPlan::head(checkpoint, &dry_model, settings, ops);
        let plan_for = |max_sequences| {
            let plan = |drafter| Self::for_sequences(&dry_model, drafter, settings, ops, limit, max_sequences);
            let without = plan(drafter);
            head.map(plan).filter(|with| with.has_room_for_its_head(&without)).unwrap_or(without)
        };
        let usual = plan_for(settings.max_sequences.unwrap_or(USUAL_SEQUENCES));
        if settings.max_sequences.is_some() || !settings.has_own_memory() {
            return Ok(usual);
        }
        let fits = |plan: &Self| {
            plan.expert_slots == usual.expert_slots && plan.streams(FEWEST_ENTRIES) >= plan.demand.max_sequences
        };
        Ok(MORE_SEQUENCES.into_iter().map(plan_for).find(fits).unwrap_or(usual))
    }

    fn for_sequences(
        dry_model: &LoadedModel,
        drafter: DrafterPlan,
        settings: &Settings,
        ops: &Ops,
        limit: usize,
        max_sequences: usize,
    ) -> Self {
        let spec = dry_model.model.spec();
        let footprint = dry_model.footprint.clone();
        let tower = dry_model.tower.as_ref();
        // A chunk runs on to the end of an image that it may not cut.
        let step_tokens =
            settings.prefill_chunk_size.max(max_sequences) + tower.map_or(0, VisionTower::bidirectional_features);
        let text = step_tokens
            * (footprint.widest_matmul
                + footprint.held_width
                + (2 + tower.map_or(1, VisionTower::feature_depth)) * spec.hidden_size);
        let verifying = logit_rows(max_sequences) * (text / step_tokens + drafter.kept_per_token(spec));
        let activations = text
            .max(if drafter.kind == DrafterKind::Off { 0 } else { verifying })
            .max(tower.map_or(0, VisionTower::most_activations));
        // A lazy graph allocates ahead of the device, and keeps the intermediates that tuned ops never make.
        // CUDA keeps the experts' outputs in f32.
        let copies = match (ops.form(), settings.device) {
            (Form::Portable, _) => 8,
            (Form::Tuned, Device::Cuda) if footprint.experts > 0 => 3,
            (Form::Tuned, _) => 1,
        };
        let activations = copies * activations * ops.activation_dtype().size();
        let logits = logit_rows(max_sequences).max(LOGPROB_ROWS) * spec.vocab_size * Dtype::F32.size();
        let uncapped = if footprint.caps_logits { logits } else { 0 };
        let logits = if footprint.adapts_head { 2 * logits } else { logits };
        let (program, pool) = match settings.device {
            Device::Cpu => (
                PROGRAM_BYTES + spec.vocab_size * BYTES_PER_VOCABULARY_ENTRY,
                settings.shared_pool().unwrap_or(activations.min(CPU_POOL_BYTES)),
            ),
            Device::Metal => (METAL_WORKSPACE_BYTES, activations + logits),
            Device::Cuda => {
                let verifying = drafter.verifying_graphs(settings, ops, max_sequences);
                let graphs = ops.graph_sizes(GraphKind::Decode, max_sequences).len() + verifying.len();
                // Batches with adapters have graphs of their own, with twice the kernels.
                let graphs = if dry_model.adapters.is_empty() { graphs } else { 3 * graphs };
                let graph_layers = graphs * spec.layers.len() + drafter.graph_layers;
                let uncommitted = verifying.first().unwrap_or(&0) * drafter.kept_per_token(spec) * ops.dtype().size();
                // The graphs keep logits of their own, and sampling works on two more copies.
                let kept = CUDA_WORKSPACE_BYTES + activations + 3 * logits + uncommitted;
                (CUDA_CONTEXT_BYTES + graph_layers * CUDA_GRAPH_LAYER_BYTES, kept)
            }
        };
        let kv_layers = spec.layers.iter().filter(|layer| matches!(layer, LayerCacheSpec::Kv { .. })).count();
        let mut plan = Self {
            limit,
            dtype: ops.dtype(),
            expert_slots: settings.load.expert_slots.filter(|&slots| slots < footprint.experts),
            footprint,
            program,
            scratch: activations + logits + uncapped + pool + drafter.scratch + ops.attention_workspace(),
            pool,
            demand: Demand::new(dry_model, settings, ops, max_sequences),
            drafter,
            covers_host: settings.device == Device::Cpu,
            growing_arrays: (ops.form() == Form::Portable && kv_layers > 0).then_some(2 * kv_layers),
        };
        plan.demand.spec.full_block_bytes += drafter.block_bytes;
        if settings.load.expert_slots.is_none() && plan.footprint.experts > 0 {
            plan.offload_if_short();
        }
        plan
    }

    pub fn weights(&self) -> usize {
        self.footprint.weights(self.expert_slots) + self.drafter.weights
    }

    /// Of the model's own KV cache. A head has a layer in that, and a draft model has a cache apart.
    pub(crate) fn kv_cache_spec(&self) -> KvCacheSpec {
        let apart = if self.drafter.kind == DrafterKind::Model { self.drafter.block_bytes } else { 0 };
        KvCacheSpec { full_block_bytes: self.demand.spec.full_block_bytes - apart, ..self.demand.spec }
    }

    /// Nobody asked for the head, so it may cost no expert its place, and a sequence only a quarter of its reach.
    fn has_room_for_its_head(&self, without: &Self) -> bool {
        let least = (without.longest_sequence() / 4 * 3).max(FEWEST_ENTRIES.min(self.demand.context_length));
        self.expert_slots.is_none() && self.longest_sequence() >= least
    }

    /// What is left for sequences, cached prefixes and image encodings.
    pub fn kv_cache_budget(&self) -> usize {
        let spare = self.limit.saturating_sub(self.total(0));
        let ample = spare.saturating_sub(self.demand.sequence_bytes(ENTRIES_BEFORE_HEADROOM));
        let growth = self.growing_arrays.map_or(0, |arrays| ample / (arrays + 1));
        if !self.covers_host {
            return spare - growth;
        }
        let headroom = (ample / 4).min(HEADROOM_BYTES);
        let tiles = if self.footprint.tower > 0 { recent_tile_bytes(spare) + open_tile_bytes(spare) } else { 0 };
        spare.saturating_sub(growth + headroom + tiles)
    }

    pub fn pool_size(&self) -> PoolSize {
        self.demand.split(self.kv_cache_budget())
    }

    /// The most that is in use while the KV cache takes `kv_cache_bytes`.
    pub fn total(&self, kv_cache_bytes: usize) -> usize {
        self.program + self.weights() + self.scratch + kv_cache_bytes
    }

    /// The longest sequence that fits, within the model's context.
    pub fn longest_sequence(&self) -> usize {
        self.demand.longest_sequence(&self.pool_size())
    }

    /// How many sequences of this length fit at once.
    pub fn streams(&self, tokens: usize) -> usize {
        self.demand.streams(&self.pool_size(), tokens)
    }

    /// About the lowest limit under which these sequences fit, with the same expert slots and `max_sequences`. It is more
    /// than [`Self::total`], since the budget also keeps headroom, snapshots and room for images.
    pub fn limit_for(&self, streams: usize, tokens: usize) -> Option<usize> {
        let mut plan = self.clone();
        let mut fits = |mebibytes: usize| {
            plan.limit = mebibytes * MIB;
            plan.streams(tokens) >= streams
        };
        let mut too_low = 0;
        let mut enough = Some(HIGHEST_LIMIT / MIB).filter(|&highest| fits(highest))?;
        while too_low + 1 < enough {
            let middle = too_low.midpoint(enough);
            *if fits(middle) { &mut enough } else { &mut too_low } = middle;
        }
        Some(enough * MIB)
    }

    /// Fails if the model cannot run within the limit, saying what would help.
    pub fn check(&self, settings: &Settings) -> Result<()> {
        let fewest = FEWEST_ENTRIES.min(self.demand.context_length);
        if self.total(0) <= self.limit && self.longest_sequence() >= fewest {
            return Ok(());
        }
        let needed = self.limit_for(1, fewest).unwrap_or(HIGHEST_LIMIT);
        let mut remedies = vec![format!("--memory-limit {}MiB or more", needed.div_ceil(MIB))];
        if self.footprint.has_floats && settings.load.quantize != Some(4) {
            remedies.push("--quantize 4".into());
        }
        if self.dtype == Dtype::F32 {
            remedies.push("--dtype bf16".into());
        }
        if self.drafter.kind == DrafterKind::Model {
            remedies.push("no --draft-model".into());
        }
        if self.footprint.tower > 0 {
            remedies.push("--text-only".into());
        }
        if needed.saturating_sub(self.limit) < self.scratch {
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
        let least_kv_cache = self.demand.sequence_bytes(ENTRIES_BESIDE_OFFLOAD.min(self.demand.context_length));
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

/// MLX's pool on a CPU never evicts, so buffers of sizes that will not come back would fill it for good.
pub(crate) fn empty_stale_pool(ops: &Ops, pool: usize) {
    if (ops.device(), ops.form()) == (Device::Cpu, Form::Tuned) && ops.memory().pooled > pool / 8 * 7 {
        tailrace_mlx::device::clear_pool();
    }
}

/// The part of a plan's `program` that is the same for every model.
pub(crate) fn process_bytes(device: Device) -> usize {
    match device {
        Device::Cpu => PROGRAM_BYTES,
        Device::Metal => METAL_WORKSPACE_BYTES,
        Device::Cuda => CUDA_CONTEXT_BYTES,
    }
}
