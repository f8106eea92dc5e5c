//! From a request's sampling settings to the parameters of the `sample` op.

use std::collections::HashMap;

use tailrace_engine::SampleRow;
use tailrace_ops::{LogitAdjustment, SamplingParams};
use tailrace_types::{Sampling, SequenceId, TokenId};

/// Below this, dividing by the temperature could overflow, and the sample is the best token anyway.
const LOWEST_TEMPERATURE: f32 = 1e-5;

/// Keeps the penalties of the sequences that it last served, so that a step counts only their new tokens.
#[derive(Default)]
pub(crate) struct Sampler(HashMap<SequenceId, Penalties>);

#[derive(Default)]
struct Penalties {
    adjustments: Vec<LogitAdjustment>,
    /// Each token's index among them.
    places: HashMap<TokenId, usize>,
    /// The generated tokens that have been counted, and how often each occurs.
    counted: usize,
    counts: HashMap<TokenId, usize>,
}

impl Sampler {
    /// Each row comes with its sequence, and with how many of its last generated tokens are drafts.
    pub fn params<'a, 'b: 'a>(
        &mut self,
        rows: impl Iterator<Item = (SequenceId, usize, &'a SampleRow<'b>)>,
    ) -> Vec<SamplingParams<'b>> {
        let mut earlier = std::mem::take(&mut self.0);
        let mut adjustments = |sequence, drafts: usize, row: &SampleRow<'_>| {
            if !counts_replies(row.sampling) && row.sampling.logit_bias.is_empty() {
                return Vec::new();
            }
            let start = || earlier.remove(&sequence).unwrap_or_else(|| Penalties::new(row));
            let penalties = self.0.entry(sequence).or_insert_with(start);
            let (known, drafts) = row.generated.split_at(row.generated.len() - drafts);
            penalties.count(row.sampling, known);
            penalties.with_drafts(row.sampling, drafts)
        };
        rows.map(|(sequence, drafts, row)| sampling_params(row, adjustments(sequence, drafts, row))).collect()
    }
}

fn sampling_params<'a>(row: &SampleRow<'a>, adjustments: Vec<LogitAdjustment>) -> SamplingParams<'a> {
    let sampling = row.sampling;
    SamplingParams {
        adjustments,
        allowed: row.allowed,
        temperature: if sampling.temperature < LOWEST_TEMPERATURE { 0.0 } else { sampling.temperature },
        top_k: sampling.top_k,
        top_p: sampling.top_p,
        min_p: sampling.min_p,
        // From the seed and the token's place alone, so that batching and preemption cannot change a reply.
        key: (scramble(scramble(sampling.seed).wrapping_add(row.generated.len() as u64)) >> 32) as u32,
    }
}

fn counts_replies(sampling: &Sampling) -> bool {
    sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 || sampling.repetition_penalty != 1.0
}

/// Adjusts for a generated token that had occurred this many times before.
fn penalize(adjustment: &mut LogitAdjustment, sampling: &Sampling, before: usize) {
    adjustment.repetition = sampling.repetition_penalty;
    adjustment.add -= sampling.frequency_penalty + if before == 0 { sampling.presence_penalty } else { 0.0 };
}

fn neutral(token: TokenId) -> LogitAdjustment {
    LogitAdjustment { token, repetition: 1.0, add: 0.0 }
}

impl Penalties {
    fn new(row: &SampleRow<'_>) -> Self {
        let sampling = row.sampling;
        let mut penalties = Self::default();
        sampling.logit_bias.iter().for_each(|&(token, bias)| penalties.entry(token).add += bias);
        if sampling.repetition_penalty != 1.0 {
            row.prompt.iter().for_each(|&token| penalties.entry(token).repetition = sampling.repetition_penalty);
        }
        penalties
    }

    fn entry(&mut self, token: TokenId) -> &mut LogitAdjustment {
        let place = *self.places.entry(token).or_insert(self.adjustments.len());
        if place == self.adjustments.len() {
            self.adjustments.push(neutral(token));
        }
        &mut self.adjustments[place]
    }

    fn count(&mut self, sampling: &Sampling, generated: &[TokenId]) {
        for &token in &generated[std::mem::replace(&mut self.counted, generated.len())..] {
            let count = self.counts.entry(token).or_default();
            let before = std::mem::replace(count, *count + 1);
            penalize(self.entry(token), sampling, before);
        }
    }

    /// The very numbers that counting the drafts would give, since they take the same steps.
    fn with_drafts(&self, sampling: &Sampling, drafts: &[TokenId]) -> Vec<LogitAdjustment> {
        let mut all = self.adjustments.clone();
        for (index, &token) in drafts.iter().enumerate() {
            let added = (self.adjustments.len()..all.len()).find(|&place| all[place].token == token);
            let place = self.places.get(&token).copied().or(added).unwrap_or_else(|| {
                all.push(neutral(token));
                all.len() - 1
            });
            let drafted = drafts[..index].iter().filter(|&&earlier| earlier == token).count();
            penalize(&mut all[place], sampling, self.counts.get(&token).unwrap_or(&0) + drafted);
        }
        all
    }
}

/// SplitMix64's output function.
fn scramble(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn penalties_follow_openai_and_transformers() {
        let sampling = Sampling {
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            repetition_penalty: 1.5,
            logit_bias: vec![(2, 3.0), (9, -1.0)],
            ..Sampling::default()
        };
        let row =
            SampleRow { sampling: &sampling, prompt: &[1, 2], generated: &[2, 3, 2], allowed: None, logprobs: None };
        // The same row again and again, as its drafts become known tokens.
        let mut sampler = Sampler::default();
        for drafts in [3, 2, 0] {
            let params = sampler.params([(7, drafts, &row)].into_iter()).remove(0);
            let mut actual: Vec<_> = params.adjustments.iter().map(|it| (it.token, it.repetition, it.add)).collect();
            actual.sort_by_key(|adjustment| adjustment.0);
            assert_eq!(actual, [(1, 1.5, 0.0), (2, 1.5, 2.0), (3, 1.5, -0.75), (9, 1.0, -1.0)]);
        }
    }
}
