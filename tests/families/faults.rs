//! An MLX error fails the request that caused it, and nothing else.

use tailrace_engine::Health;
use tailrace_mlx::Array;
use tailrace_models::{LanguageModel, ModelSpec};
use tailrace_ops::{Batch, HiddenStates, Ops, Token};
use tailrace_types::EngineError;

use crate::harness::{Running, config, fixture, portable, request, settings};

const FAILS_WHILE_BUILT: u32 = 317;
const FAILS_WHILE_EVALUATED: u32 = 318;
const GIVES_NAN: u32 = 319;

struct Faulty(Box<dyn LanguageModel>);

impl LanguageModel for Faulty {
    fn spec(&self) -> &ModelSpec {
        self.0.spec()
    }

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> HiddenStates {
        let embedded = self.0.embed(ops, batch);
        let has = |token| batch.tokens.contains(&Token::Id(token));
        let x = embedded.to_array();
        if has(FAILS_WHILE_BUILT) {
            return HiddenStates::new(x.reshape(&[x.size() + 1, 1]));
        }
        if has(FAILS_WHILE_EVALUATED) {
            return HiddenStates::new(x.failing());
        }
        match batch.tokens.iter().position(|&token| token == Token::Id(GIVES_NAN)) {
            Some(row) => HiddenStates::new(x.with_slice(
                0,
                row,
                &(Array::zeros(&[1, x.dim(1)], x.dtype()) * x.constant(f32::NAN)),
            )),
            None => embedded,
        }
    }

    fn forward(&self, ops: &Ops, x: HiddenStates, batch: &mut Batch<'_>, logit_rows: Option<&[usize]>) -> HiddenStates {
        self.0.forward(ops, x, batch, logit_rows)
    }

    fn logits(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates {
        self.0.logits(ops, hidden)
    }
}

#[test]
fn an_injected_error_fails_only_its_own_request() {
    for (name, settings) in [("llama", settings()), ("llama", portable()), ("granitemoehybrid", settings())] {
        let fixture = fixture(name);
        let engine = Running::with(&fixture.folder, config(&settings), settings, |runner| {
            runner.wrap_model(|model| Box::new(Faulty(model)))
        });
        let innocent = |length: u32| request((1..length).collect::<Vec<_>>(), 8);
        let expected = [engine.ask(innocent(20)), engine.ask(innocent(90))];
        for (marker, cause) in [
            (FAILS_WHILE_BUILT, "reshape"),
            (FAILS_WHILE_EVALUATED, "injected"),
            (GIVES_NAN, "the logits were not numbers"),
        ] {
            let mut replies = engine.ask_all(vec![innocent(20), request(vec![1, 2, marker, 3], 8), innocent(90)]);
            let failure = replies.remove(1).unwrap_err();
            assert!(matches!(&failure, EngineError::Failed(message) if message.contains(cause)), "{failure}");
            replies.into_iter().zip(&expected).for_each(|(reply, alone)| reply.unwrap().assert_like(alone, cause));
            assert_eq!(engine.0.health(), Health::Ready);
        }
    }
}
