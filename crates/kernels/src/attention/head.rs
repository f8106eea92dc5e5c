//! One KV head of one span: the unit that decode and prefill both work on.

use std::ops::Range;

use super::{
    entries::{runs, widen},
    spans::Span,
    spec::Attention,
};
use crate::{Matrix, Rows, simd::Vector};

/// Below every real score, yet finite, so that a query that has seen only masked keys gives zeros and not NaN.
pub(super) const NO_SCORE: f32 = f32::MIN;

/// One key head, and the query heads of a span's tokens that read it.
#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    pub spec: &'a Attention<'a>,
    pub index: usize,
    pub span: &'a Span<'a>,
    /// The head's rows of the whole pool.
    pub keys: Matrix<'a>,
    pub values: Matrix<'a>,
    /// Every token's prepared queries.
    pub queries: Rows<'a>,
}

impl Head<'_> {
    /// They run through heads and then tokens.
    #[inline(always)]
    pub fn query_count(&self) -> usize {
        self.span.tokens.len() * self.spec.group()
    }

    #[inline(always)]
    pub fn visible(&self, query: usize) -> Range<usize> {
        self.span.tokens[query / self.spec.group()].visible.clone()
    }

    /// The batch's token and the query head.
    #[inline(always)]
    pub fn locate(&self, query: usize) -> (usize, usize) {
        let group = self.spec.group();
        (self.span.tokens[query / group].row, self.index * group + query % group)
    }

    #[inline(always)]
    pub fn query(&self, query: usize) -> &[f32] {
        let (token, head) = self.locate(query);
        &self.queries.row(token)[head * self.spec.key_dim..][..self.spec.key_dim]
    }

    /// Writes the first `dim` values of some entries of the keys or the values as f32, `stride` apart.
    #[inline(always)]
    pub fn widen<V: Vector>(&self, matrix: &Matrix, entries: Range<usize>, dim: usize, out: &mut [f32], stride: usize) {
        for (before, rows) in runs(self.span.table, entries) {
            widen::<V>(matrix, rows, dim, &mut out[before * stride..], stride);
        }
    }
}
