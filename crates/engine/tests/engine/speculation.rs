//! The engine's own drafts, on a runner whose steps all take the same time.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    thread::{self, ThreadId},
    time::Duration,
};

use tailrace_engine::{
    Drafting, StepError,
    testing::{FakeRunner, Next, config},
};
use tailrace_types::{Constraint, FinishReason, Request, TokenId};

use crate::{collect, counting, request, submit};

const REPLY: usize = 40;

/// Counts up from the prompt's last token. Returns the reply, and each step's drafts and whether it looked ahead.
fn run(mut runner: FakeRunner, drafting: Drafting, request: Request) -> (Vec<TokenId>, Vec<(usize, bool)>) {
    runner.drafting = drafting;
    runner.asynchronous = true;
    runner.step_time = Duration::from_millis(2);
    let steps = runner.steps.clone();
    let (tokens, end) = collect(submit(&runner.start(config()), request));
    assert_eq!(end, Ok(FinishReason::Length));
    (tokens, steps.lock().unwrap().clone())
}

fn sound() -> FakeRunner {
    counting(|| Next::Panic)
}

fn expected() -> Vec<TokenId> {
    (101..).take(REPLY).collect()
}

fn longest_draft(steps: &[(usize, bool)]) -> usize {
    steps.iter().map(|step| step.0).max().unwrap()
}

#[test]
fn a_reply_with_nothing_to_copy_keeps_its_look_ahead() {
    let (tokens, steps) = run(sound(), Drafting::Lookup, request(&[100], REPLY));
    assert_eq!(tokens, expected());
    assert_eq!(steps[1..], [(0, true); REPLY - 1]);
}

#[test]
fn drafts_come_from_the_prompt_the_prediction_or_the_model_unless_they_are_off() {
    let copying = || request(&[&expected()[..], &[100]].concat(), REPLY);
    let predicted = Request { prediction: expected().into(), ..request(&[100], REPLY) };
    let cases =
        [(Drafting::Lookup, copying()), (Drafting::Lookup, predicted), (Drafting::Model, request(&[100], REPLY))];
    for (drafting, request) in cases {
        let (tokens, steps) = run(sound(), drafting, request);
        assert_eq!(tokens, expected());
        assert!(longest_draft(&steps) >= 4 && steps.len() < REPLY, "{steps:?}");
    }
    assert_eq!(longest_draft(&run(sound(), Drafting::Off, copying()).1), 0);
}

#[test]
fn a_predicted_token_outside_the_vocabulary_is_never_drafted() {
    let prediction = [&expected()[..8], &[TokenId::MAX; 20]].concat();
    let (tokens, steps) =
        run(sound(), Drafting::Lookup, Request { prediction: prediction.into(), ..request(&[100], REPLY) });
    assert_eq!(tokens, expected());
    assert!((1..8).contains(&longest_draft(&steps)), "{steps:?}");
}

#[test]
fn a_request_goes_on_without_drafts_if_verifying_them_fails() {
    let runner = FakeRunner::new(|row| match row.generated.last() {
        Some(7) => Next::Fail(StepError::Failed("a draft was read".into())),
        _ => Next::Token(101 + row.generated.len() as TokenId),
    });
    let prediction = [&expected()[..6], &[7; 20]].concat();
    let (tokens, steps) =
        run(runner, Drafting::Lookup, Request { prediction: prediction.into(), ..request(&[100], REPLY) });
    assert_eq!(tokens, expected());
    assert!(longest_draft(&steps) > 0);
}

/// Allows only the multiples of three, in order.
#[derive(Debug, Clone)]
struct Threes {
    next: TokenId,
    tells: bool,
}

impl Constraint for Threes {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok(Some((0..=self.next / 32).map(|word| u32::from(word == self.next / 32) << (self.next % 32)).collect()))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.next += 3;
        if token + 3 == self.next { Ok(()) } else { Err(format!("{token} was not allowed")) }
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        Some(Box::new(self.clone()))
    }

    fn forced(&self) -> Vec<TokenId> {
        (self.next..).step_by(3).take(if self.tells { 9 } else { 0 }).collect()
    }
}

#[test]
fn a_constraint_masks_the_row_after_each_draft_and_may_draft_itself() {
    let threes: Vec<TokenId> = (3..).step_by(3).take(REPLY).collect();
    // Past its twelfth token, the prediction is what the model would say if it were free to.
    let prediction = [&threes[..12], &expected()[12..]].concat();
    for (tells, prediction) in [(true, Vec::new()), (false, prediction)] {
        let constraint = Some(Box::new(Threes { next: 3, tells }) as _);
        let request = Request { constraint, prediction: prediction.into(), ..request(&[100], REPLY) };
        let (tokens, steps) = run(sound(), Drafting::Lookup, request);
        assert_eq!(tokens, threes);
        assert!(longest_draft(&steps) >= 4, "{steps:?}");
    }
}

/// Notes the threads that make its masks.
#[derive(Debug)]
struct Watched(Threes, Arc<Mutex<HashSet<ThreadId>>>);

impl Constraint for Watched {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        self.1.lock().unwrap().insert(thread::current().id());
        self.0.allowed()
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.0.accept(token)
    }
}

#[test]
fn the_masks_of_many_streams_come_from_a_few_lasting_threads() {
    for asynchronous in [false, true] {
        let threads = Arc::<Mutex<HashSet<_>>>::default();
        let constrained = |first: TokenId| {
            let constraint = Watched(Threes { next: 3 * first, tells: false }, threads.clone());
            Request { constraint: Some(Box::new(constraint)), ..request(&[100], REPLY) }
        };
        let mut runner = sound();
        runner.asynchronous = asynchronous;
        runner.step_time = Duration::from_millis(1);
        let engine = runner.start(config());
        for (stream, first) in engine.submit((1..=4).map(constrained).collect()).unwrap().into_iter().zip(1u32..) {
            assert_eq!(collect(stream).0, (3 * first..).step_by(3).take(REPLY).collect::<Vec<_>>());
        }
        // The worker, and up to eight more.
        assert!(threads.lock().unwrap().len() <= 9);
    }
}
