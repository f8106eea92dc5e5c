//! Rotary positions, over `[batch, heads, time, dim]`.

use tailrace_mlx::{Array, Dtype};

use crate::Rope;

/// There is a position for each token of each sequence.
pub fn rotate(x: &Array, rope: &Rope, positions: &[[i32; 3]]) -> Array {
    let sequences = positions.chunks(x.dim(2));
    let is_text = |own: &[[i32; 3]]| own.iter().zip(own[0][0]..).all(|(position, expected)| *position == [expected; 3]);
    // A token that takes the short frequencies does not pass for text.
    if !sequences.clone().all(is_text) {
        return rotate_part(x, rope, rope.scale, |x| {
            rescaled(rotate_freely(x, rope, &frequencies(rope, positions), positions, x.dim(0)), rope, positions)
        });
    }
    let offsets: Vec<i32> = sequences.map(|own| own[0][0]).collect();
    let offsets = Array::from_slice(&offsets, &[offsets.len()][..usize::from(offsets.len() > 1)]);
    let periods = rope.periods.get_or_init(|| rope.frequencies.constant(1.0) / &rope.frequencies);
    if rope.first == 0 && rope.scale == 1.0 {
        return x.rope(periods, rope.interleaved, &offsets);
    }
    rotate_part(x, rope, rope.scale, |x| x.rope(periods, rope.interleaved, &offsets))
}

/// Rotates every token by the same distance on every axis, without scaling it again.
pub fn shift(x: &Array, rope: &Rope, distance: i32) -> Array {
    rotate_part(x, rope, 1.0, |x| rotate_freely(x, rope, &rope.frequencies, &[[distance; 3]], 1))
}

/// `[pairs]`, or `[tokens, pairs]` if they depend on the token.
fn frequencies(rope: &Rope, positions: &[[i32; 3]]) -> Array {
    let Some(short) = &rope.short_frequencies else { return rope.frequencies.clone() };
    let is_short: Vec<u8> = positions.iter().map(|position| u8::from(position[1] < 0)).collect();
    Array::from_slice(&is_short, &[positions.len(), 1]).cast(Dtype::Bool).select(short, &rope.frequencies)
}

/// Leaves the tokens that take the short frequencies with their own scale, once the usual one has been applied.
fn rescaled(x: Array, rope: &Rope, positions: &[[i32; 3]]) -> Array {
    if rope.short_frequencies.is_none() || rope.short_scale == rope.scale {
        return x;
    }
    let ratio = rope.short_scale / rope.scale;
    let factors: Vec<f32> = positions.iter().map(|position| if position[1] < 0 { ratio } else { 1.0 }).collect();
    Array::from_slice(&factors, &[x.dim(0), 1, x.dim(2), 1]).cast(x.dtype()) * x
}

/// Applies `rotation` and `scale` to the dimensions that rotate.
fn rotate_part(x: &Array, rope: &Rope, scale: f32, rotation: impl Fn(&Array) -> Array) -> Array {
    let end = rope.first + 2 * rope.pairs();
    let rotated = rotation(&x.slice(3, rope.first..end)).scaled(scale);
    let parts = [x.slice(3, 0..rope.first), rotated, x.slice(3, end..x.dim(3))];
    Array::concatenate(&parts.into_iter().filter(|part| part.dim(3) > 0).collect::<Vec<_>>(), 3)
}

/// For positions that the stock op cannot express: one for each token of `count` sequences, or one for all.
fn rotate_freely(x: &Array, rope: &Rope, frequencies: &Array, positions: &[[i32; 3]], count: usize) -> Array {
    let time = positions.len() / count;
    let pairs = rope.pairs();
    let positions = Array::from_slice(positions.as_flattened(), &[count * time, 3]).cast(Dtype::F32);
    let angles = positions.take(&rope.axes, 1) * frequencies;
    let (axis, [rows, columns], [angle_rows, angle_columns]) =
        if rope.interleaved { (-1, [pairs, 2], [pairs, 1]) } else { (-2, [2, pairs], [1, pairs]) };
    let angles = angles.reshape(&[count, 1, time, angle_rows, angle_columns]);
    let cos = angles.cos();
    let sin = angles.sin();
    let paired = x.reshape(&[x.dim(0), x.dim(1), x.dim(2), rows, columns]);
    let real = paired.slice(axis, 0..1);
    let imaginary = paired.slice(axis, 1..2);
    let rotated = [&real * &cos - &imaginary * &sin, real * sin + imaginary * cos];
    Array::concatenate(&rotated, axis).reshape(&x.shape()).cast(x.dtype())
}
