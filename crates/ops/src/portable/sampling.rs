//! Sampling tokens, and their logprobs.

use tailrace_mlx::{Array, Dtype, Element};

use super::arrays::{index, indices};
use crate::{
    LogitAdjustment, NO_TOKEN, SamplingParams,
    sampling::{HASH_ROUNDS, TOKEN_STRIDE},
};

/// Each stage covers all the rows if any needs it, so that the graph does not grow with their number.
pub fn sample(logits: &Array, rows: &[SamplingParams<'_>]) -> Array {
    let mut scores = logits.clone();
    if rows.iter().any(|params| !params.adjustments.is_empty()) {
        scores = adjusted(&scores, rows);
    }
    if rows.iter().any(|params| params.allowed.is_some()) {
        scores = masked(&scores, rows);
    }
    let is_random = |params: &SamplingParams<'_>| params.temperature > 0.0;
    if rows.iter().any(is_random) {
        scores = column(rows, |params| u8::from(is_random(params))).select(&noisy(&scores, rows), &scores);
    }
    // A NaN spreads to the maximum, and fails either comparison.
    let are_numbers = logits.max(-1).less(&logits.constant(f32::INFINITY));
    let any_allowed = logits.constant(f32::NEG_INFINITY).less(&scores.max(-1));
    are_numbers.and(&any_allowed).select(&scores.arg_max(-1), &index(NO_TOKEN)).reshape(&[rows.len()])
}

/// `[rows, 1]`.
fn column<T: Element>(rows: &[SamplingParams<'_>], field: impl Fn(&SamplingParams<'_>) -> T) -> Array {
    Array::from_slice(&rows.iter().map(field).collect::<Vec<_>>(), &[rows.len(), 1])
}

fn adjusted(logits: &Array, rows: &[SamplingParams<'_>]) -> Array {
    let all = || rows.iter().enumerate().flat_map(|(row, params)| params.adjustments.iter().map(move |it| (row, it)));
    let places = indices(all().map(|(row, adjustment)| row * logits.dim(1) + adjustment.token as usize));
    let list = |field: fn(&LogitAdjustment) -> f32| {
        Array::from_slice(&all().map(|(_, adjustment)| field(adjustment)).collect::<Vec<_>>(), &[places.size()])
    };
    let flat = logits.reshape(&[logits.size()]);
    let old = flat.take_along(&places, 0);
    let repetition = list(|adjustment| adjustment.repetition);
    let new = old.constant(0.0).less(&old).select(&(&old / &repetition), &(&old * &repetition));
    flat.put_along(&places, &(new + list(|adjustment| adjustment.add)), 0).reshape(&logits.shape())
}

fn masked(logits: &Array, rows: &[SamplingParams<'_>]) -> Array {
    let mut allowed = vec![1u8; logits.size()];
    for (row, params) in allowed.chunks_mut(logits.dim(1)).zip(rows) {
        let Some(words) = params.allowed else { continue };
        for (token, bit) in row.iter_mut().enumerate() {
            *bit = words.get(token / 32).map_or(0, |word| (word >> (token % 32)) as u8 & 1);
        }
    }
    Array::from_slice(&allowed, &logits.shape()).select(logits, &logits.constant(f32::NEG_INFINITY))
}

/// The largest element of a row is its sample. A greedy row may hold anything.
fn noisy(logits: &Array, rows: &[SamplingParams<'_>]) -> Array {
    let vocabulary = logits.dim(1);
    let excluded = logits.constant(f32::NEG_INFINITY);
    let z = (logits - logits.max(-1)) / column(rows, |params| params.temperature);
    let mut floor = column(rows, |params| params.min_p.ln());
    let top_k = |params: &SamplingParams<'_>| if params.top_k == 0 { vocabulary } else { params.top_k.min(vocabulary) };
    let random = || rows.iter().filter(|params| params.temperature > 0.0);
    let has_top_p = random().any(|params| params.top_p < 1.0);
    if has_top_p || random().any(|params| top_k(params) < vocabulary) {
        let descending = z.negative().sort(-1).negative();
        let kth = descending.take_along(&column(rows, |params| top_k(params) as u32 - 1), -1);
        floor = floor.maximum(&kth);
        if has_top_p {
            // Rounding could take a sum of shares past one, so a row with no top-p gets no bound at all.
            let top_p = column(rows, |it| if it.top_p < 1.0 { it.top_p.max(f32::MIN_POSITIVE) } else { f32::INFINITY });
            let shares = descending.less(&kth).select(&excluded, &descending).softmax(-1);
            let inside = (shares.cum_sum(-1) - shares).less(&top_p);
            floor = floor.maximum(&inside.select(&descending.negative(), &excluded).max(-1).negative());
        }
    }
    floor.less_equal(&z).select(&(&z + gumbel(&column(rows, |params| params.key), vocabulary)), &excluded)
}

/// [`crate::gumbel`] for every token of each row.
fn gumbel(keys: &Array, vocabulary: usize) -> Array {
    let start = Array::count_to(vocabulary) * index(TOKEN_STRIDE) + keys;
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
