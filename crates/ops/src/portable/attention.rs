//! Attention, one part of the batch at a time.

use tailrace_mlx::{Array, Mask};

use super::{
    activations::sigmoid_gated,
    dense::{flat, heads_first, normalize},
    entries::encoded,
    paging::{Paging, Pagings, entry_bytes, is_short},
    parts::{Part, parts},
    rope::rotate,
};
use crate::{Attention, Batch, HiddenStates, Norm, Projections, cache::KvLayer};

/// Where MLX has no fused kernel, the queries go in blocks whose scores take no more than this.
const MOST_SCORE_BYTES: usize = 128 << 20;
/// The scores before and after their mask and softmax.
pub const SCORES_WORKSPACE_BYTES: usize = 2 * MOST_SCORE_BYTES;

pub fn attend(
    inputs: Projections<'_>,
    spec: &Attention,
    batch: &mut Batch<'_>,
    layer: usize,
    pagings: &Pagings,
) -> Array {
    let layer = batch.cache.kv(layer);
    let clipped = |x: &HiddenStates| {
        let x = x.to_array();
        spec.clip.map_or(x.clone(), |limit| x.minimum(&x.constant(limit)).maximum(&x.constant(-limit)))
    };
    let queries = clipped(inputs.queries);
    let keys = clipped(inputs.keys);
    let values = inputs.values.map(clipped);
    let entry_bytes = entry_bytes(layer);
    let parts = parts(&batch.sequences, |sequence| is_short(sequence, spec, entry_bytes));
    let pagings: Vec<_> = parts.iter().map(|&part| pagings.get(part, spec, layer)).collect();
    let in_heads =
        |x: &Array, part: Part, heads| heads_first(&part.of(x), [part.count(), heads, part.time(), x.dim(1) / heads]);
    let prepared = |x: &Array, part: Part, heads, norm: &Option<Norm>| {
        let (before, after) = if spec.norm_after_rope { (None, norm.as_ref()) } else { (norm.as_ref(), None) };
        let x = norm_heads(in_heads(x, part, heads), before);
        norm_heads(spec.rope.as_ref().map_or(x.clone(), |rope| rotate(&x, rope, &batch.positions[part.rows()])), after)
    };

    // Every write comes before any read: an array that something reads cannot be updated in place.
    for (&part, paging) in parts.iter().zip(&pagings).filter(|_| !spec.is_written) {
        let keys = prepared(&keys, part, spec.kv_heads, &spec.key_norm);
        let values = values.as_ref().map(|values| in_heads(values, part, spec.kv_heads));
        for (storage, new) in [(&mut layer.keys, keys)].into_iter().chain(layer.values.as_mut().zip(values)) {
            let rows = encoded(&if part.count() > 1 { new.transpose(&[2, 1, 0, 3]) } else { new }, storage);
            storage
                .arrays_mut()
                .into_iter()
                .zip(rows.arrays())
                .for_each(|(array, rows)| paging.target.write(array, rows));
        }
    }
    let outputs = parts.iter().zip(&pagings).map(|(&part, paging)| {
        let queries = prepared(&queries, part, spec.heads, &spec.query_norm);
        flat(&attend_part(&scaled_by_position(queries, spec, &batch.positions[part.rows()]), spec, layer, paging))
    });
    let output = Array::concatenate(&outputs.collect::<Vec<_>>(), 0);
    inputs.gate.map_or(output.clone(), |gate| sigmoid_gated(&output, &gate.to_array()))
}

fn attend_part(queries: &Array, spec: &Attention, layer: &KvLayer, paging: &Paging) -> Array {
    let pieces = paging.sources.iter().map(|source| {
        let keys = source.read(&layer.keys, spec.key_dim);
        let values = layer.values.as_ref().map(|values| source.read(values, spec.value_dim));
        let values = values.unwrap_or_else(|| keys.slice(3, 0..spec.value_dim));
        (keys, values)
    });
    let (keys, values): (Vec<_>, Vec<_>) = pieces.unzip();
    let sinks = spec.sinks.as_ref().map(|sinks| sinks.cast(queries.dtype()));
    match (&keys[..], &values[..]) {
        ([keys], [values]) => attend_in_blocks(queries, keys, values, spec.scale, &paging.mask, sinks.as_ref()),
        _ => attend_to_pieces(queries, &keys, &values, spec, sinks),
    }
}

