//! The recurrent mixers.

use tailrace_mlx::{Array, Dtype, fused};

use super::{
    activations::{activate, silu, softplus},
    parts::{Part, parts},
};
use crate::{Activation, Batch, BatchSequence, Conv, GatedDelta, HiddenStates, SelectiveScan, Ssm, cache::States};

/// A scan over this many tokens is a few matmuls, at a cost that grows with its square.
const SCAN_BLOCK: usize = 128;

pub fn conv(x: &HiddenStates, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> Array {
    let channels = conv.channels();
    let weight =
        conv.channels_first.get_or_init(|| conv.weight.transpose(&[1, 0]).reshape(&[channels, conv.taps(), 1]));
    let x = x.to_array();
    let [histories, _] = batch.cache.recurrent(layer);
    let y = each_part(&batch.sequences, histories, |part, history| {
        let padded = Array::concatenate(&[history, part.of(&x).reshape(&[part.count(), part.time(), channels])], 1);
        let history = padded.slice(1, part.time()..padded.dim(1));
        let y = padded.depthwise_conv(weight).reshape(&[part.rows().len(), channels]);
        (y, if part.time() > 1 { history.copied() } else { history })
    });
    match (&conv.bias, conv.is_activated) {
        (Some(bias), true) => fused([&y, bias], |[y, bias]| silu(&(y + bias))),
        (Some(bias), false) => y + bias,
        (None, true) => activate(&y, Activation::Silu),
        (None, false) => y,
    }
}

pub fn ssm(xbc: &HiddenStates, dt: &HiddenStates, ssm: &Ssm, batch: &mut Batch<'_>, layer: usize) -> Array {
    let Ssm { heads, head_dim, state_dim, groups, dt_limit: (shortest, longest), .. } = *ssm;
    let [x, b, c] =
        xbc.to_array().cast(Dtype::F32).split(1, [heads * head_dim, groups * state_dim, groups * state_dim]);
    let mut dt = fused([&dt.to_array(), &ssm.dt_bias], |[dt, bias]| softplus(&(dt + bias)));
    if shortest > 0.0 || longest.is_finite() {
        dt = fused([&dt, &dt.constant(shortest), &dt.constant(longest)], |[dt, low, high]| {
            dt.maximum(low).minimum(high)
        });
    }
    let log_decay = &dt * &ssm.rate;
    let skip = ssm.skip.reshape(&[groups, heads / groups, 1, 1]);

    let [_, matrices] = batch.cache.recurrent(layer);
    let y = each_part(&batch.sequences, matrices, |part, matrices| {
        let count = part.count();
        let time = part.time();
        // Everything as [batch, groups, heads in a group, time, width], so that B and C broadcast over their heads.
        let arranged = |x: &Array, heads: usize, width: usize| match time {
            1 => part.of(x).reshape(&[count, groups, heads / groups, 1, width]),
            _ => part.of(x).reshape(&[count, time, groups, heads / groups, width]).transpose(&[0, 2, 3, 1, 4]),
        };
        let x = arranged(&x, heads, head_dim);
        let [b, c] = [&b, &c].map(|shared| arranged(shared, groups, state_dim));
        let log_decay = arranged(&log_decay, heads, 1);
        let inputs = arranged(&dt, heads, 1) * &x;
        let mut running = matrices.reshape(&[count, groups, heads / groups, head_dim, state_dim]);
        let blocks = (0..time).step_by(SCAN_BLOCK).map(|start| {
            let block = start..time.min(start + SCAN_BLOCK);
            scan(&mut running, [&inputs, &b, &c, &log_decay].map(|array| array.slice(3, block.clone())))
        });
        let y = Array::concatenate(&blocks.collect::<Vec<_>>(), 3);
        let y = fused([&y, &x, &skip], |[y, x, skip]| y + x * skip);
        let y = if time == 1 { y } else { y.transpose(&[0, 3, 1, 2, 4]) };
        (y.reshape(&[count * time, heads * head_dim]), running.reshape(&matrices.shape()))
    });
    y.cast(xbc.dtype())
}

/// Advances `state` over a block of tokens and returns their outputs.
fn scan(state: &mut Array, [inputs, b, c, log_decay]: [Array; 4]) -> Array {
    let count = inputs.dim(3);
    let swapped = |array: &Array| array.transpose(&[0, 1, 2, 4, 3]);
    if count == 1 {
        *state = fused([state, &log_decay, &swapped(&inputs), &b], |[state, log_decay, x, b]| {
            state * log_decay.exp() + x * b
        });
        return c.matmul(&swapped(state));
    }
    // Token s <= t contributes to token t, scaled by the decay between them.
    let since_start = log_decay.cum_sum(3);
    let mask: Vec<f32> = (0..count * count).map(|at| if at % count <= at / count { 0.0 } else { f32::MIN }).collect();
    let between = (&since_start - swapped(&since_start) + Array::from_slice(&mask, &[count, count])).exp();
    let y = (c.matmul(&swapped(&b)) * between).matmul(&inputs) + c.matmul(&swapped(state)) * since_start.exp();
    let whole = since_start.slice(3, count - 1..count);
    *state = &*state * whole.exp() + swapped(&(inputs * (&whole - since_start).exp())).matmul(&b);
    y
}

/// Token by token: with a decay for each element of the state, a block of tokens is no matmul.
pub fn selective_scan(inputs: [&HiddenStates; 3], scan: &SelectiveScan, batch: &mut Batch<'_>, layer: usize) -> Array {
    let [_, channels, state_dim] = scan.matrices();
    let [x, steps, bc] = inputs.map(|input| input.to_array().cast(Dtype::F32));
    let [b, c] = bc.split(1, [state_dim; 2]);
    let dt = fused([&steps], |[steps]| softplus(steps));
    let written = &dt * &x;
    let [_, matrices] = batch.cache.recurrent(layer);
    let y = each_part(&batch.sequences, matrices, |part, mut state| {
        let by_token = |x: &Array, rows, columns| {
            part.of(x).reshape(&[part.count(), part.time(), rows, columns]).pieces(1, &vec![1; part.time()])
        };
        let [dt, written] = [&dt, &written].map(|x| by_token(x, channels, 1));
        let b = by_token(&b, 1, state_dim);
        let c = by_token(&c, state_dim, 1);
        let outputs = (0..part.time()).map(|token| {
            let inputs = [&state, &dt[token], &scan.rate, &written[token], &b[token]];
            state = fused(inputs, |[state, dt, rate, x, b]| state * (dt * rate).exp() + x * b);
            state.matmul(&c[token])
        });
        let y = Array::concatenate(&outputs.collect::<Vec<_>>(), 1);
        (y.reshape(&[part.rows().len(), channels]), state)
    });
    (y + x * &scan.skip).cast(inputs[0].dtype())
}

pub fn gated_delta(
    qkv: &HiddenStates,
    dt_beta: &HiddenStates,
    delta: &GatedDelta,
    batch: &mut Batch<'_>,
    layer: usize,
) -> Array {
    let GatedDelta { key_heads, value_heads, key_dim, value_dim, .. } = *delta;
    let [queries_keys, values] = qkv.to_array().split(1, [2 * key_heads * key_dim, value_heads * value_dim]);
    let width = key_dim as f32;
    let [factors, dt_bias, zeros, rate] = delta.shaped.get_or_init(|| {
        // An RMS norm is the L2 norm times the square root of the width.
        let factors = [width.recip(), width.sqrt().recip()].map(|factor| vec![factor; key_heads * key_dim]).concat();
        let factors = Array::from_slice(&factors, &[1, 1, 2 * key_heads, key_dim]).cast(qkv.dtype());
        let by_head = [1, 1, value_heads];
        [factors, delta.dt_bias.reshape(&by_head), Array::zeros(&by_head, Dtype::F32), delta.rate.reshape(&by_head)]
    });
    let dt_beta = dt_beta.to_array();

    let [_, matrices] = batch.cache.recurrent(layer);
    let y = each_part(&batch.sequences, matrices, |part, matrices| {
        let shaped = |x: &Array, shape: &[usize]| part.of(x).reshape(&[&[part.count(), part.time()], shape].concat());
        let normed = shaped(&queries_keys, &[2 * key_heads, key_dim]).rms_norm(None, 1e-6 / width) * factors;
        let [queries, keys] = normed.split(2, [key_heads; 2]);
        let values = shaped(&values, &[value_heads, value_dim]);
        let [dt, beta] = shaped(&dt_beta, &[2 * value_heads]).split(2, [value_heads; 2]);
        let decay =
            fused([&dt, dt_bias, zeros, rate], |[dt, bias, zeros, rate]| ((dt + bias).log_add_exp(zeros) * rate).exp());
        let (y, matrices) = queries.gated_delta(&keys, &values, &decay, &beta.sigmoid(), &matrices);
        (y.reshape(&[part.rows().len(), value_heads * value_dim]), matrices)
    });
    y.cast(qkv.dtype())
}

/// `mix` takes a part's states, and gives its rows of the output and its new states.
fn each_part(sequences: &[BatchSequence], states: &mut States, mix: impl Fn(Part, Array) -> (Array, Array)) -> Array {
    let States::Stacks(stacks) = states else { panic!("the KV cache was made for a tuned form") };
    let mut written = Vec::new();
    let mut outputs = Vec::new();
    for part in parts(sequences, |sequence| !sequence.has_drafts) {
        let slots: Vec<_> = part.sequences.iter().map(BatchSequence::slot).collect();
        let (output, new_states) = mix(part, stacks.get(&slots));
        if !part.sequences[0].has_drafts {
            stacks.set(&slots, &new_states);
            written.extend(slots);
        }
        outputs.push(output);
    }
    stacks.detach_except(&written);
    Array::concatenate(&outputs, 0)
}
