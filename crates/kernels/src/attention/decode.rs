//! One new token. Each key and value is read once, for all the query heads that share it.
//!
//! A long history is cut into spans so that threads can share it. A span's *partial* result has, for each query, the
//! weighted sum of values, then the largest score, then the sum of the weights relative to that score.

use std::{array::from_fn, ops::Range};

use super::{
    head::{Head, NO_SCORE},
    spec::Attention,
};
use crate::{
    Floats,
    floats::{Element, with_slice},
    linear::dot_rows,
    matrix::Values,
    rows::pieces,
    scratch::Scratch,
    simd::{Ahead, LANES, Vector, math},
};

/// Values that are held in the first-level cache while tiles pass over them.
const BLOCK_ENTRIES: usize = 48;
const SHORTEST_SPAN: usize = 512;
const MOST_SPANS: usize = 32;
/// Dimensions and queries in a register tile of the weighted sum.
const TILE_DIMS: usize = 2 * LANES;
const TILE_QUERIES: usize = 4;

pub(super) fn spans(head: &Head) -> impl Iterator<Item = Range<usize>> + use<> {
    let visible = head.visible(0);
    let count = visible.len().div_ceil(SHORTEST_SPAN).min(MOST_SPANS);
    pieces(visible.clone(), visible.len().div_ceil(count).next_multiple_of(LANES))
}

pub(super) fn partial_len(spec: &Attention) -> usize {
    spec.group() * (spec.value_dim + 2)
}

#[inline(always)]
pub(super) fn attend<V: Vector>(head: &Head, entries: Range<usize>, partial: &mut [f32]) {
    let group = head.spec.group();
    let dim = head.spec.value_dim;
    let words = head.spec.key_dim.next_multiple_of(LANES);
    let mut queries = Scratch::zeroed(group * words);
    let mut scores = Scratch::new(group * entries.len());
    for (query, padded) in queries.chunks_mut(words).enumerate() {
        padded[..head.spec.key_dim].copy_from_slice(head.query(query));
    }
    dot_rows::<V>(&head.keys, entries.clone(), &queries, &mut scores);
    for (scores, partial) in scores.chunks_mut(entries.len()).zip(partial.chunks_mut(dim + 2)) {
        partial.fill(0.0);
        partial[dim] = math::largest::<V>(scores);
        partial[dim + 1] = math::exp_below::<V>(scores, partial[dim]);
    }
    add_values::<V>(head, entries, &scores, partial);
}

#[inline(always)]
fn add_values<V: Vector>(head: &Head, entries: Range<usize>, weights: &[f32], partial: &mut [f32]) {
    let dim = head.spec.value_dim;
    let stride = head.values.cols;
    let count = entries.len();
    let (Values::Dense(values), true) = (head.values.values, dim.is_multiple_of(TILE_DIMS)) else {
        let mut value = Scratch::new(dim);
        for (index, entry) in entries.enumerate() {
            head.values.widen::<V>(entry..entry + 1, 0..dim, &mut value, dim);
            for (weights, partial) in weights.chunks(count).zip(partial.chunks_mut(dim + 2)) {
                math::add_scaled(partial, weights[index], &value);
            }
        }
        return;
    };
    for block in pieces(0..count, BLOCK_ENTRIES) {
        let values = values.slice((entries.start + block.start) * stride..(entries.start + block.end) * stride);
        for (all, partial) in weights.chunks(TILE_QUERIES * count).zip(partial.chunks_mut(TILE_QUERIES * (dim + 2))) {
            let weights = |query: usize| &all[query * count..][block.clone()];
            with_slice!(Floats, values, values => match all.len() / count {
                1 => add_tiles::<V, _, 1>(values, stride, from_fn(weights), partial),
                2 => add_tiles::<V, _, 2>(values, stride, from_fn(weights), partial),
                3 => add_tiles::<V, _, 3>(values, stride, from_fn(weights), partial),
                _ => add_tiles::<V, _, 4>(values, stride, from_fn(weights), partial),
            });
        }
    }
}

#[inline(always)]
fn add_tiles<V: Vector, E: Element, const QUERIES: usize>(
    values: &[E],
    stride: usize,
    weights: [&[f32]; QUERIES],
    partial: &mut [f32],
) {
    V::enter(
        #[inline(always)]
        move || {
            let width = partial.len() / QUERIES;
            let count = values.len() / stride;
            assert!(width - 2 <= stride && weights.iter().all(|weights| weights.len() == count));
            let mut ahead = Ahead::new(values.as_ptr_range().end, size_of::<[E; TILE_DIMS]>(), 1);
            for dim in (0..(width - 2) / TILE_DIMS).map(|tile| tile * TILE_DIMS) {
                let mut sums = [[V::zero(); 2]; QUERIES];
                for entry in 0..count {
                    ahead.step();
                    // SAFETY: by the assertion, the tile lies inside the entry and each query has a weight for it.
                    unsafe {
                        let start = values.as_ptr().add(entry * stride + dim);
                        let value: [V; 2] = [E::load(start), E::load(start.add(LANES))];
                        for (sums, weights) in sums.iter_mut().zip(&weights) {
                            let weight = V::splat(*weights.get_unchecked(entry));
                            *sums = [value[0].mul_add(weight, sums[0]), value[1].mul_add(weight, sums[1])];
                        }
                    }
                }
                for (query, sums) in sums.iter().enumerate() {
                    for (half, &sum) in sums.iter().enumerate() {
                        let out = &mut partial[query * width + dim + half * LANES..];
                        (sum + V::read(out)).write(out);
                    }
                }
            }
        },
    );
}

/// Joins the partial results of one head's spans.
#[inline(always)]
pub(super) fn merge(spec: &Attention, partials: &[f32], out: &mut [f32]) {
    let dim = spec.value_dim;
    for (query, out) in out.chunks_mut(dim).enumerate() {
        let spans = partials.chunks(partial_len(spec)).map(|partial| &partial[query * (dim + 2)..][..dim + 2]);
        let peak = spans.clone().map(|span| span[dim]).fold(NO_SCORE, f32::max);
        let mut total = 0.0;
        out.fill(0.0);
        for span in spans {
            let share = (span[dim] - peak).exp();
            math::add_scaled(out, share, span);
            total += share * span[dim + 1];
        }
        math::scale(out, total.recip());
    }
}
