//! Adapters inside `linear` and `experts`, against the portable form.

use std::{cell::Cell, ops::Range};

use tailrace_mlx::Dtype;
use tailrace_ops::{
    Activation, Batch, Experts, Fused, HiddenStates, KvCache, Linear, Lora, LoraSet, LoraSpan, Routing, Token,
};
use tailrace_types::AdapterId;

use crate::{
    graphs::has_graphs,
    harness::{DTYPES, Format, Maker, compare, no_cache, read, sequences},
};

/// Each sequence's tokens and adapter. Zero is the base model, and no matmul has the adapter 9.
type Mix<'a> = &'a [(usize, u8)];

const DECODES: Mix = &[(1, 2), (1, 1), (1, 0), (1, 9)];
const CHUNKS: Mix = &[(2, 2), (19, 1), (1, 0), (3, 9), (18, 2)];

fn batch<'a>(cache: &'a mut KvCache, mix: Mix) -> Batch<'a> {
    let mut batch = Batch::new(cache);
    batch.sequences = sequences(&mix.iter().map(|&(tokens, _)| (0, tokens)).collect::<Vec<_>>());
    for (sequence, &(_, id)) in batch.sequences.iter_mut().zip(mix) {
        sequence.adapter = (id > 0).then_some(AdapterId([id; 32]));
        batch.positions.resize(sequence.rows.end, [0; 3]);
    }
    batch
}

fn tokens(make: &Maker, mix: Mix, width: usize) -> HiddenStates {
    let mut cache = no_cache(&make.ops);
    let batch = batch(&mut cache, mix);
    make.tokens(batch.token_count(), width).of_batch(&batch)
}

/// For a matrix or a stack of this shape. Its spans end inside vectors and blocks, and one has no weights.
fn adapter(make: &Maker, id: u8, rank: usize, shape: &[usize]) -> Lora {
    adapter_with_gap(make, id, rank, shape, 37..50)
}

/// It leaves the outputs of the `gap` alone.
fn adapter_with_gap(make: &Maker, id: u8, rank: usize, shape: &[usize], gap: Range<usize>) -> Lora {
    let (stack, &[outputs, inputs]) = shape.split_last_chunk().unwrap();
    let span = |outputs: Range<usize>, first_rank| {
        let up = make.array(&[stack, &[rank, outputs.len()]].concat(), 0.0, (rank as f32).powf(-0.5), make.ops.dtype());
        LoraSpan { outputs, first_rank, up: Some(up) }
    };
    Lora {
        adapter: AdapterId([id; 32]),
        down: make.matrix(&[stack, &[2 * rank, inputs]].concat(), None),
        spans: vec![
            span(0..gap.start, 0),
            LoraSpan { outputs: gap.clone(), first_rank: 0, up: None },
            span(gap.end..outputs, rank),
        ],
        scale: None,
        bias: None,
    }
}

/// Its second adapter is DoRA's kind.
fn linear(make: &Maker, [outputs, inputs]: [usize; 2], formats: &[Format], rank: usize) -> Linear {
    let parts = formats.iter().map(|&format| make.matrix(&[outputs / formats.len(), inputs], format)).collect();
    let [scale, bias] = [1.0, 0.0].map(|center| Some(make.vector(outputs, center)));
    let dora = Lora { scale, bias, ..adapter(make, 2, 1, &[outputs, inputs]) };
    let lora = vec![adapter(make, 1, rank, &[outputs, inputs]), dora].into();
    Linear { lora, ..Linear::new(parts, Some(make.vector(outputs, 0.0))) }
}

