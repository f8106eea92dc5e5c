use tailrace_mlx::Dtype;
use tailrace_ops::{Activation, AroundNorm, Fused, HiddenStates, Linear, Token};

use crate::harness::{Comparison, DTYPES, Format, compare, no_cache, read, sequences, text_position};

/// Its limit is low enough to bind.
pub const CLAMPED_SWIGLU: Activation = Activation::ClampedSwiglu { alpha: 1.702, limit: 0.8 };
const FORMATS: [Format; 9] = [
    None,
    Some((2, 64)),
    Some((3, 32)),
    Some((4, 32)),
    Some((4, 64)),
    Some((4, 128)),
    Some((5, 128)),
    Some((6, 64)),
    Some((8, 64)),
];

/// The three ways in which a layer uses a matmul.
fn layer_matmuls(comparison: &mut Comparison, count: usize, [rows, columns]: [usize; 2], format: Format) {
    comparison.case(format!("{count} tokens by {rows}x{columns} {format:?}"), |make| {
        let linear = Linear::new(vec![make.matrix(&[rows, columns], format)], None);
        let x = make.tokens(count, columns);
        let residual = make.tokens(count, rows);
        let norm = make.norm(false, columns, columns);
        let normed = Fused { norm: Some(&norm), ..Fused::default() };
        let uses = [
            Fused { f32_output: true, ..normed },
            Fused { activation: Some(Activation::Silu), gated: true, ..normed },
            Fused { residual: Some(&residual), ..Fused::default() },
        ];
        uses.map(|fused| read(&make.ops.linear(&x, &linear, fused))).into()
    });
}

#[test]
fn matmuls_in_every_format() {
    compare(&DTYPES, |comparison| {
        for format in FORMATS {
            for count in [1, 3, 8, 13, 19, 70] {
                layer_matmuls(comparison, count, [38, 256], format);
            }
        }
        for count in [1, 2, 33] {
            comparison.falling_back(|comparison| layer_matmuls(comparison, count, [50, 27], None));
            layer_matmuls(comparison, count, [64, 96], Some((4, 32)));
            layer_matmuls(comparison, count, [32, 960], Some((4, 64)));
        }
        // Several blocks of rows and of tokens, and columns that do not split evenly.
        layer_matmuls(comparison, 135, [200, 640], Some((4, 64)));
    });
}

#[test]
#[ignore = "slow on a CPU"]
fn matmuls_at_real_shapes() {
    compare(&[Dtype::Bf16], |comparison| {
        for shape in [[1600, 960], [960, 2560], [4096, 1024], [4096, 4096], [24576, 1024], [1024, 12288]] {
            for (count, format) in
                [1, 8, 32, 64, 130, 400].into_iter().flat_map(|count| [(count, None), (count, Some((4, 64)))])
            {
                layer_matmuls(comparison, count, shape, format);
            }
        }
    });
}

#[test]
fn everything_fused_around_a_matmul() {
    let layouts: [&[(usize, Format)]; 3] =
        [&[(64, None)], &[(64, Some((4, 64)))], &[(16, Some((8, 32))), (17, None), (31, Some((3, 64)))]];
    compare(&DTYPES, |comparison| {
        for (parts, count) in layouts.into_iter().flat_map(|parts| [1, 5, 80].map(|count| (parts, count))) {
            for (activation, gated) in
                [(Activation::Gelu, false), (Activation::GeluTanh, true), (Activation::Silu, false)]
            {
                comparison.case(format!("{count} tokens, {parts:?}, {activation:?}"), |make| {
                    let parts = parts.iter().map(|&(rows, format)| make.matrix(&[rows, 128], format)).collect();
                    let linear = Linear::new(parts, Some(make.vector(64, 0.0)));
                    let norm = make.norm(true, 128, 128);
                    let residual = make.tokens(count, if gated { 32 } else { 64 });
                    let [_, gate] = make.logits(count, 4, 2.0).split([3, 1]);
                    let norm = Some(&norm);
                    let activation = Some(activation);
                    let gate = Some(&gate);
                    let residual = Some(&residual);
                    let fused = Fused { norm, activation, gated, scale: 0.7, gate, residual, f32_output: false };
                    vec![read(&make.ops.linear(&make.tokens(count, 128), &linear, fused))]
                });
            }
        }
    });
}

