//! What is known of one request's drafts: its next guesses, and how its earlier ones fared.

use tailrace_scheduler::SamplingContext;
use tailrace_types::{Drafter, Request, TokenId};

use super::{
    MOST_DRAFTS,
    acceptance::{Acceptance, Evidence, Guess},
    lookup::Lookup,
};

pub(super) struct Stream {
    pub own_drafter: Option<Box<dyn Drafter>>,
    pub acceptance: Acceptance,
    pub lookup: Lookup,
    /// The length of the reply that the guesses follow.
    guessed_at: Option<usize>,
    forced: Vec<Guess>,
    matched: Vec<Guess>,
    /// By the draft model or head.
    pub sampled: Vec<Guess>,
}

impl Stream {
    pub fn new(request: &mut Request, acceptance: Acceptance) -> Self {
        Self {
            own_drafter: request.drafter.take(),
            acceptance,
            lookup: Lookup::new(std::mem::take(&mut request.prediction)),
            guessed_at: None,
            forced: Vec::new(),
            matched: Vec::new(),
            sampled: Vec::new(),
        }
    }

    /// Scores the last guesses against the reply, and makes new ones. A guess need not have been verified to be
    /// scored, so the rates stay current while nothing is drafted.
    pub fn refresh(
        &mut self,
        context: SamplingContext<'_>,
        forced: impl FnOnce() -> Vec<TokenId>,
        all: &mut Acceptance,
    ) {
        let SamplingContext { prompt, generated, .. } = context;
        let before = self.guessed_at.replace(generated.len());
        if before == self.guessed_at {
            return;
        }
        for guesses in [&mut self.forced, &mut self.matched, &mut self.sampled] {
            for (guess, &token) in guesses.drain(..).zip(&generated[before.unwrap_or(0)..]) {
                self.acceptance.record(guess.evidence, guess.token == token);
                all.record(guess.evidence, guess.token == token);
                if guess.token != token {
                    break;
                }
            }
        }
        self.forced
            .extend(forced().into_iter().take(MOST_DRAFTS).map(|token| Guess { token, evidence: Evidence::Forced }));
        self.matched = self.lookup.propose(prompt, generated, MOST_DRAFTS);
    }

    /// The guesses of which most should be accepted, with their chances.
    pub fn best(&self) -> (&[Guess], Vec<f32>) {
        let candidates = [&self.matched, &self.forced, &self.sampled].map(|it| (&it[..], self.acceptance.chances(it)));
        let expected = |chances: &[f32]| chances.iter().sum::<f32>();
        candidates.into_iter().max_by(|a, b| expected(&a.1).total_cmp(&expected(&b.1))).unwrap_or_default()
    }

    /// The chances that the best guesses would have after this many more from the model, each right at `rate`.
    pub fn hoped_chances(&self, passes: usize, rate: f32) -> Vec<f32> {
        let mut hoped = self.acceptance.chances(&self.sampled);
        for _ in 0..passes.min(MOST_DRAFTS - hoped.len()) {
            hoped.push(rate * hoped.last().unwrap_or(&1.0));
        }
        let (_, best) = self.best();
        if hoped.iter().sum::<f32>() > best.iter().sum() { hoped } else { best }
    }
}