/// With each of the things that `linear` fuses.
fn outputs(make: &Maker, x: &HiddenStates, linear: &Linear) -> Vec<Vec<f32>> {
    let [rms_norm, layer_norm] = [false, true].map(|centered| make.norm(centered, x.width(), x.width()));
    let gate = make.logits(x.count(), 1, 2.0);
    let residual = make.tokens(x.count(), linear.outputs());
    let plain = Fused::default();
    let swiglu = Fused { norm: Some(&rms_norm), activation: Some(Activation::Silu), gated: true, ..plain };
    let added = Fused { scale: 0.7, gate: Some(&gate), residual: Some(&residual), ..plain };
    let logits = Fused { norm: Some(&layer_norm), f32_output: true, ..plain };
    [swiglu, added, logits].map(|fused| read(&make.ops.linear(x, linear, fused))).into()
}

#[test]
fn adapters_come_before_the_activation_in_any_format_and_batch() {
    let layouts: [&[Format]; 3] = [&[None], &[Some((4, 64))], &[Some((8, 32)), None]];
    compare(&DTYPES, |comparison| {
        for formats in layouts {
            for mix in [DECODES, CHUNKS] {
                comparison.case(format!("{formats:?} over {mix:?}"), |make| {
                    let linear = linear(make, [300, 128], formats, 6);
                    let x = tokens(make, mix, 128);
                    let some = make.ops.linear(&make.ops.select_rows(&x, &[3, 0]), &linear, Fused::default());
                    [outputs(make, &x, &linear), vec![read(&some)]].concat()
                });
            }
        }
    });
}

/// As trainers make them: no DoRA, and modules of round sizes. CUDA then reads them in runs, and for a few tokens in its
/// fused kernel.
#[test]
fn plain_adapters() {
    let cases: [([usize; 2], Format, Mix); 6] = [
        ([1040, 128], Some((4, 64)), CHUNKS),
        ([72, 128], None, &[(390, 1), (7, 0), (20, 2)]),
        ([304, 128], None, &[(1, 1)]),
        ([2408, 128], Some((4, 64)), DECODES),
        ([72, 4736], Some((8, 32)), &[(2, 2), (9, 1), (1, 0), (4, 2)]),
        ([2408, 128], None, &[(5, 2), (1, 9), (6, 1)]),
    ];
    compare(&DTYPES[..2], |comparison| {
        for (shape, format, mix) in cases {
            comparison.case(format!("{shape:?} in {format:?} over {mix:?}"), |make| {
                let lora = [(1, 21), (2, 3)].map(|(id, rank)| adapter_with_gap(make, id, rank, &shape, 36..52));
                let bias = Some(make.vector(shape[0], 0.0));
                let linear =
                    Linear { lora: lora.to_vec().into(), ..Linear::new(vec![make.matrix(&shape, format)], bias) };
                outputs(make, &tokens(make, mix, shape[1]), &linear)
            });
        }
    });
}

#[test]
fn long_rows_high_ranks_and_long_prompts() {
    let cases: [([usize; 2], usize, Mix); 5] = [
        ([64, 2176], 40, &[(9, 1), (1, 2)]),
        ([2200, 128], 6, &[(3, 1), (17, 2)]),
        ([64, 1088], 3, &[(390, 1), (7, 0), (20, 2)]),
        ([64, 128], 8, &[(1, 1)]),
        ([64, 128], 8, &[(2, 0), (1, 9)]),
    ];
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        for (shape, rank, mix) in cases {
            comparison.case(format!("{shape:?} of rank {rank} over {mix:?}"), |make| {
                outputs(make, &tokens(make, mix, shape[1]), &linear(make, shape, &[Some((4, 64))], rank))
            });
        }
        comparison.falling_back(|comparison| {
            comparison.case("rows of no whole octets", |make| {
                outputs(make, &tokens(make, CHUNKS, 36), &linear(make, [64, 36], &[None], 5))
            });
        });
    });
}

