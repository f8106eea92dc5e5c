//! Sparse attention, in which an indexer chooses the entries that each query sees.
//!
//! The indexer has a layer of the KV cache to itself, just after the attention's. An entry there is a token's raw key,
//! and then `(1, 0)` in each rotary pair, which RoPE turns into that token's cosines and sines. So groups are pooled
//! from whatever entries there are, and prefix sharing, drafts and trimming need nothing of their own.

use std::{cell::OnceCell, rc::Rc};

use tailrace_mlx::Array;

use crate::{
    Attention, Batch, HiddenStates, ImageMask, LayerCacheSpec, Norm, Ops, Projections, Rope, backend::Backend,
    checked::expect_norm,
};

/// A group's key is the mean of its entries' keys, normed, and rotated to the place of the first. Its score is the sum
/// over the query's heads of `max(0, query · key)`. A query sees the `top_k` best of the whole groups up to its own
/// entry, and the entries after the last of those groups.
#[derive(Debug, Clone)]
pub struct Indexer {
    /// Entries in a group.
    pub group: usize,
    pub top_k: usize,
    /// Each spans a head.
    pub query_norm: Norm,
    pub key_norm: Norm,
    /// Over the leading dimensions of a head, with its pairs in two halves.
    pub(crate) rope: Rc<Rope>,
    /// Writes its entries.
    writer: Attention,
}

impl Indexer {
    /// For an attention with plain causal masking, whose RoPE it shares.
    pub fn new(attention: &Attention, [query_norm, key_norm]: [Norm; 2], group: usize, top_k: usize) -> Self {
        let rope = attention.rope.clone().expect("an indexer rotates as its attention does");
        let dim = key_norm.span;
        let is_usual =
            rope.first == 0 && !rope.interleaved && rope.short_frequencies.is_none() && 2 * rope.pairs() <= dim;
        assert!(is_usual && query_norm.span == dim && group > 0 && top_k > 0, "an indexer cannot use {rope:?}");
        let after_key = Rope {
            frequencies: rope.frequencies.clone(),
            short_frequencies: None,
            axes: rope.axes.clone(),
            first: dim,
            periods: OnceCell::new(),
            ..*rope
        };
        let writer = Attention {
            heads: 1,
            kv_heads: 1,
            key_dim: dim + 2 * rope.pairs(),
            value_dim: dim,
            latent: true,
            query_norm: None,
            key_norm: None,
            rope: Some(Rc::new(after_key)),
            ..attention.clone()
        };
        Self { group, top_k, query_norm, key_norm, rope, writer }
    }

    pub fn cache_spec(&self) -> LayerCacheSpec {
        LayerCacheSpec::of(&self.writer)
    }

    /// Up to this many entries, a query sees them all.
    pub fn dense_length(&self) -> usize {
        (self.top_k + 1) * self.group - 1
    }

    pub(crate) fn sees_all(&self, batch: &Batch<'_>) -> bool {
        batch.sequences.iter().all(|sequence| sequence.end() <= self.dense_length())
    }

    /// `attend_sparse` for a form that writes both layers' entries with its `attend`. If any query must choose,
    /// `attend_selected` is then given the indexer's queries.
    pub(crate) fn attend_with(
        &self,
        backend: &dyn Backend,
        inputs: Projections<'_>,
        spec: &Attention,
        index: &HiddenStates,
        (batch, layer): (&mut Batch<'_>, usize),
        attend_selected: impl FnOnce(&HiddenStates, &mut Batch<'_>) -> HiddenStates,
    ) -> HiddenStates {
        // With a window of one, `attend` does little else.
        let write_only = |spec: &Attention| Attention { window: Some(1), ..spec.clone() };
        let dim = self.key_norm.span;
        let [queries, keys] = index.split([index.width() - dim, dim]);
        let pairs = self.rope.pairs();
        let unrotated = [vec![1f32; pairs], vec![0.0; pairs]].concat().repeat(keys.count());
        let unrotated = Array::from_slice(&unrotated, &[keys.count(), 2 * pairs]).cast(keys.dtype());
        let keys = &HiddenStates::new(Array::concatenate(&[keys.to_array(), unrotated], 1));
        let entries = Projections { queries: keys, keys, values: None, gate: None };
        backend.attend(entries, &write_only(&self.writer), batch, layer + 1);
        if self.sees_all(batch) {
            return backend.attend(inputs, spec, batch, layer);
        }
        backend.attend(inputs, &write_only(spec), batch, layer);
        attend_selected(&queries, batch)
    }
}

impl Ops {
    /// As `attend`, over the entries that the indexer chooses. `index` has its queries and then its one key.
    pub fn attend_sparse(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        index: &HiddenStates,
        indexer: &Indexer,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let is_plain = spec.causal && spec.window.is_none() && !spec.latent && !spec.norm_after_rope;
        let has_extras = spec.clip.is_some() || spec.sinks.is_some() || spec.query_scaling.is_some();
        assert!(is_plain && !has_extras && spec.images == ImageMask::Causal, "attend_sparse: cannot take {spec:?}");
        self.expect_attention(inputs, spec, batch, layer);
        let dim = indexer.key_norm.span;
        self.expect("attend_sparse", index, batch.token_count(), index.width().next_multiple_of(dim).max(2 * dim));
        for norm in [&indexer.query_norm, &indexer.key_norm] {
            expect_norm("attend_sparse", norm, dim);
        }
        batch.cache.expect_attention(layer + 1, &indexer.writer);
        let all = [Some(inputs.queries), Some(inputs.keys), inputs.values, inputs.gate, Some(index)];
        self.run("attend_sparse", &all, || self.backend.attend_sparse(inputs, spec, index, indexer, batch, layer))
    }
}