/// With no bias or residual, which Hopper's kernel must not take for SwiGLU.
#[test]
fn squared_relu_and_clamped_swiglu() {
    compare(&DTYPES, |comparison| {
        for (count, format) in [1, 20].into_iter().flat_map(|count| [(count, None), (count, Some((4, 64)))]) {
            comparison.case(format!("{count} tokens, {format:?}"), |make| {
                let linear = Linear::new(vec![make.matrix(&[74, 128], format)], None);
                let x = make.tokens(count, 128);
                let uses = [(Activation::SquaredRelu, false), (CLAMPED_SWIGLU, true)];
                let fused = uses.map(|(it, gated)| Fused { activation: Some(it), gated, ..Fused::default() });
                fused.map(|fused| read(&make.ops.linear(&x, &linear, fused))).into()
            });
        }
    });
}

#[test]
fn matmuls_by_head() {
    compare(&DTYPES, |comparison| {
        for (count, passed, format) in [(1, 16, None), (9, 0, None), (1, 0, Some((4, 32))), (70, 16, Some((4, 64)))] {
            comparison.case(format!("{count} tokens passing {passed}, {format:?}"), |make| {
                let stack = make.matrix(&[3, 48, 64], format);
                vec![read(&make.ops.linear_by_head(&make.tokens(count, 3 * (64 + passed)), &stack))]
            });
        }
    });
}

#[test]
fn norms() {
    compare(&DTYPES, |comparison| {
        for (centered, span, length) in
            [(false, 120, 120), (true, 120, 120), (true, 30, 30), (false, 24, 24), (false, 40, 120)]
        {
            comparison.case(format!("centred {centered}, span {span}, {length} weights"), |make| {
                let x = make.tokens(7, 120);
                let other = make.tokens(7, 120);
                let norm = make.norm(centered, span, length);
                let plain = AroundNorm::default();
                let other = Some(&other);
                let arounds = [
                    plain,
                    AroundNorm { gate_before: other, ..plain },
                    AroundNorm { gate_after: other, ..plain },
                    AroundNorm { residual: other, ..plain },
                    AroundNorm { residual: other, scale: Some(0.3), ..plain },
                ];
                arounds.map(|around| read(&make.ops.norm(&x, &norm, around))).into()
            });
        }
    });
}

#[test]
fn a_norm_and_the_logits_after_it() {
    compare(&DTYPES, |comparison| {
        for (centered, format) in [(false, None), (false, Some((8, 64))), (true, None)] {
            comparison.case(format!("centred {centered}, {format:?}"), |make| {
                let linear = Linear::new(vec![make.matrix(&[20, 1088], format)], Some(make.vector(20, 0.0)));
                let norm = make.norm(centered, 1088, 1088);
                let both = [1, 7, 30].map(|count| make.ops.norm_and_logits(&make.tokens(count, 1088), &norm, &linear));
                both.as_flattened().iter().map(read).collect()
            });
        }
    });
}

#[test]
fn stock_ops_can_come_between_tuned_ones() {
    compare(&DTYPES, |comparison| {
        comparison.case("a lazy, transposed input", |make| {
            let linear = Linear::new(vec![make.matrix(&[32, 32], None)], None);
            let [left, right] = make.tokens(32, 64).split([32, 32]);
            let first = make.ops.linear(&left, &linear, Fused::default());
            let stock = HiddenStates::new((first.to_array().tanh() + right.to_array()).transpose(&[1, 0]));
            let second = make.ops.linear(&stock, &linear, Fused { residual: Some(&first), ..Fused::default() });
            vec![second.to_array().abs().to_vec(), read(&first)]
        });
    });
}

#[test]
fn embeddings_and_row_selection() {
    compare(&DTYPES, |comparison| {
        for format in FORMATS {
            comparison.case(format!("{format:?}"), |make| {
                let table = make.matrix(&[40, 128], format);
                let mut cache = no_cache(&make.ops);
                let mut batch = tailrace_ops::Batch {
                    sequences: sequences(&[(0, 4)]),
                    tokens: vec![Token::Id(39), Token::Sampled(1), Token::Id(0), Token::Sampled(0)],
                    positions: (0..4).map(text_position).collect(),
                    last_sampled: Some(make.ops.upload(&[7u32, 21], &[2])),
                    ..tailrace_ops::Batch::new(&mut cache)
                };
                let embedded = make.ops.step(&mut batch, |batch| make.ops.embed(&table, 1.5, batch));
                assert_eq!(make.ops.select_rows(&embedded, &[]).count(), 0);
                vec![read(&embedded), read(&make.ops.select_rows(&make.tokens(5, 33), &[4, 0, 4]))]
            });
        }
    });
}
