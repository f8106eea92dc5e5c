use tailrace_mlx::{Dtype, device::Device};
use tailrace_ops::{Activation, Batch, Experts, Groups, HiddenStates, Linear, Router, RouterTap, Routing, Scoring};

use crate::{
    dense::CLAMPED_SWIGLU,
    harness::{Comparison, DTYPES, Format, Maker, both_forms, compare, no_cache, read, tuned},
};

#[test]
fn routing_of_every_kind() {
    let groups = |ranked_by| Some(Groups { count: 4, kept: 2, ranked_by });
    let kinds = [
        (Scoring::Softmax, false, None, false),
        (Scoring::Softmax, false, groups(1), true),
        (Scoring::Sigmoid, true, groups(2), true),
        (Scoring::Sigmoid, true, None, false),
        (Scoring::SparseMixer { jitter: 0.2 }, false, None, false),
    ];
    compare(&[Dtype::F32], |comparison| {
        for (scoring, biased, groups, normalize) in kinds {
            for (count, experts, top_k) in [(1, 8, 2), (40, 60, 4), (3, 256, 8)] {
                comparison.case(format!("{scoring:?} {groups:?}, {top_k} of {experts}"), |make| {
                    let bias = biased.then(|| make.array(&[experts], 0.0, 0.2, Dtype::F32));
                    let expert_scales = normalize.then(|| make.array(&[experts], 1.0, 0.5, Dtype::F32));
                    let [logits, _] = make.logits(count, experts + 1, 3.0).split([experts, 1]);
                    let routing = make
                        .ops
                        .route(&logits, &Router { top_k, scoring, bias, groups, normalize, scale: 1.5, expert_scales });
                    let mut dense = vec![0.0; count * experts];
                    let assignments = routing.experts.to_vec::<u32>().into_iter().zip(routing.weights.to_vec::<f32>());
                    for (at, (expert, weight)) in assignments.enumerate() {
                        dense[at / top_k * experts + expert as usize] += weight;
                    }
                    vec![dense]
                });
            }
        }
    });
}

#[test]
fn a_tap_pins_routes_that_rounding_flipped_and_no_others() {
    let router = Router {
        top_k: 1,
        scoring: Scoring::Softmax,
        bias: None,
        groups: None,
        normalize: true,
        scale: 1.0,
        expert_scales: None,
    };
    for ops in both_forms() {
        let tap = RouterTap::default();
        ops.tap_routers(tap.clone());
        let route = |rows: &[[f32; 3]]| {
            let logits = HiddenStates::new(ops.upload(rows.as_flattened(), &[rows.len(), 3]));
            let mut experts = Vec::new();
            ops.step(&mut Batch::new(&mut no_cache(&ops)), |_| {
                experts = ops.route(&logits, &router).experts.to_vec::<u32>();
                logits.clone()
            });
            experts
        };
        assert_eq!(route(&[[2.0, 1.99, 0.0], [0.0, 1.0, 3.0]]), [0, 2]);
        tap.pin();
        // Rounded alike, a flipped near-tie, and logits that are plainly wrong.
        assert_eq!(route(&[[0.0, 1.01, 3.0], [1.99, 2.0, 0.0], [1.0, 2.0, 0.0]]), [2, 0, 1]);
        assert_eq!(tap.flips(), 1);
    }
}

#[derive(Debug, Clone, Copy)]
struct Kind {
    activation: Activation,
    is_gated: bool,
    has_biases: bool,
    has_residual: bool,
}

const SWIGLU: Kind = Kind { activation: Activation::Silu, is_gated: true, has_biases: false, has_residual: true };

fn check(comparison: &mut Comparison, count: usize, shape: [usize; 4], parts: &[Format], in_waves: bool) {
    check_kind(comparison, SWIGLU, count, shape, parts, in_waves);
}

fn check_kind(
    comparison: &mut Comparison,
    kind: Kind,
    count: usize,
    [stack, top_k, inner, hidden]: [usize; 4],
    parts: &[Format],
    in_waves: bool,
) {
    comparison.case(
        format!("{kind:?}, {count} tokens, {top_k} of {stack}x{inner}x{hidden}, {parts:?}, in waves {in_waves}"),
        |make| {
            let outputs = if kind.is_gated { 2 * inner } else { inner };
            let gate_up =
                parts.iter().map(|&format| make.matrix(&[stack, outputs / parts.len(), hidden], format)).collect();
            let down = make.matrix(&[stack, hidden, inner], parts[0]);
            let experts = Experts {
                gate_up: Linear::new(gate_up, None),
                lora: Default::default(),
                down,
                biases: kind.has_biases.then(|| [outputs, hidden].map(|width| make.matrix(&[stack, 1, width], None))),
                activation: kind.activation,
            };
            let mut assignments = Vec::new();
            for token in 0..count {
                // Some experts are far busier than the others.
                let first = if token % 3 == 2 { 0 } else { make.bits() as usize };
                assignments.extend((0..top_k).map(|at| ((first + at) % stack) as u32));
            }
            let wave_count = if in_waves { 3 } else { 1 };
            let wave = |wave: u32| {
                let own =
                    assignments.iter().map(|&expert| if expert % wave_count == wave { expert } else { Routing::SKIP });
                make.ops.upload(&own.collect::<Vec<_>>(), &[count, top_k])
            };
            let waves = &mut (0..wave_count).map(wave).collect::<Vec<_>>().into_iter();
            let weights = make.array(&[count, top_k], 0.5, 0.4, Dtype::F32);
            let [x, residual] = [(); 2].map(|()| make.tokens(count, hidden));
            vec![read(&make.ops.experts(&x, &weights, waves, &experts, 0.8, kind.has_residual.then_some(&residual)))]
        },
    );
}

