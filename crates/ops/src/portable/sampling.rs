//! Sampling tokens, and their logprobs.

use tailrace_mlx::{Array, Dtype};

use super::arrays::{index, indices};
use crate::{
    LogitAdjustment, NO_TOKEN, SamplingParams,
    sampling::{HASH_ROUNDS, TOKEN_STRIDE},
};

pub fn sample(logits: &Array, row_params: &[SamplingParams<'_>]) -> Array {
    let is_plain = |params: &SamplingParams<'_>| {
        params.temperature == 0.0 && params.adjustments.is_empty() && params.allowed.is_none()
    };
    let scores = if row_params.iter().all(is_plain) {
        logits.clone()
    } else {
        let rows =
            row_params.iter().enumerate().map(|(row, params)| noisy_scores(logits.slice(0, row..row + 1), params));
        Array::concatenate(&rows.collect::<Vec<_>>(), 0)
    };
    // A NaN spreads to the maximum, and fails either comparison.
    let are_numbers = logits.max(-1).less(&logits.constant(f32::INFINITY));
    let any_allowed = logits.constant(f32::NEG_INFINITY).less(&scores.max(-1));
    are_numbers.and(&any_allowed).select(&scores.arg_max(-1), &index(NO_TOKEN)).reshape(&[row_params.len()])
}

/// One row, whose largest element is the sample.
fn noisy_scores(mut logits: Array, params: &SamplingParams<'_>) -> Array {
    let vocabulary = logits.dim(1);
    let excluded = logits.constant(f32::NEG_INFINITY);
    if !params.adjustments.is_empty() {
        logits = adjusted(&logits, &params.adjustments);
    }
    if let Some(words) = params.allowed {
        let bit = |token: usize| words.get(token / 32).map_or(0, |word| (word >> (token % 32)) as u8 & 1);
        let allowed = Array::from_slice(&(0..vocabulary).map(bit).collect::<Vec<_>>(), &[vocabulary]);
        logits = allowed.select(&logits, &excluded);
    }
    if params.temperature == 0.0 {
        return logits;
    }
    let z = (&logits - logits.max(-1)) / logits.constant(params.temperature);
    let mut floor = z.constant(params.min_p.ln());
    let top_k = if params.top_k == 0 { vocabulary } else { params.top_k.min(vocabulary) };
    if top_k < vocabulary || params.top_p < 1.0 {
        let descending = z.negative().sort(-1).negative();
        let kth = descending.slice(-1, top_k - 1..top_k);
        floor = floor.maximum(&kth);
        if params.top_p < 1.0 {
            let shares = descending.less(&kth).select(&excluded, &descending).softmax(-1);
            let inside = (shares.cum_sum(-1) - shares).less(&z.constant(params.top_p.max(f32::MIN_POSITIVE)));
            floor = floor.maximum(&inside.select(&descending.negative(), &excluded).max(-1).negative());
        }
    }
    floor.less_equal(&z).select(&(&z + gumbel_row(params.key, vocabulary)), &excluded)
}

fn adjusted(logits: &Array, adjustments: &[LogitAdjustment]) -> Array {
    let shape = [1, adjustments.len()];
    let column = |field: fn(&LogitAdjustment) -> f32| {
        Array::from_slice(&adjustments.iter().map(field).collect::<Vec<_>>(), &shape)
    };
    let tokens = indices(adjustments.iter().map(|adjustment| adjustment.token as usize)).reshape(&shape);
    let old = logits.take_along(&tokens, -1);
    let repetition = column(|adjustment| adjustment.repetition);
    let new = old.constant(0.0).less(&old).select(&(&old / &repetition), &(&old * &repetition));
    logits.put_along(&tokens, &(new + column(|adjustment| adjustment.add)), -1)
}

/// [`crate::gumbel`] for every token.
fn gumbel_row(key: u32, vocabulary: usize) -> Array {
    let start = Array::count_to(vocabulary) * index(TOKEN_STRIDE) + index(key);
    let hash = HASH_ROUNDS
        .iter()
        .fold(start, |h, &(shift, multiplier)| h.xor(&h.shift_right(&index(shift))) * index(multiplier));
    let whole = hash.shift_right(&index(9)).cast(Dtype::F32);
    (whole.constant(0.5) + whole).scaled(1.0 / (1 << 23) as f32).log().negative().log().negative()
}

pub fn logprobs(logits: &Array, targets: &Array, top: usize) -> Array {
    let logprobs = logits - logits.log_sum_exp(-1);
    let targets = targets.minimum(&index(logits.dim(1) as u32 - 1)).reshape(&[logits.dim(0), 1]);
    let mut columns = vec![logprobs.take_along(&targets, -1)];
    if top > 0 {
        let unordered = logprobs.arg_top(top);
        let tokens = unordered.take_along(&logprobs.take_along(&unordered, -1).negative().arg_sort(-1), -1);
        columns.extend([logprobs.take_along(&tokens, -1), tokens.cast(Dtype::F32)]);
    }
    Array::concatenate(&columns, -1)
}
