//! The recurrent mixers. A head's matrix stays in the cache while its sequence's tokens pass through it one by one.

use std::ops::Range;

use crate::{
    Activation, Cpu, Rows,
    rows::RowsMut,
    scratch::Scratch,
    simd::{LANES, Lanes, Vector, math, vectorised},
};

/// The most channels of a selective scan in one task.
const SCAN_CHANNELS: usize = 128;

/// One sequence of a batch.
#[derive(Debug)]
pub struct RecurrentState<'a> {
    /// Its tokens among the batch's. They follow those of the sequence before.
    pub tokens: Range<usize>,
    pub state: &'a mut [f32],
    /// Otherwise the state is left as it was.
    pub commits: bool,
}

/// A causal depthwise convolution. Its state is the last `[taps - 1, channels]` inputs.
#[derive(Debug, Clone, Copy)]
pub struct Conv<'a> {
    /// `[taps, channels]`. The last tap meets the current token.
    pub weight: Rows<'a>,
    pub bias: Option<&'a [f32]>,
    pub activation: Option<Activation>,
}

/// Mamba-1, with a state of `[channels, state_dim]`.
#[derive(Debug, Clone, Copy)]
pub struct SelectiveScan<'a> {
    /// `[channels, state_dim]`.
    pub rate: Rows<'a>,
    pub skip: &'a [f32],
}

/// Mamba-2, with a state of `[heads, head_dim, state_dim]`.
#[derive(Debug, Clone, Copy)]
pub struct Ssm<'a> {
    pub head_dim: usize,
    pub state_dim: usize,
    pub groups: usize,
    pub dt_limit: (f32, f32),
    /// These three have a value for each head.
    pub rate: &'a [f32],
    pub dt_bias: &'a [f32],
    pub skip: &'a [f32],
}

/// Gated DeltaNet, with a state of `[value_heads, value_dim, key_dim]`.
#[derive(Debug, Clone, Copy)]
pub struct GatedDelta<'a> {
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// These two have a value for each value head.
    pub rate: &'a [f32],
    pub dt_bias: &'a [f32],
}

impl Cpu {
    pub fn conv(&self, input: Rows, conv: &Conv, sequences: &mut [RecurrentState], out: &mut [f32]) {
        let channels = input.width;
        let kept = conv.weight.count - 1;
        self.for_rows(out, channels, &|token, out| {
            let RecurrentState { tokens, state, .. } =
                &sequences[sequences.partition_point(|it| it.tokens.end <= token)];
            vectorised!(self.isa, V => {
                match conv.bias {
                    Some(bias) => out.copy_from_slice(bias),
                    None => out.fill(0.0),
                }
                for tap in 0..=kept {
                    let values = match token - tokens.start + tap {
                        slot if slot < kept => &state[slot * channels..][..channels],
                        _ => input.row(token + tap - kept),
                    };
                    for ((out, value), weight) in out.iter_mut().zip(values).zip(conv.weight.row(tap)) {
                        *out += value * weight;
                    }
                }
                if let Some(activation) = conv.activation {
                    activation.apply::<V>(out);
                }
            });
        });
        for RecurrentState { tokens, state, .. } in sequences.iter_mut().filter(|sequence| sequence.commits) {
            let new = tokens.len().min(kept);
            state.copy_within(new * channels.., 0);
            for (slot, token) in state[(kept - new) * channels..].chunks_mut(channels).zip(tokens.end - new..) {
                slot.copy_from_slice(input.row(token));
            }
        }
    }

    /// `input` is `[x, B, C]`, and `steps` has a column for each head.
    pub fn ssm(&self, input: Rows, steps: Rows, ssm: &Ssm, sequences: &mut [RecurrentState], out: &mut [f32]) {
        let heads = ssm.rate.len();
        let Ssm { head_dim, state_dim, groups, .. } = *ssm;
        self.scan(sequences, heads, head_dim, out, &|head, token, state, out| {
            let (x, rest) = input.row(token).split_at(heads * head_dim);
            let x = &x[head * head_dim..][..head_dim];
            let group = head / (heads / groups);
            let [b, c] = [group, groups + group].map(|index| &rest[index * state_dim..][..state_dim]);
            let step = softplus(steps.row(token)[head] + ssm.dt_bias[head]).clamp(ssm.dt_limit.0, ssm.dt_limit.1);
            let decay = (ssm.rate[head] * step).exp();
            vectorised!(self.isa, V => {
                for ((row, x), out) in state.chunks_mut(state_dim).zip(x).zip(out) {
                    *out = update_and_read::<V>(row, decay, step * x, b, c) + ssm.skip[head] * x;
                }
            });
        });
    }

