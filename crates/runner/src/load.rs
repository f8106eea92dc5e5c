//! Bringing a runner up: the memory plan, the weights and the warm-up.

use anyhow::{Context, Result};
use tailrace_engine::{Runner, StepError};
use tailrace_mlx::device::{self, Device};
use tailrace_models::{Checkpoint, LoadOptions, load};
use tailrace_types::{Action, ModelInfo, Plan, Sampling};

use crate::{MemoryPlan, ModelRunner, Settings, SingleSequence};

impl ModelRunner {
    /// Plans memory, loads the weights and warms up. The runner belongs to the calling thread.
    pub fn load(checkpoint: &Checkpoint, settings: &Settings) -> Result<Self> {
        let ops = settings.ops(checkpoint)?;
        let plan = MemoryPlan::with_ops(checkpoint, settings, &ops)?;
        plan.check(settings)?;
        if let Some(slots) = plan.expert_slots {
            let experts = plan.footprint.experts;
            tracing::info!(
                "offloading experts: {slots} of each layer's {experts} stay in memory, and the rest are read as needed"
            );
        }
        tailrace_mlx::catch(|| {
            ops.limit_memory(plan.limit - plan.program, plan.pool);
            if settings.device == Device::Metal {
                device::wire_memory(plan.limit.min(settings.device.usable_memory().unwrap_or(0)));
            }
        })?;
        let loaded = load(checkpoint, &ops, &LoadOptions { expert_slots: plan.expert_slots, ..settings.load.clone() })?;
        let spec = loaded.model.spec();
        let info = ModelInfo {
            vocab_size: spec.vocab_size,
            context_length: spec.context_length,
            takes_images: loaded.tower.is_some(),
            kv_cache: plan.demand.spec,
            pool: plan.pool_size(),
            has_own_memory: settings.has_own_memory(),
            max_sequences: plan.demand.max_sequences,
            bytes_per_feature: spec.hidden_size * ops.activation_dtype().size(),
            // Cost is taken to be proportional to the weights that a patch, or a token, passes through.
            tokens_per_feature: loaded.tower.as_ref().map_or(1, |tower| {
                (tower.patches_per_feature() * plan.footprint.tower).div_ceil(plan.footprint.read_per_token())
            }),
        };
        let mut runner =
            tailrace_mlx::catch(|| Self::new(ops, loaded, plan, info)).context("cannot reserve the KV cache")?;
        warm_up(&mut runner, settings).context("the model failed its first steps")?;
        Ok(runner)
    }
}

/// Shows that the model runs at all. On a GPU it also has kernels compiled, so that no request waits for one.
fn warm_up(runner: &mut ModelRunner, settings: &Settings) -> Result<(), StepError> {
    if settings.device == Device::Cpu {
        return SingleSequence::new(runner).step(&[0, 0]).map(drop);
    }
    let longest = runner.plan().longest_sequence().min(settings.prefill_chunk_size);
    for length in [longest, 48, 24, 12, 4].into_iter().filter(|&length| length <= longest) {
        SingleSequence::new(runner).step(&vec![0; length])?;
    }
    let mut sequence = SingleSequence::new(runner);
    sequence.step(&[0; 4])?;
    sequence.step(&[0])?;
    sequence.trim(1, 1);
    sequence.sampling = Sampling { temperature: 1.0, top_k: 2, top_p: 0.5, ..Sampling::default() };
    sequence.logprobs = Some(1);
    sequence.step(&[0])?;
    let tile = runner.loaded().tower.as_ref().map(|tower| tower.blank_tile());
    let actions = tile
        .into_iter()
        .flat_map(|tile| [Action::Encode { tile: tile.clone() }, Action::FreeEncoding { key: tile.key }]);
    runner.submit(&Plan { actions: actions.collect(), chunks: Vec::new() })?;
    runner.sample(&[])?;
    runner.wait().map(drop)
}
