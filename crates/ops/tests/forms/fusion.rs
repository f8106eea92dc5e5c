//! The portable form as Metal runs it, with elementwise ops fused.

use tailrace_mlx::{Dtype, fusing, pending_nodes};
use tailrace_ops::{Activation, Fused, Linear, SamplingParams};

use crate::{
    harness::{Maker, assert_within, portable, read},
    sampling::{GREEDY, reference, sample},
};

#[test]
fn one_trace_serves_other_shapes_and_parameters() {
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    let linear = Linear::new(vec![make.matrix(&[74, 64], None)], None);
    for (count, limit) in [(1, 0.8), (5, 0.8), (3, 0.3)] {
        let x = make.tokens(count, 64);
        let activation = Some(Activation::ClampedSwiglu { alpha: 1.702, limit });
        let run = || make.ops.linear(&x, &linear, Fused { activation, gated: true, ..Fused::default() });
        let apart = read(&run());
        let fused = fusing(run);
        let names: Vec<_> = pending_nodes([&fused.to_array()]).into_iter().map(|node| node.name).collect();
        assert!(names.len() == 3 && names[0].starts_with("Compiled"), "a matmul, a split and one more, not {names:?}");
        assert_within(&read(&fused), &apart, 1e-6);
    }
}

#[test]
fn fused_sampling_follows_the_definition() {
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    for count in [2, 40] {
        let params =
            |row| SamplingParams { temperature: 0.9, top_k: row % 2 * 20, top_p: 0.8, key: make.bits(), ..GREEDY };
        let row_params: Vec<_> = (0..count).map(params).collect();
        let logits = make.logits(count, 1001, 6.0);
        let expected: Vec<_> =
            read(&logits).chunks(1001).zip(&row_params).map(|(row, it)| reference(row, it)).collect();
        assert_eq!(fusing(|| sample(&make.ops, &logits, &row_params)), expected);
    }
}