#[test]
fn experts_in_every_format() {
    let layouts: [&[Format]; 4] = [&[None], &[Some((4, 64))], &[Some((8, 32))], &[Some((6, 32)), Some((4, 64))]];
    compare(&DTYPES, |comparison| {
        for parts in layouts {
            for (count, in_waves) in [(1, false), (1, true), (13, false), (17, false), (90, false), (90, true)] {
                check(comparison, count, [5, 2, 64, 128], parts, in_waves);
            }
        }
        // Few assignments for most experts, which CUDA's fused kernel groups by itself.
        for (count, parts, in_waves) in [(7, layouts[0], true), (70, layouts[1], false), (70, layouts[0], true)] {
            check(comparison, count, [72, 2, 64, 64], parts, in_waves);
        }
        // Whole steps of Hopper's kernel in both projections.
        for (count, parts, in_waves) in
            [(17, layouts[1], false), (140, layouts[1], true), (40, &[Some((8, 32)); 2], false)]
        {
            check(comparison, count, [3, 2, 128, 128], parts, in_waves);
        }
    });
}

/// Drafts rely on it. A CPU does the same only within a step that has them.
#[test]
fn on_cuda_a_tokens_result_has_the_same_bits_among_up_to_sixteen() {
    if Device::best() != Device::Cuda {
        return;
    }
    for format in [None, Some((4, 64))] {
        let make = Maker::new(tuned(Dtype::Bf16), Dtype::Bf16);
        let ops = &make.ops;
        let experts = Experts {
            gate_up: Linear::new(vec![make.matrix(&[5, 256, 1280], format)], None),
            lora: Default::default(),
            down: make.matrix(&[5, 1280, 128], format),
            biases: None,
            activation: Activation::Silu,
        };
        let x = make.tokens(16, 1280);
        let run = |rows: &[usize]| {
            let chosen: Vec<_> = rows.iter().flat_map(|&row| [row as u32 % 3, 3, 4]).collect();
            let waves = &mut [ops.upload(&chosen, &[rows.len(), 3])].into_iter();
            let weights = ops.upload(&vec![0.3f32; chosen.len()], &[rows.len(), 3]);
            read(&ops.experts(&ops.select_rows(&x, rows), &weights, waves, &experts, 1.0, None))
        };
        let rows: Vec<_> = (0..16).collect();
        assert_eq!(run(&rows), rows.chunks(1).flat_map(run).collect::<Vec<_>>(), "{format:?}");
    }
}

#[test]
fn biased_clamped_and_ungated_experts() {
    let kinds = [
        Kind { activation: CLAMPED_SWIGLU, has_biases: true, ..SWIGLU },
        Kind { activation: Activation::SquaredRelu, is_gated: false, has_residual: false, ..SWIGLU },
        Kind { is_gated: false, has_biases: true, ..SWIGLU },
    ];
    // Whole steps of Hopper's kernel in neither projection, in one, and in both.
    let layouts = [(None, 64, 96), (Some((4, 32)), 96, 128), (Some((4, 32)), 128, 96), (Some((4, 32)), 128, 128)];
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        for (kind, (format, inner, hidden)) in kinds.into_iter().flat_map(|kind| layouts.map(|it| (kind, it))) {
            for (count, in_waves) in [(1, true), (17, false), (17, true)] {
                check_kind(comparison, kind, count, [4, 2, inner, hidden], &[format], in_waves);
            }
        }
    });
}

#[test]
#[ignore = "slow on a CPU"]
fn experts_at_real_shapes() {
    compare(&[Dtype::Bf16], |comparison| {
        for (count, format) in [(1, None), (100, None), (1, Some((4, 64))), (8, Some((4, 64))), (270, Some((4, 64)))] {
            check(comparison, count, [16, 8, 768, 2048], &[format], false);
            check(comparison, count, [16, 6, 512, 1536], &[format], false);
        }
    });
}
