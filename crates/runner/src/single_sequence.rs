//! Driving a runner with no scheduler, one sequence and one step at a time: for warming up, profiles and checks.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tailrace_engine::{Runner, SampleRow, StepError};
use tailrace_types::{Action, Chunk, Input, Plan, Prompt, Sampled, Sampling, StateId, TokenId};

use crate::ModelRunner;

/// Far from the ids that a scheduler counts up from zero.
const CACHE_ID: StateId = StateId(u64::MAX);

/// One sequence, whose KV cache is freed when this is dropped.
pub struct SingleSequence<'a> {
    pub runner: &'a mut ModelRunner,
    pub sampling: Sampling,
    /// How many of the likeliest tokens each step reports.
    pub logprobs: Option<usize>,
    /// Time spent blocked on the device.
    pub waited: Duration,
    actions: Vec<Action>,
    num_computed_tokens: usize,
}

impl<'a> SingleSequence<'a> {
    pub fn new(runner: &'a mut ModelRunner, capacity: usize) -> Self {
        let actions = vec![Action::Create { state: CACHE_ID, capacity }];
        Self {
            runner,
            sampling: Sampling::default(),
            logprobs: None,
            waited: Duration::ZERO,
            actions,
            num_computed_tokens: 0,
        }
    }

    /// Before the next step, removes the `drop` entries that follow the first `keep`.
    pub fn trim(&mut self, keep: usize, drop: usize) {
        self.actions.push(Action::Trim { state: CACHE_ID, keep, drop });
    }

    /// Runs `tokens` as one chunk, and samples the token after them.
    pub fn step(&mut self, tokens: &[TokenId]) -> Result<Sampled, StepError> {
        let prompt = Arc::new(Prompt::default());
        let input = Input::Tokens(tokens.to_vec());
        let chunk = Chunk {
            state: CACHE_ID,
            prompt,
            start: self.num_computed_tokens,
            input,
            sample: true,
            prompt_logprobs: None,
        };
        self.num_computed_tokens += tokens.len();
        self.runner.submit(&Plan { actions: std::mem::take(&mut self.actions), chunks: vec![chunk] })?;
        let draw =
            SampleRow { sampling: &self.sampling, prompt: &[], generated: &[], allowed: None, logprobs: self.logprobs };
        self.runner.sample(&[draw])?;
        let start = Instant::now();
        let sampled = self.runner.wait()?.sampled.remove(0);
        self.waited += start.elapsed();
        sampled.ok_or_else(|| {
            StepError::Failed("the logits are not numbers; if the precision is f16, try --dtype bf16".into())
        })
    }
}

impl Drop for SingleSequence<'_> {
    fn drop(&mut self) {
        // Freeing cannot fail.
        let _ = self.runner.submit(&Plan { actions: vec![Action::Free { state: CACHE_ID }], chunks: Vec::new() });
    }
}
