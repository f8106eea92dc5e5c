//! Sparse attention: an indexer scores groups of entries, and each query attends only to its best groups.

use std::ops::Range;

use super::{
    Attention, Cache, Entries, Projections, Rope, Sequence,
    entries::{row_of, widen},
};
use crate::{
    Cpu, Floats, Matrix, Norm, Rows,
    linear::dot_rows,
    rows::{RowsMut, pieces},
    scratch::Scratch,
    simd::{LANES, Vector, math, vectorised},
};

/// Groups that are scored at a time.
const SCORED_GROUPS: usize = 256;

/// Its cache holds each token's raw key, then the cosines and the sines of that token's rotation.
#[derive(Debug, Clone, Copy)]
pub struct Indexer<'a> {
    pub query_norm: Norm<'a>,
    pub key_norm: Norm<'a>,
    pub rope: Rope<'a>,
    /// Entries in a group, and how many groups a query takes.
    pub group: usize,
    pub top_k: usize,
}

/// The entries that one token attends to.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    groups: Vec<u32>,
    group: usize,
    /// Those after the last whole group.
    tail: Range<usize>,
}

impl Cpu {
    /// One selection for each token. The step's entries must have been written.
    pub fn select_entries(
        &self,
        indexer: &Indexer,
        queries: Rows,
        positions: &[[i32; 3]],
        entries: &Entries,
        sequences: &[Sequence],
    ) -> Vec<Selection> {
        let dim = indexer.key_norm.span;
        let entries = entries.matrix(indexer.entry_width());
        let mut selections: Vec<_> = (0..queries.count).map(|token| (token, Selection::default())).collect();
        for sequence in sequences {
            let mut keys = Scratch::new((sequence.kv_len + sequence.tokens.len()) / indexer.group * dim);
            self.for_rows(&mut keys, dim, &|group, key| {
                vectorised!(self.isa, V => indexer.pool::<V>(&entries, sequence, group, key));
            });
            let keys = Matrix::dense(Floats::F32(&keys), dim);
            self.for_each(&mut selections[sequence.tokens.clone()], 1, &|(token, selection)| {
                let seen = sequence.kv_len + *token - sequence.tokens.start + 1;
                let whole = seen / indexer.group;
                let mut groups: Vec<u32> = (0..whole as u32).collect();
                if whole > indexer.top_k {
                    let mut scores = Scratch::new(whole);
                    let query = queries.row(*token);
                    vectorised!(self.isa, V => indexer.score::<V>(query, positions[*token], &keys, &mut scores));
                    let best_first =
                        |a: &u32, b: &u32| scores[*b as usize].total_cmp(&scores[*a as usize]).then(a.cmp(b));
                    groups.select_nth_unstable_by(indexer.top_k, best_first);
                    groups = groups[..indexer.top_k].to_vec();
                    groups.sort_unstable();
                }
                *selection = Selection { groups, group: indexer.group, tail: whole * indexer.group..seen };
            });
        }
        selections.into_iter().map(|(_, selection)| selection).collect()
    }

    /// As [`Self::attend`] over each token's selection, but it writes no entries.
    pub fn attend_selected(
        &self,
        spec: &Attention,
        inputs: &Projections,
        cache: Cache,
        sequences: &[Sequence],
        selections: &[Selection],
        out: &mut [f32],
    ) {
        let keys = cache.keys.matrix(spec.key_dim);
        let values = cache.values.as_ref().expect("sparse attention caches values").matrix(spec.value_dim);
        let tables: Vec<_> = sequences.iter().flat_map(|it| it.tokens.clone().map(|_| it.table)).collect();
        let out = RowsMut::new(out, spec.heads * spec.value_dim);
        let heads = spec.group();
        self.pool.run(out.count * spec.kv_heads, &|task| {
            let token = task / spec.kv_heads;
            let kv_head = task % spec.kv_heads;
            let Selection { groups, group, tail } = &selections[token];
            let entries = groups.iter().flat_map(|&index| index as usize * group..(index as usize + 1) * group);
            let rows: Vec<usize> = entries.chain(tail.clone()).map(|entry| row_of(tables[token], entry)).collect();
            let columns = kv_head * heads * spec.value_dim..(kv_head + 1) * heads * spec.value_dim;
            // SAFETY: no other task has both this token and these heads.
            let out = unsafe { out.part(token, columns.clone()) };
            let mut prepared = Scratch::new((spec.heads + spec.kv_heads) * spec.key_dim);
            vectorised!(self.isa, V => {
                spec.prepare::<V>(inputs, token, &mut prepared);
                let queries = &prepared[kv_head * heads * spec.key_dim..][..heads * spec.key_dim];
                let own = [keys, values].map(|all| all.member(kv_head, spec.kv_heads));
                attend_rows::<V>(spec, queries, &own, &rows, out);
                if let Some(gate) = inputs.gate {
                    for (out, gate) in out.chunks_mut(LANES).zip(gate.row(token)[columns.clone()].chunks(LANES)) {
                        (V::read_some(out, 0.0) * math::sigmoid(V::read_some(gate, 0.0))).write_some(out);
                    }
                }
            });
        });
    }
}

