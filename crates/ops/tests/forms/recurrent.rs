use tailrace_mlx::Dtype;
use tailrace_ops::{
    Batch, BatchSequence, Conv, GatedDelta, HiddenStates, KvCache, KvFormat, LayerCacheSpec, SelectiveScan, Ssm, Token,
};
use tailrace_types::{PoolSize, SlotId, Unit};

use crate::{
    harness::{
        Comparison, DTYPES, Maker, assert_within, both_forms, compare, read, sequences, text_position, token_count,
    },
    pool::{from_bytes, to_bytes},
};

const BATCHES: [&[(usize, usize)]; 3] = [&[(5, 1)], &[(5, 1), (9, 1)], &[(0, 2), (5, 1), (7, 1), (9, 140)]];
/// Of the sequences in turn.
const SLOTS: [SlotId; 4] = [3, 0, 1, 5];

/// One layer's slots, with random states.
pub struct Slots<'a> {
    make: &'a Maker,
    pub cache: KvCache,
    conv_size: usize,
}

impl<'a> Slots<'a> {
    pub fn new(make: &'a Maker, channels: usize, matrices: [usize; 3]) -> Self {
        let spec = LayerCacheSpec::Recurrent { conv: [3, channels], matrices };
        let size = PoolSize { recurrent_slots: 6, ..PoolSize::default() };
        let mut cache = KvCache::new(&make.ops, &[spec], KvFormat::Float, size);
        for slot in SLOTS {
            let conv = to_bytes(&make.values(3 * channels, 0.0, 1.0), make.ops.activation_dtype());
            let matrices = to_bytes(&make.values(matrices.iter().product(), 0.0, 0.5), Dtype::F32);
            cache.import(&[Unit::Recurrent(slot)], &[&[conv, matrices].concat()]);
        }
        Self { make, cache, conv_size: 3 * channels }
    }

