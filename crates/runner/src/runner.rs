//! The runner: a model, its KV cache, and the steps under way.

use std::collections::HashMap;

use tailrace_engine::{DraftRow, Drafting, MemoryUse, OffloadUse, Runner, SampleRow, StepError, StepOutput};
use tailrace_mlx::device::{self, Device};
use tailrace_models::{LanguageModel, LoadedModel};
use tailrace_ops::{Exported, Form, KvCache, Ops};
use tailrace_types::{ModelInfo, Plan, Sampled};

use crate::{
    MemoryPlan,
    actions::Caches,
    drafting::Drafters,
    forward::{Forward, ForwardOutput, LastSampled},
    memory::empty_stale_pool,
    output::PendingOutput,
    sampling::Sampler,
    tally::Tally,
};

pub struct ModelRunner {
    ops: Ops,
    loaded: LoadedModel,
    plan: MemoryPlan,
    info: ModelInfo,
    caches: Caches,
    sampler: Sampler,
    pub(crate) drafters: Drafters,
    submitted: Option<(ForwardOutput, Vec<Exported>)>,
    pending_output: Option<PendingOutput>,
    last_sampled: Option<LastSampled>,
    /// The whole memory limit and this model's entry under it, if others share it.
    pub(crate) shared: Option<(usize, Tally)>,
}

impl ModelRunner {
    pub(crate) fn new(ops: Ops, loaded: LoadedModel, plan: MemoryPlan, info: ModelInfo) -> Self {
        let kv = KvCache::new(&ops, &loaded.model.spec().layers, plan.demand.format, info.pool);
        Self {
            ops,
            loaded,
            plan,
            info,
            caches: Caches { kv, encodings: HashMap::new() },
            sampler: Sampler::default(),
            drafters: Drafters::default(),
            submitted: None,
            pending_output: None,
            last_sampled: None,
            shared: None,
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

    pub fn kv_cache(&self) -> &KvCache {
        &self.caches.kv
    }

    /// Wraps the model, as tests do to inject faults.
    pub fn wrap_model(mut self, wrap: impl FnOnce(Box<dyn LanguageModel>) -> Box<dyn LanguageModel>) -> Self {
        self.loaded.model = wrap(self.loaded.model);
        self
    }

    pub(crate) fn capture_draft_model(&mut self) -> Result<(), StepError> {
        self.guarded(|runner| runner.drafters.model.iter_mut().for_each(|model| model.capture_graphs(&runner.ops)))
    }

    fn forward(&mut self, plan: &Plan) -> ForwardOutput {
        if plan.chunks.is_empty() {
            return ForwardOutput::default();
        }
        let Caches { kv, encodings } = &mut self.caches;
        let forward =
            Forward { ops: &self.ops, loaded: &self.loaded, encodings, last_sampled: self.last_sampled.as_ref() };
        forward.run(&plan.chunks, kv)
    }

    fn is_tuned_cpu(&self) -> bool {
        (self.ops.device(), self.ops.form()) == (Device::Cpu, Form::Tuned)
    }

    /// Turns whatever goes wrong in `work` into an error, and forgets the steps under way.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T, StepError> {
        tailrace_mlx::catch(|| work(self)).map_err(|error| {
            self.submitted = None;
            self.pending_output = None;
            self.last_sampled = None;
            self.drafters.forget(&self.ops);
            if self.ops.is_lost() {
                StepError::DeviceLost(error.to_string())
            } else if self.loaded.offload.as_ref().is_some_and(|offload| offload.checkpoint_changed.get()) {
                StepError::Fatal(error.to_string())
            } else if self.ops.form() == Form::Portable {
                // The pool's arrays are outputs of the graph that failed, and no older handle to them was kept.
                match tailrace_mlx::catch(|| self.caches.kv.clear()) {
                    Ok(()) => StepError::CacheLost(error.to_string()),
                    Err(error) => StepError::Fatal(error.to_string()),
                }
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
            let exports = runner.caches.apply(&plan.actions, &runner.ops, runner.loaded.tower.as_ref());
            empty_stale_pool(&runner.ops, runner.plan.pool);
            runner.submitted = Some((runner.forward(plan), exports));
        });
        if submitted.is_err() {
            self.caches.free_encodings(&plan.actions);
        }
        submitted
    }

    fn sample(&mut self, rows: &[SampleRow<'_>]) -> Result<(), StepError> {
        self.guarded(|runner| {
            let (mut step, exports) = runner.submitted.take().expect("a step is submitted before it is sampled");
            let head_input = step.head_input.take();
            let (pending_output, last_sampled) =
                PendingOutput::start(&runner.ops, &mut runner.sampler, step, exports, rows);
            if let Some((head, input)) = runner.loaded.model.mtp_head().zip(head_input) {
                let sampled = last_sampled.as_ref().map(|last| &last.tokens);
                runner.drafters.head.follow(&runner.ops, head, &mut runner.caches.kv, input, sampled);
            }
            runner.pending_output = Some(pending_output);
            runner.last_sampled = last_sampled;
        })
    }

    fn is_ready(&self) -> bool {
        self.pending_output.as_ref().is_none_or(PendingOutput::is_ready)
    }

    fn wait(&mut self) -> Result<StepOutput, StepError> {
        self.guarded(|runner| {
            let pending_output = runner.pending_output.take().expect("a step is sampled before it is waited for");
            pending_output.wait(&runner.ops, &mut runner.caches.kv, runner.last_sampled.as_mut())
        })
    }

    fn drafting(&self) -> Drafting {
        self.plan.drafter.kind.drafting()
    }

    fn draft(&mut self, rows: &[DraftRow<'_>]) -> Result<Vec<Option<Sampled>>, StepError> {
        self.guarded(|Self { ops, loaded, caches, drafters, last_sampled, .. }| {
            let guesses = match (&mut drafters.model, loaded.model.mtp_head(), last_sampled) {
                (Some(model), ..) => model.guess(ops, rows),
                (None, Some(head), Some(last)) => {
                    drafters.head.guess(ops, (head, loaded.tower.as_ref()), &mut caches.kv, last, rows)
                }
                _ => None,
            };
            drafters.sample(ops, rows, guesses)
        })
    }

    fn memory(&self) -> MemoryUse {
        let device::Memory { active, pooled, peak } = tailrace_mlx::catch(|| self.ops.memory()).unwrap_or_default();
        // MLX counts the whole pool, but on a CPU the part that was never written takes no memory.
        let of_draft_model = self.drafters.model.as_ref().map_or(0, |model| model.untouched_bytes());
        let untouched = if self.is_tuned_cpu() { self.caches.kv.untouched_bytes() + of_draft_model } else { 0 };
        let [active, peak] = [active, peak].map(|bytes| bytes.saturating_sub(untouched));
        let own = device::Memory { active, pooled, peak };
        let (limit, device::Memory { active, pooled, peak }) =
            self.shared.as_ref().map_or((self.plan.limit, own), |(limit, tally)| (*limit, tally.total(own)));
        let offload = self.loaded.offload.as_ref().map(|offload| OffloadUse {
            hits: offload.hits.get(),
            misses: offload.misses.get(),
            bytes_read: offload.bytes_read.get(),
        });
        MemoryUse { weights: self.plan.weights(), active, pooled, peak, limit, offload }
    }
}
