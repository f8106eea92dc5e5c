//! Joining the results of a token's spans by log-sum-exp.
//!
//! A span's *partial* result has, for each query, the weighted sum of values, then the largest score, then the sum of
//! the weights relative to that score. A span's partials lie KV head after KV head, each in the order of its queries.

use super::{head::NO_SCORE, spans::Span, spec::Attention};
use crate::{
    Cpu,
    simd::{math, vectorised},
};

/// The floats in one query's partial result.
pub(super) fn partial_len(spec: &Attention) -> usize {
    spec.value_dim + 2
}

impl Cpu {
    /// Writes the rows of `out` of the tokens that are in `spans`.
    pub(super) fn merge(&self, spec: &Attention, spans: &[Span], partials: &[f32], out: &mut [f32]) {
        let dim = spec.value_dim;
        let group = spec.group();
        // For each token and each of its spans: where its first partial is, and how far on the next KV head's is.
        let mut places = vec![Vec::new(); out.len() / (spec.heads * dim)];
        let mut first = 0;
        for span in spans {
            for (index, token) in span.tokens.iter().enumerate() {
                places[token.row].push((first + index * group, span.tokens.len() * group));
            }
            first += span.tokens.len() * spec.heads;
        }
        self.for_rows(out, spec.heads * dim, &|token, out| {
            if places[token].is_empty() {
                return;
            }
            vectorised!(self.isa, V => {
                for (head, out) in out.chunks_mut(dim).enumerate() {
                    let indices = places[token].iter().map(|(first, stride)| first + head / group * stride + head % group);
                    join(spec, head, indices.map(|index| &partials[index * partial_len(spec)..][..partial_len(spec)]), out);
                }
            });
        });
    }
}

#[inline(always)]
fn join<'a>(spec: &Attention, head: usize, partials: impl Iterator<Item = &'a [f32]> + Clone, out: &mut [f32]) {
    let dim = out.len();
    let peak = partials.clone().map(|partial| partial[dim]).fold(NO_SCORE, f32::max);
    let mut total = spec.sink_weight(head, peak);
    out.fill(0.0);
    for partial in partials {
        let share = (partial[dim] - peak).exp();
        math::add_scaled(out, share, partial);
        total += share * partial[dim + 1];
    }
    math::scale(out, total.recip());
}