/// The query heads of one key head, over some rows of its keys and values.
#[inline(always)]
fn attend_rows<V: Vector>(
    spec: &Attention,
    queries: &[f32],
    [keys, values]: &[Matrix; 2],
    rows: &[usize],
    out: &mut [f32],
) {
    let mut entry = Scratch::new(spec.key_dim.max(spec.value_dim));
    let mut weights = Scratch::new(spec.group() * rows.len());
    for (index, &row) in rows.iter().enumerate() {
        widen::<V>(keys, row..row + 1, spec.key_dim, &mut entry, spec.key_dim);
        for (head, query) in queries.chunks(spec.key_dim).enumerate() {
            weights[head * rows.len() + index] = math::dot::<V>(query, &entry);
        }
    }
    for weights in weights.chunks_mut(rows.len()) {
        let total = math::exp_below::<V>(weights, math::largest::<V>(weights));
        math::scale(weights, total.recip());
    }
    out.fill(0.0);
    for (index, &row) in rows.iter().enumerate() {
        widen::<V>(values, row..row + 1, spec.value_dim, &mut entry, spec.value_dim);
        for (head, out) in out.chunks_mut(spec.value_dim).enumerate() {
            math::add_scaled(out, weights[head * rows.len() + index], &entry);
        }
    }
}

impl Indexer<'_> {
    #[inline(always)]
    fn entry_width(&self) -> usize {
        self.key_norm.span + 2 * self.rope.frequencies.len()
    }

    /// A group's key: the mean of its entries' keys, normed, and rotated as its first entry was.
    #[inline(always)]
    fn pool<V: Vector>(&self, entries: &Matrix, sequence: &Sequence, group: usize, key: &mut [f32]) {
        let width = self.entry_width();
        let mut entry = Scratch::new(width);
        key.fill(0.0);
        for index in (group * self.group..(group + 1) * self.group).rev() {
            let row = row_of(sequence.table, index);
            widen::<V>(entries, row..row + 1, width, &mut entry, width);
            math::add_scaled(key, (self.group as f32).recip(), &entry);
        }
        self.key_norm.apply::<V>(key);
        let pairs = self.rope.frequencies.len();
        let (cosines, sines) = entry[key.len()..].split_at(pairs);
        let (xs, ys) = key.split_at_mut(pairs);
        for ((x, y), (cosine, sine)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines)) {
            (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
        }
    }

    /// For each of the first groups, the sum of the heads' scores that are above zero.
    #[inline(always)]
    fn score<V: Vector>(&self, query: &[f32], position: [i32; 3], keys: &Matrix, scores: &mut [f32]) {
        let padded = keys.cols.next_multiple_of(LANES);
        let heads = query.len() / keys.cols;
        let rotation = self.rope.rotation(position, self.rope.scale);
        let mut prepared = Scratch::zeroed(heads * padded);
        for (prepared, head) in prepared.chunks_mut(padded).zip(query.chunks(keys.cols)) {
            prepared[..keys.cols].copy_from_slice(head);
            self.query_norm.apply::<V>(&mut prepared[..keys.cols]);
            rotation.apply(prepared);
        }
        let mut by_head = Scratch::new(heads * SCORED_GROUPS);
        scores.fill(0.0);
        for groups in pieces(0..scores.len(), SCORED_GROUPS) {
            dot_rows::<V>(keys, groups.clone(), &prepared, &mut by_head, SCORED_GROUPS);
            for head in by_head.chunks(SCORED_GROUPS) {
                for (score, own) in scores[groups.clone()].iter_mut().zip(head) {
                    *score += own.max(0.0);
                }
            }
        }
    }
}
