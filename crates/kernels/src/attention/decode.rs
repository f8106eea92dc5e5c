//! A few queries that all see the same entries. Each key and value is read once, for all of them.

use std::array::from_fn;

use super::{
    entries::{runs, widen},
    head::Head,
};
use crate::{
    Floats, Matrix,
    floats::{Element, with_slice},
    linear::dot_rows,
    matrix::Values,
    rows::pieces,
    scratch::Scratch,
    simd::{Ahead, LANES, Vector, math},
};

/// Entries that are held in the first-level cache while tiles pass over them.
const HELD_ENTRIES: usize = 48;
/// Dimensions and queries in a register tile of the weighted sum.
const TILE_DIMS: usize = 2 * LANES;
const TILE_QUERIES: usize = 4;
/// With more queries than this from several tokens, a panel of them is faster.
const MOST_QUERIES: usize = 8;

pub(super) fn suits(head: &Head) -> bool {
    let span = head.span;
    span.tokens.len() == 1 || head.query_count() <= MOST_QUERIES && span.common_entries() == span.entries()
}

/// Writes each query's partial result.
#[inline(always)]
pub(super) fn attend<V: Vector>(head: &Head, partials: &mut [f32]) {
    let count = head.span.entries().len();
    let dim = head.spec.value_dim;
    let mut scores = Scratch::new(head.query_count() * count);
    score::<V>(head, &mut scores);
    for (scores, partial) in scores.chunks_mut(count).zip(partials.chunks_mut(dim + 2)) {
        partial.fill(0.0);
        partial[dim] = math::largest::<V>(scores);
        partial[dim + 1] = math::exp_below::<V>(scores, partial[dim]);
    }
    add_values::<V>(head, &scores, partials);
}

#[inline(always)]
fn score<V: Vector>(head: &Head, scores: &mut [f32]) {
    let entries = head.span.entries();
    let dim = head.spec.key_dim;
    let words = dim.next_multiple_of(LANES);
    let mut queries = Scratch::zeroed(head.query_count() * words);
    for (query, padded) in queries.chunks_mut(words).enumerate() {
        padded[..dim].copy_from_slice(head.query(query));
    }
    let is_dense = matches!(head.keys.values, Values::Dense(_));
    let mut widened = Scratch::new(HELD_ENTRIES * dim);
    for (before, run) in runs(head.span.table, entries.clone()) {
        for rows in pieces(run.clone(), if is_dense { run.len() } else { HELD_ENTRIES }) {
            let scores = &mut scores[before + rows.start - run.start..];
            let (keys, rows) = if is_dense {
                (head.keys, rows)
            } else {
                widen::<V>(&head.keys, rows.clone(), dim, &mut widened, dim);
                (Matrix::dense(Floats::F32(&widened), dim), 0..rows.len())
            };
            dot_rows::<V>(&keys, rows, &queries, scores, entries.len());
        }
    }
}

#[inline(always)]
fn add_values<V: Vector>(head: &Head, weights: &[f32], partials: &mut [f32]) {
    let entries = head.span.entries();
    let count = entries.len();
    let dim = head.spec.value_dim;
    let mut widened = Scratch::new(HELD_ENTRIES * dim);
    for (before, run) in runs(head.span.table, entries) {
        for rows in pieces(run.clone(), HELD_ENTRIES) {
            let held = before + rows.start - run.start..before + rows.end - run.start;
            let stride = head.values.cols;
            let (values, stride) = match head.values.values {
                Values::Dense(values) if dim.is_multiple_of(TILE_DIMS) => {
                    (values.slice(rows.start * stride..rows.end * stride), stride)
                }
                _ => {
                    widen::<V>(&head.values, rows.clone(), dim, &mut widened, dim);
                    (Floats::F32(&widened[..rows.len() * dim]), dim)
                }
            };
            if !dim.is_multiple_of(TILE_DIMS) {
                for (weights, partial) in weights.chunks(count).zip(partials.chunks_mut(dim + 2)) {
                    for (&weight, value) in weights[held.clone()].iter().zip(widened.chunks(dim)) {
                        math::add_scaled(partial, weight, value);
                    }
                }
                continue;
            }
            for (all, partial) in
                weights.chunks(TILE_QUERIES * count).zip(partials.chunks_mut(TILE_QUERIES * (dim + 2)))
            {
                let weights = |query: usize| &all[query * count..][held.clone()];
                with_slice!(Floats, values, values => match all.len() / count {
                    1 => add_tiles::<V, _, 1>(values, stride, from_fn(weights), partial),
                    2 => add_tiles::<V, _, 2>(values, stride, from_fn(weights), partial),
                    3 => add_tiles::<V, _, 3>(values, stride, from_fn(weights), partial),
                    _ => add_tiles::<V, _, 4>(values, stride, from_fn(weights), partial),
                });
            }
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
