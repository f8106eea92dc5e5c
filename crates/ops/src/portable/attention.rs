//! Attention over each sequence's own cache, and rotary positions.

use std::ops::Range;

use tailrace_mlx::{Array, Dtype, Mask};

use super::{
    arrays::indices,
    dense::{flat, heads_first, normalize},
};
use crate::{Attention, Batch, HiddenStates, KvCopy, Norm, Projections, Rope};

pub fn attend(inputs: Projections<'_>, spec: &Attention, batch: &mut Batch<'_>, layer: usize) -> Array {
    let count = batch.token_count();
    let clipped = |x: &HiddenStates| {
        let x = x.to_array();
        spec.clip.map_or(x.clone(), |limit| x.minimum(&x.constant(limit)).maximum(&x.constant(-limit)))
    };
    let (norms_before, norms_after) = match [spec.query_norm.as_ref(), spec.key_norm.as_ref()] {
        norms if spec.norm_after_rope => ([None, None], norms),
        norms => (norms, [None, None]),
    };
    let queries = norm_heads(heads_first(&clipped(inputs.queries), count, spec.heads, spec.key_dim), norms_before[0]);
    let keys = norm_heads(heads_first(&clipped(inputs.keys), count, spec.kv_heads, spec.key_dim), norms_before[1]);
    let values = inputs.values.map(|values| heads_first(&clipped(values), count, spec.kv_heads, spec.value_dim));

    let mut outputs = Vec::new();
    for sequence in &mut batch.sequences {
        let rows = sequence.rows.clone();
        let kv_len = sequence.kv_len;
        let positions = &batch.positions[rows.clone()];
        let rotated_and_normed = |x: &Array, norm| {
            let x = x.slice(2, rows.clone());
            norm_heads(spec.rope.as_ref().map_or(x.clone(), |rope| rotate(&x, rope, positions, rope.scale)), norm)
        };
        let first_visible = spec.visible(kv_len, kv_len + rows.len()).start;
        let append = |cache: &mut Array, new: Array| {
            *cache = cache.with_slice(2, kv_len, &new);
            cache.slice(2, first_visible..kv_len + rows.len())
        };
        let (key_cache, value_cache) = sequence.layers[layer].arrays_mut();
        let visible_keys = append(key_cache, rotated_and_normed(&keys, norms_after[1]));
        let visible_values = match value_cache.zip(values.as_ref()) {
            Some((cache, values)) => append(cache, values.slice(2, rows.clone())),
            None => visible_keys.slice(3, 0..spec.value_dim),
        };
        let queries = scaled_by_position(rotated_and_normed(&queries, norms_after[0]), spec, positions);
        let mask = match (spec.causal, spec.window) {
            _ if rows.len() == 1 => Mask::None,
            (true, window) => Mask::Causal { window },
            (false, None) => Mask::None,
            (false, Some(_)) => Mask::Allowed(window_mask(spec, kv_len..kv_len + rows.len(), first_visible)),
        };
        outputs.push(queries.attention(&visible_keys, &visible_values, spec.scale, &mask));
    }
    let output = flat(&Array::concatenate(&outputs, 2));
    inputs.gate.map_or(output.clone(), |gate| output * gate.to_array().sigmoid())
}

/// `[queries, keys]` for the queries at these entries, and the keys from `first_key` on. The stock op has no two-sided
/// window.
fn window_mask(spec: &Attention, queries: Range<usize>, first_key: usize) -> Array {
    let len = queries.end;
    let bound = |of: fn(Range<usize>) -> usize| {
        indices(queries.clone().map(|own| of(spec.visible(own, len)))).reshape(&[queries.len(), 1])
    };
    let keys = indices(first_key..len);
    bound(|visible| visible.start).less_equal(&keys).and(&keys.less(&bound(|visible| visible.end)))
}

pub fn copy_kv(source: &Array, kv_copy: &KvCopy<'_>) -> Array {
    let mut tail = source.slice(2, kv_copy.tail.clone());
    if let Some((rope, shift)) = kv_copy.rope_shift.filter(|_| !kv_copy.tail.is_empty()) {
        tail = rotate_part(&tail, rope, 1.0, |x| rotate_freely(x, rope, &[[shift; 3]]));
    }
    let room = kv_copy.capacity - kv_copy.head - kv_copy.tail.len();
    let room = Array::zeros(&[1, source.dim(1), room, source.dim(3)], source.dtype());
    Array::concatenate(&[source.slice(2, 0..kv_copy.head), tail, room], 2)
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
    Array::from_slice(&factors, &[factors.len(), 1]).cast(queries.dtype()) * queries
}

fn rotate(x: &Array, rope: &Rope, positions: &[[i32; 3]], scale: f32) -> Array {
    let first = positions[0][0];
    if !positions.iter().zip(first..).all(|(position, expected)| *position == [expected; 3]) {
        return rotate_part(x, rope, scale, |x| rotate_freely(x, rope, positions));
    }
    let periods = rope.periods.get_or_init(|| rope.frequencies.constant(1.0) / &rope.frequencies);
    if rope.first == 0 && scale == 1.0 {
        return x.rope(periods, rope.interleaved, first);
    }
    rotate_part(x, rope, scale, |x| x.rope(periods, rope.interleaved, first))
}

/// Applies `rotation` and `scale` to the dimensions that rotate.
fn rotate_part(x: &Array, rope: &Rope, scale: f32, rotation: impl Fn(&Array) -> Array) -> Array {
    let end = rope.first + 2 * rope.pairs();
    let rotated = rotation(&x.slice(3, rope.first..end)).scaled(scale);
    let parts = [x.slice(3, 0..rope.first), rotated, x.slice(3, end..x.dim(3))];
    Array::concatenate(&parts.into_iter().filter(|part| part.dim(3) > 0).collect::<Vec<_>>(), 3)
}

/// For positions that the stock op cannot express: one for each token, or one for all.
fn rotate_freely(x: &Array, rope: &Rope, positions: &[[i32; 3]]) -> Array {
    let count = positions.len();
    let pairs = rope.pairs();
    let positions = Array::from_slice(positions.as_flattened(), &[count, 3]).cast(Dtype::F32);
    let angles = positions.take(&rope.axes, 1) * &rope.frequencies;
    let (axis, [rows, columns], angle_shape) =
        if rope.interleaved { (-1, [pairs, 2], [count, pairs, 1]) } else { (-2, [2, pairs], [count, 1, pairs]) };
    let angles = angles.reshape(&angle_shape);
    let cos = angles.cos();
    let sin = angles.sin();
    let paired = x.reshape(&[x.dim(1), x.dim(2), rows, columns]);
    let real = paired.slice(axis, 0..1);
    let imaginary = paired.slice(axis, 1..2);
    let rotated = [&real * &cos - &imaginary * &sin, real * sin + imaginary * cos];
    Array::concatenate(&rotated, axis).reshape(&x.shape()).cast(x.dtype())
}
