//! What attention is asked to compute, and the preparation of a token's queries and keys.

use std::ops::Range;

use tailrace_types::BlockId;

use super::{entries::Entries, rope::Rope};
use crate::{
    Norm, Rows,
    simd::{Vector, math},
};

/// In order: clip, norm and rotate, write keys and values into the KV cache, attend, gate.
#[derive(Debug, Clone, Copy)]
pub struct Attention<'a> {
    pub heads: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub causal: bool,
    /// A query sees only the entries that are less than this far from its own, on either side.
    pub window: Option<usize>,
    /// The window is the query's own chunk of that many entries.
    pub chunked: bool,
    /// For each head, a score that joins the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
    pub clip: Option<f32>,
    /// Over the first `span` dimensions of each head.
    pub query_norm: Option<Norm<'a>>,
    pub key_norm: Option<Norm<'a>>,
    pub norm_after_rope: bool,
    pub rope: Option<Rope<'a>>,
}

/// What attention takes of each token.
#[derive(Debug, Clone, Copy)]
pub struct Projections<'a> {
    pub queries: Rows<'a>,
    pub keys: Rows<'a>,
    /// Without them, a value is the start of its key.
    pub values: Option<Rows<'a>>,
    /// The output is multiplied by its sigmoid.
    pub gate: Option<Rows<'a>>,
    pub positions: &'a [[i32; 3]],
    /// Multiplies the token's scores.
    pub scales: &'a [f32],
}

/// One layer's blocks.
#[derive(Debug)]
pub struct Cache<'a> {
    pub keys: Entries<'a>,
    pub values: Option<Entries<'a>>,
}

#[derive(Debug, Clone)]
pub struct Sequence<'a> {
    /// Its tokens among the batch's.
    pub tokens: Range<usize>,
    /// Entries before these tokens.
    pub kv_len: usize,
    /// Blocks that none of its tokens sees are never looked at.
    pub table: &'a [BlockId],
    /// Ranges of entries whose queries also see the later entries of their range.
    pub bidirectional: &'a [Range<usize>],
    /// And the earlier ones, even beyond the window.
    pub outreaches_window: bool,
}

#[inline(always)]
pub(super) fn clip(values: &mut [f32], limit: Option<f32>) {
    if let Some(limit) = limit {
        values.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
    }
}

impl Attention<'_> {
    /// Query heads for each key head.
    #[inline(always)]
    pub(super) fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The entries that one of the sequence's new tokens sees.
    pub(super) fn visible(&self, sequence: &Sequence, token: usize) -> Range<usize> {
        let own = sequence.kv_len + token;
        let len = sequence.kv_len + sequence.tokens.len();
        let window = self.window.unwrap_or(len);
        let first = if self.chunked { own - own % window } else { (own + 1).saturating_sub(window) };
        let span = sequence.bidirectional.iter().find(|span| span.contains(&own));
        let first = span.filter(|_| sequence.outreaches_window).map_or(first, |span| first.min(span.start));
        first..if self.causal { span.map_or(own + 1, |span| span.end) } else { len.min(own.saturating_add(window)) }
    }

    /// What a head's sink adds to the sum of its weights, which are relative to the score `peak`.
    #[inline(always)]
    pub(super) fn sink_weight(&self, head: usize, peak: f32) -> f32 {
        self.sinks.map_or(0.0, |sinks| (sinks[head] - peak).exp())
    }

    /// Writes a token's queries, already scaled, and then its keys.
    #[inline(always)]
    pub(super) fn prepare<V: Vector>(&self, inputs: &Projections, token: usize, out: &mut [f32]) {
        let rotation = self.rope.as_ref().map(|rope| rope.rotation(inputs.positions[token], rope.scale));
        let (queries, keys) = out.split_at_mut(self.heads * self.key_dim);
        for (out, rows, norm) in [(&mut *queries, inputs.queries, self.query_norm), (keys, inputs.keys, self.key_norm)]
        {
            out.copy_from_slice(rows.row(token));
            clip(out, self.clip);
            for (index, head) in out.chunks_mut(self.key_dim).enumerate() {
                if let (Some(norm), false) = (norm, self.norm_after_rope) {
                    norm.apply_to_span::<V>(index, &mut head[..norm.span]);
                }
                if let Some(rotation) = &rotation {
                    rotation.apply(head);
                }
                if let (Some(norm), true) = (norm, self.norm_after_rope) {
                    norm.apply_to_span::<V>(index, &mut head[..norm.span]);
                }
            }
        }
        math::scale(queries, inputs.scales[token]);
    }
}
