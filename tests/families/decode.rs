//! Decoding in bf16, as users run it, against the references. On CUDA these steps are replayed as graphs.

use std::{cell::Cell, rc::Rc};

use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{LanguageModel, ModelSpec};
use tailrace_ops::{Batch, Form, HiddenStates, Ops, RouterTap};
use tailrace_runner::{ModelRunner, Settings};
use tailrace_types::{Input, Plan};

use crate::{
    harness::{Fixture, TOLERANCE, assert_close, each_fixture, may_be_portable, settings},
    plans::{chunk, force, load, logprobs, prefill},
};

/// Three sequences decode together. The second crosses the edge of a 64-entry tile, and the third is split in two.
const PROMPT_LENGTHS: [usize; 3] = [2, 50, 130];
const STEPS: usize = 24;
/// In log-probability, against transformers in f32.
pub const MAX_ERROR: f32 = 0.6;
const MAX_MEDIAN_ERROR: f32 = 0.12;

/// Counts the forward passes that run model code, which a replayed step does not.
pub struct Counted(pub Box<dyn LanguageModel>, pub Rc<Cell<usize>>);

impl LanguageModel for Counted {
    fn spec(&self) -> &ModelSpec {
        self.0.spec()
    }

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> HiddenStates {
        self.0.embed(ops, batch)
    }

    fn forward(&self, ops: &Ops, x: HiddenStates, batch: &mut Batch<'_>, logit_rows: Option<&[usize]>) -> HiddenStates {
        self.1.update(|count| count + 1);
        self.0.forward(ops, x, batch, logit_rows)
    }

    fn logits(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates {
        self.0.logits(ops, hidden)
    }
}

struct ForcedDecode {
    runner: ModelRunner,
    forward_passes: Rc<Cell<usize>>,
}

impl ForcedDecode {
    fn load(fixture: &Fixture, dtype: Dtype) -> Self {
        let settings = Settings { dtype: Some(dtype), ..settings() };
        let runner = load(fixture, &settings);
        assert!(runner.ops().form() == Form::Tuned || may_be_portable(&runner));
        let forward_passes = Rc::<Cell<usize>>::default();
        Self { runner: runner.wrap_model(|model| Box::new(Counted(model, forward_passes.clone()))), forward_passes }
    }

    /// Prefills each prompt, then forces the reference's next tokens one step at a time, and returns their logprobs.
    fn run(&mut self, fixture: &Fixture) -> Vec<f32> {
        let plan = prefill(&self.runner, fixture, &PROMPT_LENGTHS);
        force(&mut self.runner, fixture, &plan);
        let mut all = Vec::new();
        for step in 0..STEPS {
            let decode = |(index, length)| chunk(&self.runner, index, length + step, Input::LastSampled, Vec::new());
            let plan =
                Plan { actions: Vec::new(), chunks: PROMPT_LENGTHS.into_iter().enumerate().map(decode).collect() };
            all.extend(logprobs(&force(&mut self.runner, fixture, &plan)));
        }
        all
    }
}

#[test]
fn bf16_decode_follows_the_reference_and_a_graph_changes_no_bit() {
    each_fixture(|fixture| {
        let reference = |step| PROMPT_LENGTHS.map(|length| fixture.reference.logprobs[length + step - 1]);
        let expected: Vec<f32> = (1..=STEPS).flat_map(reference).collect();

        let mut bf16 = ForcedDecode::load(fixture, Dtype::Bf16);
        let replayed = bf16.run(fixture);
        // On CUDA only the prefill, since the graphs were captured while loading.
        let has_graphs = Device::best() == Device::Cuda && bf16.runner.ops().form() == Form::Tuned;
        assert_eq!(bf16.forward_passes.take(), if has_graphs { 1 } else { 1 + STEPS });
        let mut errors: Vec<f32> = replayed.iter().zip(&expected).map(|(got, wanted)| (got - wanted).abs()).collect();
        errors.sort_by(f32::total_cmp);
        let median = errors[errors.len() / 2];
        assert!(median <= MAX_MEDIAN_ERROR, "the median error is {median}");

        // A tap makes every step eager.
        bf16.runner.ops().tap_routers(RouterTap::default());
        assert_eq!(bf16.run(fixture), replayed, "eager against replayed");
        assert_eq!(bf16.forward_passes.take(), 1 + STEPS);

        // Every token must be close, once rounding is kept from sending it to other experts than f32 does.
        let tap = RouterTap::default();
        let mut exact = ForcedDecode::load(fixture, Dtype::F32);
        exact.runner.ops().tap_routers(tap.clone());
        assert_close(&exact.run(fixture), &expected, TOLERANCE, "f32");
        if fixture.is_very_sparse() {
            return;
        }
        tap.pin();
        bf16.runner.ops().tap_routers(tap.clone());
        let worst = assert_close(&bf16.run(fixture), &expected, MAX_ERROR, "bf16 with the routes of f32");
        let unpinned = errors[errors.len() - 1];
        println!(
            "{}: median {median:.3}, worst {unpinned:.3}, or {worst:.3} without {} flips",
            fixture.name,
            tap.flips()
        );
    });
}