    /// The output of one step, and then the states.
    fn step(&mut self, lengths: &[(usize, usize)], op: impl FnMut(&mut Batch<'_>) -> HiddenStates) -> Vec<Vec<f32>> {
        let output = self.make.step(&mut self.cache, &in_slots(lengths), text_position, op);
        std::iter::once(output).chain(self.states()).collect()
    }

    pub fn states(&mut self) -> Vec<Vec<f32>> {
        let dtype = self.make.ops.activation_dtype();
        let parts = |bytes: &Vec<u8>| {
            let (conv, matrices) = bytes.split_at(self.conv_size * dtype.size());
            [from_bytes(conv, dtype), from_bytes(matrices, Dtype::F32)]
        };
        self.cache.export(&SLOTS.map(Unit::Recurrent)).wait().iter().flat_map(parts).collect()
    }
}

pub fn in_slots(lengths: &[(usize, usize)]) -> Vec<BatchSequence> {
    let sequences = sequences(lengths).into_iter().zip(SLOTS);
    sequences.map(|(sequence, slot)| BatchSequence { recurrent: Some(slot), ..sequence }).collect()
}

#[test]
fn convolution() {
    compare(&DTYPES, |comparison| {
        for (batch, biased) in BATCHES.into_iter().flat_map(|batch| [(batch, false), (batch, true)]) {
            comparison.case(format!("{batch:?}, bias {biased}"), |make| {
                let weight = make.array(&[4, 76], 0.0, 1.0, make.ops.vector_dtype());
                let conv = Conv::new(weight, biased.then(|| make.vector(76, 0.0)));
                let x = make.tokens(token_count(batch), 76);
                Slots::new(make, 76, [1, 1, 1]).step(batch, |batch| make.ops.conv(&x, &conv, batch, 0))
            });
        }
    });
}

#[test]
fn a_convolution_with_no_activation_between_gates_or_none() {
    compare(&DTYPES, |comparison| {
        for (batch, is_gated) in BATCHES.into_iter().flat_map(|batch| [(batch, false), (batch, true)]) {
            comparison.case(format!("{batch:?}, gated {is_gated}"), |make| {
                let weight = make.array(&[4, 76], 0.0, 1.0, make.ops.vector_dtype());
                let mut conv = Conv::new(weight, Some(make.vector(76, 0.0)));
                conv.is_activated = false;
                conv.is_gated = is_gated;
                let x = make.tokens(token_count(batch), if is_gated { 3 * 76 } else { 76 });
                Slots::new(make, 76, [1, 1, 1]).step(batch, |batch| make.ops.conv(&x, &conv, batch, 0))
            });
        }
    });
}

fn selective_scan(make: &Maker, channels: usize, state_dim: usize) -> SelectiveScan {
    let rate = make.array(&[channels, state_dim], -1.0, 0.9, Dtype::F32);
    SelectiveScan { rate, skip: make.array(&[channels], 1.0, 0.9, Dtype::F32) }
}

#[test]
fn the_selective_scan() {
    compare(&DTYPES, |comparison| {
        for (batch, [channels, state_dim]) in
            BATCHES.into_iter().flat_map(|batch| [[64, 16], [37, 20], [9, 70]].map(|shape| (batch, shape)))
        {
            comparison.case(format!("{channels}x{state_dim} over {batch:?}"), |make| {
                let scan = selective_scan(make, channels, state_dim);
                let inputs = [channels, channels, 2 * state_dim].map(|width| make.tokens(token_count(batch), width));
                Slots::new(make, 8, scan.matrices())
                    .step(batch, |batch| make.ops.selective_scan(inputs.each_ref(), &scan, batch, 0))
            });
        }
    });
}

fn check_ssm(comparison: &mut Comparison, [heads, head_dim, state_dim, groups]: [usize; 4], dt_limit: (f32, f32)) {
    for batch in BATCHES {
        comparison.case(format!("{heads}x{head_dim}x{state_dim} over {batch:?}"), |make| {
            let [rate, dt_bias, skip] = [-1.0, -1.5, 1.0].map(|center| make.array(&[heads], center, 0.9, Dtype::F32));
            let ssm = Ssm { heads, head_dim, state_dim, groups, dt_limit, rate, dt_bias, skip };
            let [xbc, dt] =
                [heads * head_dim + 2 * groups * state_dim, heads].map(|width| make.tokens(token_count(batch), width));
            Slots::new(make, 8, [heads, head_dim, state_dim])
                .step(batch, |batch| make.ops.ssm(&xbc, &dt, &ssm, batch, 0))
        });
    }
}

#[test]
fn state_space_scan() {
    compare(&DTYPES, |comparison| {
        check_ssm(comparison, [4, 12, 20, 2], (0.1, 0.5));
        check_ssm(comparison, [2, 64, 128, 1], (0.0, f32::INFINITY));
    });
}

#[test]
fn gated_delta_rule() {
    compare(&DTYPES, |comparison| {
        for (batch, [key_heads, value_heads, key_dim, value_dim]) in
            BATCHES.into_iter().flat_map(|batch| [(batch, [2, 4, 32, 12]), (batch, [1, 2, 128, 128])])
        {
            comparison.case(format!("{value_heads}x{value_dim}x{key_dim} over {batch:?}"), |make| {
                let [rate, dt_bias] = [-1.0, -1.5].map(|center| make.array(&[value_heads], center, 0.9, Dtype::F32));
                let delta = GatedDelta {
                    key_heads,
                    value_heads,
                    key_dim,
                    value_dim,
                    rate,
                    dt_bias,
                    shaped: Default::default(),
                };
                let widths = [2 * key_heads * key_dim + value_heads * value_dim, 2 * value_heads];
                let [qkv, dt_beta] = widths.map(|width| make.tokens(token_count(batch), width));
                Slots::new(make, 8, [value_heads, value_dim, key_dim])
                    .step(batch, |batch| make.ops.gated_delta(&qkv, &dt_beta, &delta, batch, 0))
            });
        }
    });
}

/// On CUDA the second step replays the first one's graph, with a row of padding in place of the sequence in slot 0.
#[test]
fn the_padding_of_a_graph_changes_no_state() {
    compare(&[Dtype::F32], |comparison| {
        comparison.case("a gated convolution and a selective scan", |make| {
            let table = make.matrix(&[10, 3 * 48], None);
            let mut conv = Conv::new(make.array(&[4, 48], 0.0, 1.0, Dtype::F32), None);
            conv.is_gated = true;
            let scan = selective_scan(make, 8, 16);
            let spec = LayerCacheSpec::Recurrent { conv: [3, 48], matrices: scan.matrices() };
            let size = PoolSize { recurrent_slots: 10, ..PoolSize::default() };
            let mut cache = KvCache::new(&make.ops, &[spec], KvFormat::Float, size);
            let units: Vec<_> = (0..10).map(Unit::Recurrent).collect();
            let state = to_bytes(&make.values(3 * 48 + 8 * 16, 0.0, 1.0), Dtype::F32);
            cache.import(&units, &[&state[..]; 10]);
            for slots in [0..10, 1..10] {
                let mut batch = Batch { allow_cuda_graph: true, ..Batch::new(&mut cache) };
                for (sequence, slot) in sequences(&vec![(5, 1); slots.len()]).into_iter().zip(slots) {
                    batch.sequences.push(BatchSequence { recurrent: Some(slot), ..sequence });
                    batch.tokens.push(Token::Id(slot));
                    batch.positions.push(text_position(5));
                }
                make.ops.step(&mut batch, |batch| {
                    let x = make.ops.conv(&make.ops.embed(&table, 6.0, batch), &conv, batch, 0);
                    make.ops.selective_scan(x.split([8, 8, 32]).each_ref(), &scan, batch, 0)
                });
            }
            cache.export(&units).wait().iter().map(|bytes| from_bytes(bytes, Dtype::F32)).collect()
        });
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Mixer {
    Ssm,
    GatedDelta,
    /// After a gated convolution.
    SelectiveScan,
}

/// The reference is a step that never saw the rejected tokens.
#[test]
fn drafts_are_verified_without_a_trace_and_only_accepted_ones_are_committed() {
    let lengths = [(5, 4), (9, 1), (3, 3), (0, 5)];
    let accepted_rows = [0, 1, 2, 3, 4, 5, 8, 9, 10];
    let mixers = [Mixer::Ssm, Mixer::GatedDelta, Mixer::SelectiveScan];
    for (ops, mixer) in both_forms().into_iter().flat_map(|ops| mixers.map(|mixer| (ops.clone(), mixer))) {
        let run = |has_drafts: bool| {
            let make = Maker::new(ops.clone(), Dtype::F32);
            let mut conv = Conv::new(make.array(&[4, 96], 0.0, 1.0, Dtype::F32), None);
            conv.is_gated = mixer == Mixer::SelectiveScan;
            let [rate, dt_bias, skip] = [-1.0, -1.5, 1.0].map(|center| make.array(&[2], center, 0.9, Dtype::F32));
            let dt_limit = (0.0, f32::INFINITY);
            let ssm = Ssm { heads: 2, head_dim: 16, state_dim: 32, groups: 1, dt_limit, rate, dt_bias, skip };
            let Ssm { rate, dt_bias, .. } = ssm.clone();
            let shaped = Default::default();
            let delta = GatedDelta { key_heads: 1, value_heads: 2, key_dim: 32, value_dim: 16, rate, dt_bias, shaped };
            let scan = selective_scan(&make, 64, 16);
            let (widths, matrices) = match mixer {
                Mixer::Ssm => ([96, 2], [2, 16, 32]),
                Mixer::GatedDelta => ([96, 4], [2, 16, 32]),
                Mixer::SelectiveScan => ([3 * 96, 64], scan.matrices()),
            };
            let inputs = widths.map(|width| make.tokens(token_count(&lengths), width));
            let mut slots = Slots::new(&make, 96, matrices);
            let mix = |[x, dt]: &[HiddenStates; 2], batch: &mut Batch<'_>| {
                let x = ops.conv(x, &conv, batch, 0);
                match mixer {
                    Mixer::Ssm => ops.ssm(&x, dt, &ssm, batch, 0),
                    Mixer::GatedDelta => ops.gated_delta(&x, dt, &delta, batch, 0),
                    Mixer::SelectiveScan => {
                        let [x, bc] = x.split([64, 32]);
                        ops.selective_scan([&x, dt, &bc], &scan, batch, 0)
                    }
                }
            };
            if !has_drafts {
                let inputs = inputs.map(|input| ops.select_rows(&input, &accepted_rows));
                return slots.step(&[(5, 4), (9, 1), (3, 1), (0, 3)], |batch| mix(&inputs, batch));
            }
            let before = slots.states();
            let mut batch =
                Batch { sequences: in_slots(&lengths), positions: vec![[0; 3]; 13], ..Batch::new(&mut slots.cache) };
            batch.sequences.iter_mut().for_each(|sequence| sequence.has_drafts = sequence.rows.len() > 1);
            let output = ops.step(&mut batch, |batch| mix(&inputs, batch));
            let uncommitted = batch.uncommitted;
            let verified = slots.states();
            assert!(verified[..2] == before[..2] && verified[2..4] != before[2..4] && verified[4..] == before[4..]);
            ops.commit(&mut slots.cache, uncommitted, &[0, 2, 2]);
            std::iter::once(read(&ops.select_rows(&output, &accepted_rows))).chain(slots.states()).collect()
        };
        run(true).iter().zip(run(false)).for_each(|(actual, expected)| assert_within(actual, &expected, 1e-4));
    }
}
