//! Sparse attention, as dense attention under the indexer's mask, one sequence at a time.

use tailrace_mlx::{Array, Dtype, Mask};
use tailrace_types::BLOCK_SIZE;

use super::{
    activations::sigmoid_gated,
    arrays::indices,
    attention::attend_in_blocks,
    dense::{flat, heads_first, normalize},
    entries::Source,
    rope::rotate,
};
use crate::{Attention, Batch, HiddenStates, Indexer, Norm, Projections, Storage};

pub fn attend_selected(
    inputs: Projections<'_>,
    spec: &Attention,
    index_queries: &HiddenStates,
    indexer: &Indexer,
    batch: &mut Batch<'_>,
    layer: usize,
) -> Array {
    let mut outputs = Vec::new();
    for sequence in &batch.sequences {
        let prepared = |x: &HiddenStates, dim: usize, norm: Option<&Norm>| {
            let shape = [1, x.width() / dim, sequence.rows.len(), dim];
            let x = heads_first(&x.to_array().slice(0, sequence.rows.clone()), shape);
            let x = norm.map_or(x.clone(), |norm| normalize(&x, norm));
            rotate(&x, &indexer.rope, &batch.positions[sequence.rows.clone()])
        };
        let starts = (0..sequence.end()).step_by(BLOCK_SIZE).zip(sequence.tables.full.iter());
        let runs = starts.map(|(entry, &block)| {
            let row = block as usize * BLOCK_SIZE;
            row..row + BLOCK_SIZE.min(sequence.end() - entry)
        });
        let runs = [runs.collect()];
        let read = |storage: &Storage, dim| Source::gathered(&runs, storage.arrays()[0]).read(storage, dim);

        let mask = if sequence.end() <= indexer.dense_length() {
            Mask::Causal { window: None }
        } else {
            let dim = indexer.key_norm.span;
            let entries = read(&batch.cache.kv(layer + 1).keys, dim + 2 * indexer.rope.pairs());
            let queries = prepared(index_queries, dim, Some(&indexer.query_norm));
            Mask::Allowed(allowed(&queries, &entries, indexer))
        };
        let cached = batch.cache.kv(layer);
        let keys = read(&cached.keys, spec.key_dim);
        let values = read(cached.values.as_ref().expect("sparse attention caches values"), spec.value_dim);
        let queries = prepared(inputs.queries, spec.key_dim, spec.query_norm.as_ref());
        outputs.push(flat(&attend_in_blocks(&queries, &keys, &values, spec.scale, &mask, None)));
    }
    let output = Array::concatenate(&outputs, 0);
    inputs.gate.map_or(output.clone(), |gate| sigmoid_gated(&output, &gate.to_array()))
}

/// `[tokens, entries]`, for queries `[1, heads, tokens, dim]` that belong to the last of the indexer's entries.
fn allowed(queries: &Array, entries: &Array, indexer: &Indexer) -> Array {
    let group = indexer.group;
    let length = entries.dim(2);
    let tokens = queries.dim(2);
    let keys = group_keys(entries, indexer);
    let groups = keys.dim(0);
    let by_head = queries.cast(Dtype::F32).matmul(&keys.transpose(&[1, 0]));
    let scores = by_head.maximum(&by_head.constant(0.0)).sum(1).reshape(&[tokens, groups]);

    let own = (length - tokens..length).collect::<Vec<_>>();
    let whole = indices(own.iter().map(|entry| (entry + 1) / group)).reshape(&[tokens, 1]);
    let scores = Array::count_to(groups).less(&whole).select(&scores, &scores.constant(-1.0));
    // The sort is stable, so the earlier of two equal groups wins.
    let best = scores.negative().arg_sort(1).slice(1, 0..indexer.top_k);
    let chosen = Array::zeros(&[tokens, groups + 1], Dtype::F32).put_along(&best, &scores.constant(1.0), 1);
    let group_of = indices((0..length).map(|entry| entry / group));
    let is_chosen = chosen.take(&group_of, 1).cast(Dtype::Bool);
    let is_causal = Array::count_to(length).less_equal(&indices(own).reshape(&[tokens, 1]));
    group_of.less(&whole).select(&is_chosen, &is_causal)
}

/// f32 `[groups, dim]`.
fn group_keys(entries: &Array, indexer: &Indexer) -> Array {
    let dim = indexer.key_norm.span;
    let pairs = indexer.rope.pairs();
    let groups = entries.dim(2) / indexer.group;
    let grouped = entries.slice(2, 0..groups * indexer.group).cast(Dtype::F32);
    let [keys, turns] = grouped.reshape(&[groups, indexer.group, entries.dim(3)]).split(2, [dim, 2 * pairs]);
    let means = keys.sum(1).scaled((indexer.group as f32).recip());
    let [x, y, rest] = normalize(&means, &indexer.key_norm).split(2, [pairs, pairs, dim - 2 * pairs]);
    let [cos, sin] = turns.slice(1, 0..1).split(2, [pairs; 2]);
    Array::concatenate(&[&x * &cos - &y * &sin, x * sin + y * cos, rest], 2).reshape(&[groups, dim])
}
