//! One KV head of one sequence: the unit that decode and prefill both work on.

use std::ops::Range;

use super::spec::{Attention, Cache};
use crate::{Floats, Matrix, Rows};

/// Below every real score, yet finite, so that a query that has seen only masked keys gives zeros and not NaN.
pub(super) const NO_SCORE: f32 = f32::MIN;

/// One key head of one sequence, and the query heads that read it.
pub(super) struct Head<'a> {
    pub spec: &'a Attention<'a>,
    pub index: usize,
    pub tokens: Range<usize>,
    pub kv_len: usize,
    pub keys: Matrix<'a>,
    pub values: Matrix<'a>,
    /// Every token's prepared queries.
    pub queries: Rows<'a>,
}

impl Cache<'_> {
    pub(super) fn heads<'a>(&'a self, spec: &'a Attention, queries: Rows<'a>) -> impl Iterator<Item = Head<'a>> {
        let head = move |all: Floats<'a>, dim: usize, index: usize| {
            let start = index * (all.len() / spec.kv_heads);
            Matrix::dense(all.slice(start..start + (self.kv_len + self.tokens.len()) * dim), dim)
        };
        (0..spec.kv_heads).map(move |index| {
            let keys = head(self.keys.as_floats(), spec.key_dim, index);
            let values = self.values.as_ref().map_or(keys, |values| head(values.as_floats(), spec.value_dim, index));
            Head { spec, index, tokens: self.tokens.clone(), kv_len: self.kv_len, keys, values, queries }
        })
    }
}

impl Head<'_> {
    /// The entries that one of the sequence's new tokens sees.
    #[inline(always)]
    pub(super) fn visible(&self, token: usize) -> Range<usize> {
        let own = self.kv_len + token;
        let window = self.spec.window.unwrap_or(self.keys.rows);
        let end = if self.spec.causal { own + 1 } else { self.keys.rows.min(own.saturating_add(window)) };
        (own + 1).saturating_sub(window)..end
    }

    /// The batch's token and the query head of one of this head's queries, which run through heads and then tokens.
    #[inline(always)]
    pub(super) fn locate(&self, query: usize) -> (usize, usize) {
        let group = self.spec.group();
        (self.tokens.start + query / group, self.index * group + query % group)
    }

    #[inline(always)]
    pub(super) fn query(&self, query: usize) -> &[f32] {
        let (token, head) = self.locate(query);
        &self.queries.row(token)[head * self.spec.key_dim..][..self.spec.key_dim]
    }
}
