//! Each `Extension`, on the CPU against the portable form.

use std::rc::Rc;

use tailrace_mlx::Dtype;
use tailrace_ops::{
    Activation, Attention, Conv, Experts, Fused, ImageMask, KvFormat, Linear, Pointwise, Projections, QueryScaling,
    Router, Scoring, SelectiveScan,
};

use crate::{
    attention::plain,
    harness::{Maker, compare_on_cpu, read, token_count},
    pool::{Layout, Pool},
    recurrent::{BATCHES, Slots},
};

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::Bf16];
const ACTIVATIONS: [(Activation, bool); 2] =
    [(Activation::SquaredRelu, false), (Activation::ClampedSwiglu { alpha: 1.702, limit: 0.8 }, true)];

#[test]
fn pointwise_functions_and_activations() {
    compare_on_cpu(&DTYPES, |comparison| {
        comparison.case("pointwise", |make| {
            let [x, factors] = [(); 2].map(|()| make.tokens(5, 37));
            let by_row = make.logits(5, 1, 2.0);
            [
                Pointwise::Scale(0.3),
                Pointwise::Multiply(&factors),
                Pointwise::Multiply(&by_row),
                Pointwise::SoftCap(0.7),
            ]
            .map(|function| read(&make.ops.pointwise(&x, function)))
            .into()
        });
        for (activation, gated) in ACTIVATIONS {
            comparison.case(format!("{activation:?}"), |make| {
                let linear = Linear::new(vec![make.matrix(&[74, 64], None)], None);
                let fused = Fused { activation: Some(activation), gated, ..Fused::default() };
                vec![read(&make.ops.linear(&make.tokens(5, 64), &linear, fused))]
            });
        }
    });
}

#[test]
fn scaled_biased_and_ungated_experts() {
    compare_on_cpu(&DTYPES, |comparison| {
        for ((activation, gated), count) in ACTIVATIONS.into_iter().flat_map(|kind| [(kind, 1), (kind, 90)]) {
            comparison.case(format!("{activation:?} over {count} tokens"), |make| {
                let outputs = if gated { 128 } else { 64 };
                let experts = Experts {
                    gate_up: Linear::new(vec![make.matrix(&[5, outputs, 96], None)], None),
                    down: make.matrix(&[5, 96, 64], None),
                    biases: Some([outputs, 96].map(|width| make.matrix(&[5, 1, width], None))),
                    activation,
                    lora: Default::default(),
                };
                let expert_scales = Some(make.array(&[5], 1.0, 0.5, Dtype::F32));
                let scoring = Scoring::Softmax;
                let router =
                    Router { top_k: 2, scoring, bias: None, groups: None, normalize: true, scale: 1.0, expert_scales };
                let routing = make.ops.route(&make.logits(count, 5, 3.0), &router);
                let waves = &mut std::iter::once(routing.experts);
                let [x, residual] = [(); 2].map(|()| make.tokens(count, 96));
                vec![read(&make.ops.experts(&x, &routing.weights, waves, &experts, 1.0, &residual))]
            });
        }
    });
}

#[test]
fn sinks_chunks_images_and_long_rope() {
    type Spec = fn(&Maker) -> Attention;
    let kinds: [(&str, Spec); 6] = [
        ("sinks", |make| Attention { sinks: Some(make.array(&[4], 2.0, 2.0, Dtype::F32)), ..plain(make, 4, 2, 32) }),
        ("chunks", |make| Attention { window: Some(24), chunked: true, ..plain(make, 4, 2, 32) }),
        ("images", |make| Attention { window: Some(20), images: ImageMask::Ahead, ..plain(make, 4, 2, 32) }),
        ("whole images", |make| Attention { window: Some(20), images: ImageMask::Whole, ..plain(make, 4, 2, 32) }),
        ("an offset", |make| Attention {
            query_scaling: Some(QueryScaling { beta: 0.5, period: 8, offset: 1 }),
            ..plain(make, 4, 2, 32)
        }),
        ("LongRoPE", |make| {
            let mut rope = make.ops.rope(&make.values(16, 0.1, 0.1), &[0; 16], 0, false, 1.2);
            rope.short_frequencies = Some(make.array(&[16], 0.1, 0.1, Dtype::F32));
            Attention { rope: Some(Rc::new(rope)), ..plain(make, 4, 2, 32) }
        }),
    ];
    let batches: [&[(usize, usize)]; 3] = [&[(700, 1)], &[(7, 1), (47, 1)], &[(0, 70), (30, 1), (90, 4), (70, 40)]];
    compare_on_cpu(&DTYPES, |comparison| {
        for ((name, spec), lengths) in kinds.into_iter().flat_map(|kind| batches.map(|batch| (kind, batch))) {
            comparison.case(format!("{name} over {lengths:?}"), |make| {
                let spec = spec(make);
                let (mut pool, mut sequences) =
                    Pool::with_history(make, &spec, KvFormat::Float, lengths, Layout::Scattered);
                for sequence in sequences.iter_mut().filter(|sequence| sequence.rows.len() > 1) {
                    sequence.images.push(sequence.kv_len + 1..sequence.end() - 1);
                }
                let [queries, keys, values] = [128, 64, 64].map(|width| make.tokens(token_count(lengths), width));
                let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
                let position = |index: usize| [index as i32, if index < 40 { -1 } else { index as i32 }, index as i32];
                vec![make.step(&mut pool.cache, &sequences, position, |batch| make.ops.attend(inputs, &spec, batch, 0))]
            });
        }
    });
}

#[test]
fn a_linear_convolution_and_the_selective_scan() {
    compare_on_cpu(&DTYPES, |comparison| {
        for batch in BATCHES {
            comparison.case(format!("conv over {batch:?}"), |make| {
                let mut conv = Conv::new(make.array(&[4, 76], 0.0, 1.0, Dtype::F32), None);
                conv.is_activated = false;
                let x = make.tokens(token_count(batch), 76);
                Slots::new(make, 76, [1, 1, 1]).step(batch, |batch| make.ops.conv(&x, &conv, batch, 0))
            });
            comparison.case(format!("scan over {batch:?}"), |make| {
                let rate = make.array(&[130, 20], -1.0, 0.9, Dtype::F32);
                let scan = SelectiveScan { rate, skip: make.array(&[130], 1.0, 0.9, Dtype::F32) };
                let inputs = [130, 130, 40].map(|width| make.tokens(token_count(batch), width));
                Slots::new(make, 8, scan.matrices())
                    .step(batch, |batch| make.ops.selective_scan(inputs.each_ref(), &scan, batch, 0))
            });
        }
    });
}
