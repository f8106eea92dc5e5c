//! Sampling tokens, and their logprobs.

use tailrace_mlx::{Array, Dtype, Element, fused};

use super::{
    arrays::{index, indices},
    nucleus,
};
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
    if rows.iter().all(is_random) {
        scores = noisy(&scores, rows);
    } else if rows.iter().any(is_random) {
        scores = column(rows, |params| u8::from(is_random(params))).select(&noisy(&scores, rows), &scores);
    }
    let tokens = fused([&scores.arg_max(-1), &logits.max(-1), &scores.max(-1)], |[token, best_logit, best_score]| {
        // A NaN spreads to the maximum, and fails either comparison.
        let are_numbers = best_logit.less(&best_logit.constant(f32::INFINITY));
        let any_allowed = best_score.constant(f32::NEG_INFINITY).less(best_score);
        are_numbers.and(&any_allowed).select(token, &index(NO_TOKEN))
    });
    tokens.reshape(&[rows.len()])
}

fn is_random(params: &SamplingParams<'_>) -> bool {
    params.temperature > 0.0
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
    let temperature = column(rows, |params| params.temperature);
    // How far each token is behind the best: a probability is proportional to `exp(-gap)`.
    let gaps =
        fused([logits, &logits.max(-1), &temperature], |[logits, best, temperature]| (best - logits) / temperature);
    let mut widest = column(rows, |params| -params.min_p.ln());
    if let Some(of_ranks) = widest_ranked_gap(logits, &gaps, rows) {
        widest = widest.minimum(&of_ranks);
    }
    let tokens = Array::count_to(logits.dim(1));
    if let Some(top_p) = top_p_of(rows, |params| top_k(params, logits).is_none()) {
        widest = widest.minimum(&nucleus::widest_gap(&gaps, &top_p, &tokens));
    }
    fused([&gaps, &widest, &column(rows, |params| params.key), &tokens], |[gaps, widest, keys, tokens]| {
        gaps.less_equal(widest).select(&(gumbel(keys, tokens) - gaps), &gaps.constant(f32::NEG_INFINITY))
    })
}

/// `None` if it keeps every token, or the row is greedy.
fn top_k(params: &SamplingParams<'_>, logits: &Array) -> Option<usize> {
    Some(params.top_k).filter(|count| is_random(params) && (1..logits.dim(1)).contains(count))
}

/// `[rows, 1]`, if any chosen row has a top-p. Rounding could take a sum of shares past one, so the others get no bound.
fn top_p_of(rows: &[SamplingParams<'_>], is_chosen: impl Fn(&SamplingParams<'_>) -> bool) -> Option<Array> {
    let has = |params: &SamplingParams<'_>| is_random(params) && params.top_p < 1.0 && is_chosen(params);
    let bound =
        |params: &SamplingParams<'_>| if has(params) { params.top_p.max(f32::MIN_POSITIVE) } else { f32::INFINITY };
    rows.iter().any(has).then(|| column(rows, bound))
}

/// `[rows, 1]`: the widest gap that top-k and then top-p keep, if any row has a top-k.
fn widest_ranked_gap(logits: &Array, gaps: &Array, rows: &[SamplingParams<'_>]) -> Option<Array> {
    let ranks = |params: &SamplingParams<'_>| top_k(params, logits);
    // Rounded up, since MLX keeps a trace of each fused function for every shape.
    let most = rows.iter().filter_map(ranks).max()?.next_power_of_two();
    let sorted = shortlist(logits, most).map_or(gaps.clone(), |tokens| gaps.take_along(&tokens, -1)).sort(-1);
    let mut widest = sorted.take_along(&column(rows, |params| ranks(params).map_or(0, |k| k as u32 - 1)), -1);
    if let Some(top_p) = top_p_of(rows, |params| ranks(params).is_some()) {
        // Over the whole row, since top-k keeps every token that ties with its last.
        let kept = fused([gaps, &widest], |[gaps, widest]| {
            gaps.less_equal(widest).select(&gaps.negative().exp(), &gaps.constant(0.0))
        });
        let weights = fused([&sorted], |[gaps]| gaps.negative().exp());
        let inputs = [&sorted, &weights, &weights.cum_sum(-1), &top_p, &kept.sum(-1)];
        let inside = fused(inputs, |[gaps, weights, sums, top_p, total]| {
            (sums - weights).less(&(top_p * total)).select(gaps, &gaps.constant(0.0))
        });
        widest = widest.minimum(&inside.max(-1));
    }
    if rows.iter().any(|params| is_random(params) && ranks(params).is_none()) {
        widest = widest.maximum(&column(rows, |params| ranks(params).map_or(f32::INFINITY, |_| 0.0)));
    }
    Some(widest)
}

/// A few of each row's columns, among which are its `count` largest. None if that would be most of them.
///
/// On a GPU, MLX sorts a whole row even to partition it. But the largest lie in the `count` groups with the largest
/// maxima, so the top 32 of 151,936 take sorts of 2,374 and 2,048.
fn shortlist(scores: &Array, count: usize) -> Option<Array> {
    let rows = scores.dim(0);
    let size = Some(1 << (scores.dim(1) / count).max(1).isqrt().ilog2()).filter(|&size| size > 1)?;
    let groups = scores.dim(1) / size;
    let grouped = scores.slice(1, 0..groups * size).reshape(&[rows, groups, size]);
    let best = grouped.max(-1).reshape(&[rows, groups]).arg_top(count).reshape(&[rows, count, 1]);
    let columns = fused([&best, &index(size as u32), &indices(0..size)], |[group, size, at]| group * size + at);
    let columns = columns.reshape(&[rows, count * size]);
    let rest = groups * size..scores.dim(1);
    if rest.is_empty() {
        return Some(columns);
    }
    let ungrouped = indices((0..rows).flat_map(|_| rest.clone())).reshape(&[rows, rest.len()]);
    Some(Array::concatenate(&[columns, ungrouped], 1))
}

/// [`crate::gumbel`], elementwise.
fn gumbel(keys: &Array, tokens: &Array) -> Array {
    let start = tokens * index(TOKEN_STRIDE) + keys;
    let hash = HASH_ROUNDS
        .iter()
        .fold(start, |h, &(shift, multiplier)| h.xor(&h.shift_right(&index(shift))) * index(multiplier));
    let whole = hash.shift_right(&index(9)).cast(Dtype::F32);
    // Seven digits hold this divisor, but not its reciprocal.
    ((whole.constant(0.5) + &whole) / whole.constant((1 << 23) as f32)).log().negative().log().negative()
}

pub fn logprobs(logits: &Array, targets: &Array, top: usize) -> Array {
    let logprobs = logits - logits.log_sum_exp(-1);
    let targets = targets.minimum(&index(logits.dim(1) as u32 - 1)).reshape(&[logits.dim(0), 1]);
    let mut columns = vec![logprobs.take_along(&targets, -1)];
    if top > 0 {
        let among = |tokens: Array| tokens.take_along(&logprobs.take_along(&tokens, -1).arg_top(top), -1);
        let unordered = shortlist(&logprobs, top).map_or_else(|| logprobs.arg_top(top), among);
        let tokens = unordered.take_along(&logprobs.take_along(&unordered, -1).negative().arg_sort(-1), -1);
        columns.extend([logprobs.take_along(&tokens, -1), tokens.cast(Dtype::F32)]);
    }
    Array::concatenate(&columns, -1)
}
