//! How often guesses come true, by the evidence that there was for them.

use tailrace_types::TokenId;

/// The shortest match of each class, and how often its next token is right until that has been measured.
const MATCHES: [(usize, f32); 7] = [(1, 0.15), (2, 0.3), (3, 0.45), (4, 0.6), (6, 0.75), (10, 0.88), (20, 0.95)];
/// The same for the probability that a model gave its own guess.
const CONFIDENCES: [(f32, f32); 6] = [(0.0, 0.3), (0.2, 0.45), (0.4, 0.6), (0.6, 0.75), (0.8, 0.88), (0.95, 0.97)];
const FORCED: f32 = 0.8;
const ANY_MODEL_GUESS: f32 = 0.7;
const CLASSES: usize = 2 + 2 * MATCHES.len() + CONFIDENCES.len();

/// How many outcomes the rate that a request starts from is worth.
const PRIOR_WEIGHT: f32 = 6.0;
/// A rate follows about this many of the latest outcomes.
const MEMORY: f32 = 64.0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Guess {
    pub token: TokenId,
    pub evidence: Evidence,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Evidence {
    /// The grammar forces its text, though not how that is cut into tokens.
    Forced,
    /// It follows a match of this many tokens in the prompt or the reply.
    Matched(usize),
    /// The same in the request's prediction.
    Predicted(usize),
    /// The draft model or head gave it this probability.
    Sampled(f32),
    /// The model has yet to make it.
    Unsampled,
}

/// For each class of evidence, the chance that a guess is right if all before it were.
#[derive(Debug, Clone)]
pub(super) struct Acceptance([Rate; CLASSES]);

#[derive(Debug, Clone, Copy)]
struct Rate {
    mean: f32,
    weight: f32,
}

impl Default for Acceptance {
    fn default() -> Self {
        let matches = MATCHES.map(|(_, rate)| rate);
        let means = [&[FORCED, ANY_MODEL_GUESS][..], &matches, &matches, &CONFIDENCES.map(|(_, rate)| rate)].concat();
        Self(std::array::from_fn(|class| Rate { mean: means[class], weight: PRIOR_WEIGHT }))
    }
}

impl Acceptance {
    /// The same rates, for a new request whose own outcomes soon outweigh them.
    pub fn as_prior(&self) -> Self {
        Self(self.0.map(|rate| Rate { weight: PRIOR_WEIGHT, ..rate }))
    }

    pub fn rate(&self, evidence: Evidence) -> f32 {
        self.0[evidence.class()].mean
    }

    /// For each guess, the chance that it and all before it are right.
    pub fn chances(&self, guesses: &[Guess]) -> Vec<f32> {
        let running_product = |chance: &mut f32, guess: &Guess| {
            *chance *= self.rate(guess.evidence);
            Some(*chance)
        };
        guesses.iter().scan(1.0, running_product).collect()
    }

    pub fn record(&mut self, evidence: Evidence, was_right: bool) {
        let rate = &mut self.0[evidence.class()];
        rate.weight = MEMORY.min(rate.weight + 1.0);
        rate.mean += (f32::from(was_right) - rate.mean) / rate.weight;
        if matches!(evidence, Evidence::Sampled(_)) {
            self.record(Evidence::Unsampled, was_right);
        }
    }
}

impl Evidence {
    fn class(self) -> usize {
        let of_match = |length: usize| MATCHES.iter().rposition(|class| class.0 <= length).unwrap_or(0);
        match self {
            Self::Forced => 0,
            Self::Unsampled => 1,
            Self::Matched(length) => 2 + of_match(length),
            Self::Predicted(length) => 2 + MATCHES.len() + of_match(length),
            Self::Sampled(probability) => {
                2 + 2 * MATCHES.len() + CONFIDENCES.iter().rposition(|class| class.0 <= probability).unwrap_or(0)
            }
        }
    }
}