#[test]
fn one_graph_serves_every_mix_of_adapters_and_another_serves_none() {
    let each_its_own: Vec<_> = (0..18).map(|id| (1, 18 - id)).collect();
    let in_turn: Vec<_> = (0..17).map(|index| (1, index % 3)).collect();
    let mixes: [Mix; 5] = [&[(1, 9); 18], &each_its_own, &[(1, 0); 18], &in_turn, &[(1, 0); 17]];
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        comparison.case("decodes", |make| {
            let ops = &make.ops;
            let table = make.matrix(&[18, 64], None);
            let lora: Vec<_> = (1..=18).filter(|&id| id != 9).map(|id| adapter(make, id, 2, &[64, 64])).collect();
            let linear = Linear { lora: lora.into(), ..Linear::new(vec![make.matrix(&[64, 64], None)], None) };
            let norm = make.norm(false, 64, 64);
            let calls = Cell::new(0);
            let forward = |batch: &mut Batch<'_>| {
                calls.update(|calls| calls + 1);
                let x = ops.embed(&table, 1.0, batch).of_batch(batch);
                ops.linear(&x, &linear, Fused { norm: Some(&norm), residual: Some(&x), ..Fused::default() })
            };
            let mut cache = no_cache(ops);
            let outputs = mixes.map(|mix| {
                let tokens = (0..mix.len() as u32).map(Token::Id).collect();
                read(&ops.step(&mut Batch { tokens, allow_cuda_graph: true, ..batch(&mut cache, mix) }, forward))
            });
            assert_eq!(calls.get(), if has_graphs(ops) { 2 } else { mixes.len() });
            outputs.into()
        });
    });
}

#[test]
fn each_assignment_takes_its_tokens_adapter_of_its_expert() {
    const STACK: usize = 8;
    let swiglu = Activation::ClampedSwiglu { alpha: 1.7, limit: 1.5 };
    // The format, the activation, whether there are biases, and the adapters of each projection.
    let kinds: [(Format, Activation, bool, [&[u8]; 2]); 4] = [
        (None, Activation::Silu, false, [&[1, 2], &[1, 2]]),
        (Some((4, 64)), Activation::Silu, false, [&[2], &[1]]),
        (Some((4, 64)), swiglu, true, [&[1], &[2]]),
        (None, Activation::SquaredRelu, false, [&[], &[1]]),
    ];
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        for (format, activation, is_biased, ids) in kinds {
            for (mix, wave_count) in [(&DECODES[..2], 1), (&DECODES[1..3], 2), (CHUNKS, 1), (CHUNKS, 2)] {
                comparison.case(format!("{format:?} with {activation:?} over {mix:?} in {wave_count} waves"), |make| {
                    let outputs = if activation == Activation::SquaredRelu { 128 } else { 256 };
                    let shapes = [[STACK, outputs, 128], [STACK, 128, 128]];
                    let set = |index: usize| {
                        let lora = ids[index].iter().map(|&id| adapter(make, id, 3 * usize::from(id), &shapes[index]));
                        LoraSet::from(lora.collect::<Vec<_>>())
                    };
                    let experts = Experts {
                        gate_up: Linear::new(vec![make.matrix(&shapes[0], format)], None),
                        down: make.matrix(&shapes[1], format),
                        biases: is_biased.then(|| [outputs, 128].map(|width| make.matrix(&[STACK, 1, width], None))),
                        activation,
                        lora: [set(0), set(1)],
                    };
                    let x = tokens(make, mix, 128);
                    // One expert has more assignments than a tile holds.
                    let chosen: Vec<_> = (0..x.count()).flat_map(|_| [3, 4 + make.bits() % 4]).collect();
                    let wave = |wave| {
                        let own = chosen.iter().map(|&it| if it % wave_count == wave { it } else { Routing::SKIP });
                        make.ops.upload(&own.collect::<Vec<_>>(), &[x.count(), 2])
                    };
                    let waves = &mut (0..wave_count).map(wave).collect::<Vec<_>>().into_iter();
                    let weights = make.array(&[x.count(), 2], 0.5, 0.4, Dtype::F32);
                    vec![read(&make.ops.experts(&x, &weights, waves, &experts, 0.8, &make.tokens(x.count(), 128)))]
                });
            }
        }
    });
}
