//! The runner: a model, and everything that is kept for its sequences.

use std::collections::HashMap;

use tailrace_engine::{MemoryUse, OffloadUse, Runner, SampleRow, StepError, StepOutput};
use tailrace_mlx::device::{self, Device};
use tailrace_models::{KvCache, LanguageModel, LoadedModel};
use tailrace_ops::{Form, HiddenStates, Ops};
use tailrace_types::{Action, Chunk, ModelInfo, Plan, StateId, TileKey};

use crate::{
    MemoryPlan,
    forward::{Forward, ForwardOutput, LastSampled},
    output::PendingOutput,
};

pub struct ModelRunner {
    ops: Ops,
    loaded: LoadedModel,
    plan: MemoryPlan,
    info: ModelInfo,
    kv_caches: HashMap<StateId, KvCache>,
    encodings: HashMap<TileKey, HiddenStates>,
    forward_output: Option<ForwardOutput>,
    pending_output: Option<PendingOutput>,
    last_sampled: Option<LastSampled>,
}

impl ModelRunner {
    pub(crate) fn new(ops: Ops, loaded: LoadedModel, plan: MemoryPlan, info: ModelInfo) -> Self {
        Self {
            ops,
            loaded,
            plan,
            info,
            kv_caches: HashMap::new(),
            encodings: HashMap::new(),
            forward_output: None,
            pending_output: None,
            last_sampled: None,
        }
    }

    pub fn ops(&self) -> &Ops {
        &self.ops
    }

    pub fn plan(&self) -> &MemoryPlan {
        &self.plan
    }

    pub fn loaded(&self) -> &LoadedModel {
        &self.loaded
    }

    /// Wraps the model, as tests do to inject faults.
    pub fn wrap_model(mut self, wrap: impl FnOnce(Box<dyn LanguageModel>) -> Box<dyn LanguageModel>) -> Self {
        self.loaded.model = wrap(self.loaded.model);
        self
    }

    fn apply(&mut self, action: &Action) {
        let ops = &self.ops;
        let specs = &self.loaded.model.spec().layers;
        fn known(kv_cache: Option<&mut KvCache>) -> &mut KvCache {
            kv_cache.expect("a plan names only KV caches that exist")
        }
        match *action {
            Action::Create { state, capacity } => {
                drop(self.kv_caches.insert(state, KvCache::new(ops, specs, capacity)))
            }
            Action::Fork { state, source, entries, capacity } => {
                let copy = known(self.kv_caches.get_mut(&source)).fork(ops, entries, capacity);
                self.kv_caches.insert(state, copy);
            }
            Action::Rewind { state, entries } => known(self.kv_caches.get_mut(&state)).rewind(entries),
            Action::Resize { state, capacity } => known(self.kv_caches.get_mut(&state)).resize(ops, specs, capacity),
            Action::Trim { state, keep, drop } => known(self.kv_caches.get_mut(&state)).trim(ops, specs, keep, drop),
            Action::Free { state } => drop(self.kv_caches.remove(&state)),
            Action::Encode { ref tile } => {
                let tower = self.loaded.tower.as_ref().expect("images are refused without a tower");
                self.encodings.insert(tile.key, tower.encode(ops, tile));
            }
            Action::FreeEncoding { key } => drop(self.encodings.remove(&key)),
        }
    }

    fn forward(&mut self, chunks: &[Chunk]) -> ForwardOutput {
        // The caches leave the map during the step, so that several can be borrowed at once and a failure frees them.
        let taken = chunks.iter().map(|chunk| self.kv_caches.remove(&chunk.state).expect("a chunk's KV cache exists"));
        let mut kv_caches: Vec<KvCache> = taken.collect();
        let ops = &self.ops;
        let loaded = &self.loaded;
        let encodings = &self.encodings;
        let forward = Forward { ops, loaded, encodings, last_sampled: self.last_sampled.as_ref() };
        let forward_output = forward.run(chunks, kv_caches.iter_mut().collect());
        self.kv_caches.extend(chunks.iter().map(|chunk| chunk.state).zip(kv_caches));
        forward_output
    }

    /// MLX's pool on a CPU never evicts, so buffers of sizes that will not come back would fill it for good.
    fn empty_stale_pool(&self) {
        let is_tuned_cpu = (self.ops.device(), self.ops.form()) == (Device::Cpu, Form::Tuned);
        if is_tuned_cpu && self.ops.memory().pooled > self.plan.pool / 8 * 7 {
            device::clear_pool();
        }
    }

    /// Turns whatever goes wrong in `work` into an error, and forgets the steps under way.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T, StepError> {
        tailrace_mlx::catch(|| work(self)).map_err(|error| {
            self.forward_output = None;
            self.pending_output = None;
            self.last_sampled = None;
            if self.ops.is_lost() {
                StepError::DeviceLost(error.to_string())
            } else if self.loaded.offload.as_ref().is_some_and(|offload| offload.checkpoint_changed.get()) {
                StepError::Fatal(error.to_string())
            } else {
                StepError::Failed(error.to_string())
            }
        })
    }
}

impl Runner for ModelRunner {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn submit(&mut self, plan: &Plan) -> Result<(), StepError> {
        let submitted = self.guarded(|runner| {
            plan.actions.iter().for_each(|action| runner.apply(action));
            runner.empty_stale_pool();
            runner.forward_output =
                Some(if plan.chunks.is_empty() { ForwardOutput::default() } else { runner.forward(&plan.chunks) });
        });
        if submitted.is_err() {
            let frees =
                plan.actions.iter().filter(|it| matches!(it, Action::Free { .. } | Action::FreeEncoding { .. }));
            frees.for_each(|action| self.apply(action));
        }
        submitted
    }

    fn sample(&mut self, draws: &[SampleRow<'_>]) -> Result<(), StepError> {
        self.guarded(|runner| {
            let step = runner.forward_output.take().expect("a step is submitted before it is sampled");
            let (pending_output, last_sampled) = PendingOutput::start(&runner.ops, step, draws);
            runner.pending_output = Some(pending_output);
            runner.last_sampled = last_sampled;
        })
    }

    fn is_ready(&self) -> bool {
        self.pending_output.as_ref().is_none_or(PendingOutput::is_ready)
    }

    fn wait(&mut self) -> Result<StepOutput, StepError> {
        self.guarded(|runner| runner.pending_output.take().expect("a step is sampled before it is waited for").wait())
    }

    fn memory(&self) -> MemoryUse {
        let device::Memory { active, pooled, peak } = tailrace_mlx::catch(|| self.ops.memory()).unwrap_or_default();
        let offload = self.loaded.offload.as_ref().map(|offload| OffloadUse {
            hits: offload.hits.get(),
            misses: offload.misses.get(),
            bytes_read: offload.bytes_read.get(),
        });
        MemoryUse { weights: self.plan.weights(), active, pooled, peak, limit: self.plan.limit, offload }
    }
}
