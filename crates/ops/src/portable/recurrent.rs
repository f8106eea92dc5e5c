//! The recurrent mixers.

use std::ops::Range;

use tailrace_mlx::{Array, Dtype};

use super::arrays::silu;
use crate::{Batch, Conv, GatedDelta, HiddenStates, LayerCache, Ssm};

/// A scan over this many tokens is a few matmuls, at a cost that grows with its square.
const SCAN_BLOCK: usize = 128;

pub fn conv(x: &HiddenStates, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> Array {
    let count = x.count();
    let channels = conv.channels();
    let weight =
        conv.channels_first.get_or_init(|| conv.weight.transpose(&[1, 0]).reshape(&[channels, conv.taps(), 1]));
    let x = x.to_array().reshape(&[1, 1, count, channels]);
    let y = each_sequence(batch, layer, 1, |rows, state| {
        let history = state.arrays_mut().0;
        let padded = Array::concatenate(&[history.clone(), x.slice(2, rows.clone())], 2);
        // `maximum` makes a copy below. A slice alone would keep the whole chunk's buffer alive.
        *history = padded.slice(2, rows.len()..padded.dim(2));
        if rows.len() > 1 {
            *history = history.maximum(history);
        }
        padded.reshape(&[1, padded.dim(2), channels]).depthwise_conv(weight)
    });
    let y = y.reshape(&[count, channels]);
    silu(&conv.bias.as_ref().map_or(y.clone(), |bias| y + bias))
}

pub fn ssm(xbc: &HiddenStates, dt: &HiddenStates, ssm: &Ssm, batch: &mut Batch<'_>, layer: usize) -> Array {
    let Ssm { heads, head_dim, state_dim, groups, dt_limit: (shortest, longest), .. } = *ssm;
    let count = xbc.count();
    let [x, b, c] =
        xbc.to_array().cast(Dtype::F32).split(1, [heads * head_dim, groups * state_dim, groups * state_dim]);
    let mut dt = softplus(&(dt.to_array() + &ssm.dt_bias));
    if shortest > 0.0 || longest.is_finite() {
        dt = dt.maximum(&dt.constant(shortest)).minimum(&dt.constant(longest));
    }
    // Everything as [groups, heads in a group, tokens, width], so that B and C broadcast over their heads.
    let arranged = |x: Array, heads: usize, width: usize| match count {
        1 => x.reshape(&[groups, heads / groups, 1, width]),
        _ => x.reshape(&[count, groups, heads / groups, width]).transpose(&[1, 2, 0, 3]),
    };
    let x = arranged(x, heads, head_dim);
    let [b, c] = [b, c].map(|shared| arranged(shared, groups, state_dim));
    let log_decay = arranged(&dt * &ssm.rate, heads, 1);
    let inputs = arranged(dt, heads, 1) * &x;

    let y = each_sequence(batch, layer, 2, |rows, state| {
        let matrices = matrices(state);
        let mut running = matrices.reshape(&[groups, heads / groups, head_dim, state_dim]);
        let blocks = rows.clone().step_by(SCAN_BLOCK).map(|start| {
            let block = start..rows.end.min(start + SCAN_BLOCK);
            scan(&mut running, [&inputs, &b, &c, &log_decay].map(|array| array.slice(2, block.clone())))
        });
        let y = Array::concatenate(&blocks.collect::<Vec<_>>(), 2);
        *matrices = running.reshape(&matrices.shape());
        y
    });
    let y = y + x * ssm.skip.reshape(&[groups, heads / groups, 1, 1]);
    let y = if count == 1 { y } else { y.transpose(&[2, 0, 1, 3]) };
    y.reshape(&[count, heads * head_dim]).cast(xbc.dtype())
}

/// Advances `state` over a block of tokens and returns their outputs.
fn scan(state: &mut Array, [inputs, b, c, log_decay]: [Array; 4]) -> Array {
    let count = inputs.dim(2);
    let swapped = |array: &Array| array.transpose(&[0, 1, 3, 2]);
    if count == 1 {
        *state = &*state * log_decay.exp() + swapped(&inputs) * b;
        return c.matmul(&swapped(state));
    }
    // Token s <= t contributes to token t, scaled by the decay between them.
    let since_start = log_decay.cum_sum(2);
    let mask: Vec<f32> = (0..count * count).map(|at| if at % count <= at / count { 0.0 } else { f32::MIN }).collect();
    let between = (&since_start - swapped(&since_start) + Array::from_slice(&mask, &[count, count])).exp();
    let y = (c.matmul(&swapped(&b)) * between).matmul(&inputs) + c.matmul(&swapped(state)) * since_start.exp();
    let whole = since_start.slice(2, count - 1..count);
    *state = &*state * whole.exp() + swapped(&(inputs * (&whole - since_start).exp())).matmul(&b);
    y
}

pub fn gated_delta(
    qkv: &HiddenStates,
    dt_beta: &HiddenStates,
    delta: &GatedDelta,
    batch: &mut Batch<'_>,
    layer: usize,
) -> Array {
    let GatedDelta { key_heads, value_heads, key_dim, value_dim, .. } = *delta;
    let count = qkv.count();
    let [queries_keys, values] = qkv.to_array().split(1, [2 * key_heads * key_dim, value_heads * value_dim]);
    let width = key_dim as f32;
    let [factors, dt_bias, zeros, rate] = delta.shaped.get_or_init(|| {
        // An RMS norm is the L2 norm times the square root of the width.
        let factors = [width.recip(), width.sqrt().recip()].map(|factor| vec![factor; key_heads * key_dim]).concat();
        let factors = Array::from_slice(&factors, &[1, 1, 2 * key_heads, key_dim]).cast(qkv.dtype());
        let by_head = [1, 1, value_heads];
        [factors, delta.dt_bias.reshape(&by_head), Array::zeros(&by_head, Dtype::F32), delta.rate.reshape(&by_head)]
    });
    let normed = queries_keys.reshape(&[1, count, 2 * key_heads, key_dim]).rms_norm(None, 1e-6 / width) * factors;
    let [queries, keys] = normed.split(2, [key_heads; 2]);
    let values = values.reshape(&[1, count, value_heads, value_dim]);
    let [dt, beta] = dt_beta.to_array().reshape(&[1, count, 2 * value_heads]).split(2, [value_heads; 2]);
    let decay = ((dt + dt_bias).log_add_exp(zeros) * rate).exp();
    let beta = beta.sigmoid();

    let y = each_sequence(batch, layer, 1, |rows, state| {
        let [queries, keys, values, decay, beta] =
            [&queries, &keys, &values, &decay, &beta].map(|x| x.slice(1, rows.clone()));
        let matrices = matrices(state);
        let y;
        (y, *matrices) = queries.gated_delta(&keys, &values, &decay, &beta, matrices);
        y
    });
    y.reshape(&[count, value_heads * value_dim]).cast(qkv.dtype())
}

/// Joins each sequence's result along `axis`.
fn each_sequence(
    batch: &mut Batch<'_>,
    layer: usize,
    axis: i32,
    mix: impl Fn(Range<usize>, &mut LayerCache) -> Array,
) -> Array {
    let outputs = batch.sequences.iter_mut().map(|sequence| mix(sequence.rows.clone(), &mut sequence.layers[layer]));
    Array::concatenate(&outputs.collect::<Vec<_>>(), axis)
}

fn matrices(state: &mut LayerCache) -> &mut Array {
    state.arrays_mut().1.expect("a recurrent state has matrices")
}

fn softplus(x: &Array) -> Array {
    x.log_add_exp(&x.constant(0.0))
}
