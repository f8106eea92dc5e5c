//! From a request's sampling settings to the parameters of the `sample` op.

use std::collections::HashMap;

use tailrace_engine::SampleRow;
use tailrace_ops::{LogitAdjustment, SamplingParams};
use tailrace_types::TokenId;

/// Below this, dividing by the temperature could overflow, and the sample is the best token anyway.
const LOWEST_TEMPERATURE: f32 = 1e-5;

pub(crate) fn sampling_params<'a>(row: &SampleRow<'a>) -> SamplingParams<'a> {
    let sampling = row.sampling;
    SamplingParams {
        adjustments: adjustments(row),
        allowed: row.allowed,
        temperature: if sampling.temperature < LOWEST_TEMPERATURE { 0.0 } else { sampling.temperature },
        top_k: sampling.top_k,
        top_p: sampling.top_p,
        min_p: sampling.min_p,
        // From the seed and the token's place alone, so that batching and preemption cannot change a reply.
        key: (scramble(scramble(sampling.seed).wrapping_add(row.generated.len() as u64)) >> 32) as u32,
    }
}

fn adjustments(row: &SampleRow<'_>) -> Vec<LogitAdjustment> {
    fn entry(by_token: &mut HashMap<TokenId, LogitAdjustment>, token: TokenId) -> &mut LogitAdjustment {
        by_token.entry(token).or_insert(LogitAdjustment { token, repetition: 1.0, add: 0.0 })
    }
    let sampling = row.sampling;
    let mut by_token = HashMap::new();
    if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
        row.generated.iter().for_each(|&token| entry(&mut by_token, token).add -= sampling.frequency_penalty);
        by_token.values_mut().for_each(|adjustment| adjustment.add -= sampling.presence_penalty);
    }
    if sampling.repetition_penalty != 1.0 {
        for &token in row.prompt.iter().chain(row.generated) {
            entry(&mut by_token, token).repetition = sampling.repetition_penalty;
        }
    }
    sampling.logit_bias.iter().for_each(|&(token, bias)| entry(&mut by_token, token).add += bias);
    by_token.into_values().collect()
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
    use tailrace_types::Sampling;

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
        let mut actual: Vec<_> = adjustments(&row).iter().map(|it| (it.token, it.repetition, it.add)).collect();
        actual.sort_by_key(|adjustment| adjustment.0);
        assert_eq!(actual, [(1, 1.5, 0.0), (2, 1.5, 2.0), (3, 1.5, -0.75), (9, 1.0, -1.0)]);
    }
}