/// Which heads MLX fuses depends on the device and the chip, so the stock op's result is asked.
pub fn attend_in_blocks(
    queries: &Array,
    keys: &Array,
    values: &Array,
    scale: f32,
    mask: &Mask,
    sinks: Option<&Array>,
) -> Array {
    let whole = queries.attention(keys, values, scale, mask, sinks);
    let time = queries.dim(2);
    let block = (MOST_SCORE_BYTES / (queries.dim(1) * keys.dim(2) * queries.dtype().size())).max(1);
    if time <= block || whole.is_fused_attention() {
        return whole;
    }
    let outputs = (0..time).step_by(block).map(|start| {
        let own = start..time.min(start + block);
        let (mask, later_keys) = match mask {
            Mask::None => (Mask::None, 0),
            Mask::Causal { window } => (Mask::Causal { window: *window }, time - own.end),
            Mask::Allowed(allowed) => (Mask::Allowed(allowed.slice(0, own.clone())), 0),
        };
        let [keys, values] = [keys, values].map(|entries| entries.slice(2, 0..entries.dim(2) - later_keys));
        let output = queries.slice(2, own).attention(&keys, &values, scale, &mask, sinks);
        // Waited for, since MLX would allocate the scores of many blocks before it freed any.
        output.evaluated()
    });
    Array::concatenate(&outputs.collect::<Vec<_>>(), 2)
}

/// For one query. The stock op gives no log-sum-exp to merge pieces by, so one softmax goes over all their scores.
fn attend_to_pieces(
    queries: &Array,
    keys: &[Array],
    values: &[Array],
    spec: &Attention,
    sinks: Option<Array>,
) -> Array {
    let by_kv_head = |x: Array, width| x.reshape(&[1, spec.kv_heads, spec.heads / spec.kv_heads, width]);
    let queries = by_kv_head(queries.scaled(spec.scale), spec.key_dim);
    let scores = keys.iter().map(|keys| queries.matmul(&keys.transpose(&[0, 1, 3, 2])));
    let scores: Vec<_> = scores.chain(sinks.map(|sinks| by_kv_head(sinks, 1))).collect();
    let lengths: Vec<_> = scores.iter().map(|scores| scores.dim(3)).collect();
    let weights = Array::concatenate(&scores, 3).softmax(3).pieces(3, &lengths);
    let sums = weights.iter().zip(values).map(|(weights, values)| weights.matmul(values));
    sums.reduce(|a, b| a + b).expect("a query sees its own entry").reshape(&[1, spec.heads, 1, spec.value_dim])
}

fn norm_heads(x: Array, norm: Option<&Norm>) -> Array {
    let Some(norm) = norm else { return x };
    let [leading, rest] = x.split(3, [norm.span, x.dim(3) - norm.span]);
    let normed = if norm.weight.size() == norm.span {
        normalize(&leading, norm)
    } else {
        normalize(&leading.transpose(&[0, 2, 1, 3]), norm).transpose(&[0, 2, 1, 3])
    };
    if norm.span == x.dim(3) { normed } else { Array::concatenate(&[normed, rest], 3) }
}

fn scaled_by_position(queries: Array, spec: &Attention, positions: &[[i32; 3]]) -> Array {
    let Some(scaling) = spec.query_scaling else { return queries };
    let factors: Vec<f32> = positions.iter().map(|position| scaling.factor(position[0])).collect();
    if factors.iter().all(|&factor| factor == factors[0]) {
        return queries.scaled(factors[0]);
    }
    Array::from_slice(&factors, &[queries.dim(0), 1, queries.dim(2), 1]).cast(queries.dtype()) * queries
}
