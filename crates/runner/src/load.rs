//! Bringing a runner up: the memory plan, the weights and the warm-up.

use anyhow::{Context, Result};
use tailrace_mlx::device;
use tailrace_models::{Checkpoint, LoadOptions, VisionTower, load};
use tailrace_types::ModelInfo;

use crate::{DrafterKind, MemoryPlan, ModelRunner, Settings, drafting::Drafters, tally::Tally, warm_up::warm_up};

impl ModelRunner {
    /// Plans memory, loads the weights and warms up. The runner belongs to the calling thread.
    pub fn load(checkpoint: &Checkpoint, settings: &Settings) -> Result<Self> {
        let ops = settings.ops(checkpoint)?;
        if settings.quantizes_activations && !ops.quantize_activations() {
            tracing::warn!(
                "--activation-bits is ignored: it needs bf16, and the tuned ops on a GPU of compute capability 8.9 or later"
            );
        }
        let plan = MemoryPlan::with_ops(checkpoint, settings, &ops)?;
        plan.check(settings)?;
        if let Some(slots) = plan.expert_slots {
            let experts = plan.footprint.experts;
            tracing::info!(
                "offloading experts: {slots} of each layer's {experts} stay in memory, and the rest are read as needed"
            );
        }
        tailrace_mlx::catch(|| settings.limit_memory(&ops, plan.limit, plan.program, plan.pool))?;
        let mtp_head = plan.drafter.kind == DrafterKind::Head;
        let options = LoadOptions { expert_slots: plan.expert_slots, mtp_head, ..settings.load_options() };
        let loaded = load(checkpoint, &ops, &options)?;
        let spec = loaded.model.spec();
        let info = ModelInfo {
            vocab_size: spec.vocab_size,
            context_length: spec.context_length,
            short_context: spec.short_context,
            bidirectional_tokens: loaded.tower.as_ref().map_or(0, VisionTower::bidirectional_features),
            takes_images: loaded.tower.is_some(),
            kv_cache: plan.kv_cache_spec(),
            pool: plan.pool_size(),
            has_own_memory: settings.has_own_memory(),
            max_sequences: plan.demand.max_sequences,
            bytes_per_feature: loaded.tower.as_ref().map_or(1, VisionTower::feature_depth)
                * spec.hidden_size
                * ops.activation_dtype().size(),
            // Cost is taken to be proportional to the weights that a patch, or a token, passes through.
            tokens_per_feature: loaded.tower.as_ref().map_or(1, |tower| {
                (tower.patches_per_feature() * plan.footprint.tower).div_ceil(plan.footprint.read_per_token())
            }),
        };
        let mut runner =
            tailrace_mlx::catch(|| Self::new(ops, loaded, plan, info)).context("cannot reserve the KV cache")?;
        runner.drafters = Drafters::load(settings, runner.ops(), runner.plan())?;
        runner.shared = settings.shared_limit.map(|limit| (limit, Tally::join()));
        warm_up(&mut runner, settings).context("the model failed its first steps")?;
        Ok(runner)
    }
}

/// Returns to the system what a dropped model has left in MLX's pool and in the allocator.
pub fn release_memory() {
    // It fails only on a lost device, which the next step reports.
    _ = tailrace_mlx::catch(|| {
        device::clear_pool();
        // On a CPU the peak counts the whole of a KV cache, written or not.
        device::reset_peak_memory();
    });
}