    /// The inputs are `x`, a step for each of its channels, and `[B, C]`.
    pub fn selective_scan(
        &self,
        [x, steps, bc]: [Rows; 3],
        scan: &SelectiveScan,
        sequences: &mut [RecurrentState],
        out: &mut [f32],
    ) {
        let state_dim = scan.rate.width;
        let channels = (1..=SCAN_CHANNELS).rfind(|&count| x.width.is_multiple_of(count)).unwrap_or(1);
        self.scan(sequences, x.width / channels, channels, out, &|group, token, state, out| {
            let (b, c) = bc.row(token).split_at(state_dim);
            vectorised!(self.isa, V => {
                for ((channel, row), out) in (group * channels..).zip(state.chunks_mut(state_dim)).zip(out) {
                    let input = x.row(token)[channel];
                    let step = softplus(steps.row(token)[channel]);
                    let factors = scan.rate.row(channel).chunks(LANES).zip(b.chunks(LANES));
                    for (row, (rate, b)) in row.chunks_mut(LANES).zip(factors) {
                        let decay = math::exp_negative(V::read_some(rate, 0.0) * V::splat(step));
                        (V::read_some(row, 0.0) * decay + V::read_some(b, 0.0) * V::splat(step * input)).write_some(row);
                    }
                    *out = math::dot::<V>(row, c) + scan.skip[channel] * input;
                }
            });
        });
    }

    /// `input` is `[q, k, v]`, and `gates` has every value head's step, then every value head's beta.
    pub fn gated_delta(
        &self,
        input: Rows,
        gates: Rows,
        delta: &GatedDelta,
        sequences: &mut [RecurrentState],
        out: &mut [f32],
    ) {
        let heads = delta.rate.len();
        let GatedDelta { key_heads, key_dim, value_dim, .. } = *delta;
        self.scan(sequences, heads, value_dim, out, &|head, token, state, out| {
            let (keyed, values) = input.row(token).split_at(2 * key_heads * key_dim);
            let key_head = head / (heads / key_heads);
            let [query, key] = [key_head, key_heads + key_head].map(|index| &keyed[index * key_dim..][..key_dim]);
            let decay = (delta.rate[head] * softplus(gates.row(token)[head] + delta.dt_bias[head])).exp();
            let beta = (1.0 + (-gates.row(token)[heads + head]).exp()).recip();
            let mut recalled = Scratch::new(value_dim);
            vectorised!(self.isa, V => {
                let key_scale = (math::dot::<V>(key, key) + 1e-6).sqrt().recip();
                let query_scale = ((math::dot::<V>(query, query) + 1e-6) * key_dim as f32).sqrt().recip();
                for (row, recalled) in state.chunks(key_dim).zip(recalled.iter_mut()) {
                    *recalled = math::dot::<V>(row, key) * decay * key_scale;
                }
                let errors = values[head * value_dim..].iter().zip(recalled.iter());
                for ((row, (value, recalled)), out) in state.chunks_mut(key_dim).zip(errors).zip(out) {
                    let write = beta * (value - recalled) * key_scale;
                    *out = update_and_read::<V>(row, decay, write, key, query) * query_scale;
                }
            });
        });
    }

    /// Calls `step` with a head, a token, the head's state and its `dim` outputs, for each head's tokens in order.
    fn scan(&self, sequences: &mut [RecurrentState], heads: usize, dim: usize, out: &mut [f32], step: &Step) {
        assert!(sequences.is_sorted_by(|a, b| a.tokens.end <= b.tokens.start), "the sequences overlap");
        let out = RowsMut::new(out, heads * dim);
        let tasks = sequences.iter_mut().flat_map(|RecurrentState { tokens, state, commits }| {
            let tokens = &*tokens;
            let commits = *commits;
            let size = state.len() / heads;
            state.chunks_mut(size).enumerate().map(move |(head, state)| (head, tokens, state, commits))
        });
        self.for_each(&mut tasks.collect::<Vec<_>>(), 1, &|&mut (head, tokens, ref mut state, commits)| {
            let mut copy;
            let state = if commits {
                &mut **state
            } else {
                copy = Scratch::new(state.len());
                copy.copy_from_slice(state);
                &mut *copy
            };
            for token in tokens.clone() {
                // SAFETY: no other task has both this token and this head.
                step(head, token, state, unsafe { out.part(token, head * dim..(head + 1) * dim) });
            }
        });
    }
}

type Step<'a> = dyn Fn(usize, usize, &mut [f32], &mut [f32]) + Sync + 'a;

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// `row = decay * row + write * key`, and then the product of `row` and `query`.
#[inline(always)]
fn update_and_read<V: Vector>(row: &mut [f32], decay: f32, write: f32, key: &[f32], query: &[f32]) -> f32 {
    let whole = row.len() / (2 * LANES) * (2 * LANES);
    let mut sums = [V::zero(); 2];
    let inputs = key.as_chunks::<{ 2 * LANES }>().0.iter().zip(query.as_chunks::<{ 2 * LANES }>().0);
    for (row, (key, query)) in row.as_chunks_mut::<{ 2 * LANES }>().0.iter_mut().zip(inputs) {
        for (sum, at) in sums.iter_mut().zip([0, LANES]) {
            let updated = V::read(&row[at..]).mul_add(V::splat(decay), V::splat(write) * V::read(&key[at..]));
            updated.write(&mut row[at..]);
            *sum = updated.mul_add(V::read(&query[at..]), *sum);
        }
    }
    let mut total = (sums[0] + sums[1]).sum();
    for at in whole..row.len() {
        row[at] = decay * row[at] + write * key[at];
        total += row[at] * query[at];
    }
    total
}
