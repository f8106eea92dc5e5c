//! Matrices in the block formats or with fine scales. The oracle is MLX's own mode where the portable form reads the
//! format, and otherwise the dense weights.

use tailrace_mlx::Dtype;
use tailrace_ops::{Activation, Batch, BlockFormat, Experts, Fused, HiddenStates, Linear, Token};

use crate::{
    encodings::Encoding::{self, Affine, Blocks, Fp8ByRow},
    harness::{Comparison, DTYPES, Maker, compare, no_cache, read, sequences, text_position, tuned},
};

/// The second ends within a step of CUDA's kernels, and has an odd number of scales.
const WIDTHS: [usize; 2] = [768, 352];
/// On Hopper, such rows take their scales in several turns.
const LONG_WIDTHS: [usize; 2] = [2304, 2208];

#[test]
fn fp8() {
    check(&[Blocks(BlockFormat::Fp8 { group: 128 }), Blocks(BlockFormat::Fp8 { group: 32 }), Fp8ByRow]);
}

#[test]
fn fp4() {
    check(&[BlockFormat::Mxfp4, BlockFormat::Nvfp4].map(Blocks));
}

#[test]
fn fine_scales() {
    let affine = |(bits, group, has_f32_scales)| Affine { bits, group, has_f32_scales };
    check(&[(4, 128, true), (3, 32, true), (8, 16, true), (4, 16, false)].map(affine));
}

#[test]
fn symmetric_blocks() {
    check(&[4, 5, 8].map(|bits| Blocks(BlockFormat::Symmetric { bits })));
}

#[test]
fn superblocks() {
    let superblocks = |(bits, group, has_biases)| Blocks(BlockFormat::Superblocks { bits, group, has_biases });
    check(&[(4, 32, true), (5, 32, true), (6, 16, false)].map(superblocks));
}

#[test]
fn affine_experts_may_end_within_a_step() {
    let encoding = Affine { bits: 4, group: 32, has_f32_scales: false };
    compare(&[Dtype::Bf16], |comparison| experts(comparison, encoding, LONG_WIDTHS[1]));
}

#[test]
fn parts_of_different_formats_write_side_by_side() {
    let q4_k = Blocks(BlockFormat::Superblocks { bits: 4, group: 32, has_biases: true });
    let q6_k = Blocks(BlockFormat::Superblocks { bits: 6, group: 16, has_biases: false });
    compare(&DTYPES[..2], |comparison| {
        for (second, count) in [q6_k, Blocks(BlockFormat::Nvfp4)].into_iter().flat_map(|it| [(it, 3), (it, 20)]) {
            comparison.case(format!("{count} tokens, {second:?}"), |make| {
                let parts = vec![q4_k.matrix(make, &[21, 512]), second.matrix(make, &[17, 512])];
                let linear = Linear::new(parts, Some(make.vector(38, 0.0)));
                let norm = make.norm(false, 512, 512);
                let residual = make.tokens(count, 38);
                let uses = [
                    Fused { norm: Some(&norm), residual: Some(&residual), ..Fused::default() },
                    Fused { activation: Some(Activation::Silu), gated: true, ..Fused::default() },
                ];
                uses.map(|fused| read(&make.ops.linear(&make.tokens(count, 512), &linear, fused))).into()
            });
        }
    });
}

/// On Hopper, a block of the fused kernel then takes several tiles of rows, and few tokens have a kernel of their own.
#[test]
fn tall_matrices_with_a_few_tokens() {
    let affine = |bits| Affine { bits, group: 64, has_f32_scales: false };
    compare(&[Dtype::Bf16], |comparison| {
        for (encoding, columns) in [
            (affine(4), 192),
            (affine(8), 64),
            (Blocks(BlockFormat::Mxfp4), 96),
            (Blocks(BlockFormat::Symmetric { bits: 4 }), 416),
        ] {
            comparison.case(format!("{encoding:?}"), |make| {
                let linear = Linear::new(vec![encoding.matrix(make, &[17_002, columns])], None);
                let norm = make.norm(false, columns, columns);
                let fused =
                    Fused { norm: Some(&norm), activation: Some(Activation::Silu), gated: true, ..Fused::default() };
                [1, 4, 8].map(|count| read(&make.ops.linear(&make.tokens(count, columns), &linear, fused))).into()
            });
        }
    });
}

fn check(encodings: &[Encoding]) {
    for &encoding in encodings {
        // The narrower of those that fit, since it is the harder.
        let [width, long_width] = [WIDTHS, LONG_WIDTHS].map(|it| it[usize::from(encoding.fits(it[1]))]);
        compare(&DTYPES[..2], |comparison| {
            layers(comparison, encoding, width);
            experts(comparison, encoding, long_width);
            embedding(comparison, encoding, width);
        });
        for dtype in [Dtype::Bf16, Dtype::F16] {
            weights_are_rounded_once(encoding, dtype);
        }
    }
}

fn layers(comparison: &mut Comparison, encoding: Encoding, columns: usize) {
    for count in [3, 13, 19, 70] {
        comparison.case(format!("{count} tokens by {columns} columns, {encoding:?}"), |make| {
            let linear = Linear::new(vec![encoding.matrix(make, &[46, columns])], None);
            let norm = make.norm(false, columns, columns);
            let fused =
                Fused { norm: Some(&norm), activation: Some(Activation::Silu), gated: true, ..Fused::default() };
            let stack = encoding.matrix(make, &[2, 5, columns]);
            let by_head = make.ops.linear_by_head(&make.tokens(count, 2 * columns), &stack);
            vec![read(&make.ops.linear(&make.tokens(count, columns), &linear, fused)), read(&by_head)]
        });
    }
}

fn experts(comparison: &mut Comparison, encoding: Encoding, hidden: usize) {
    // On CUDA, only the last is sorted by expert.
    for count in [1, 4, 17] {
        comparison.case(format!("{count} tokens through experts, {encoding:?}"), |make| {
            let down = if encoding.fits(32) { encoding } else { Fp8ByRow };
            let experts = Experts {
                gate_up: Linear::new(vec![encoding.matrix(make, &[3, 64, hidden])], None),
                down: down.matrix(make, &[3, 21, 32]),
                lora: Default::default(),
                biases: None,
                activation: Activation::Silu,
            };
            let chosen: Vec<u32> = (0..2 * count as u32).map(|at| (at + 1) % 3).collect();
            let waves = &mut std::iter::once(make.ops.upload(&chosen, &[count, 2]));
            let weights = make.array(&[count, 2], 0.5, 0.4, Dtype::F32);
            let [x, residual] = [hidden, 21].map(|width| make.tokens(count, width));
            vec![read(&make.ops.experts(&x, &weights, waves, &experts, 1.0, &residual))]
        });
    }
}

fn embedding(comparison: &mut Comparison, encoding: Encoding, columns: usize) {
    comparison.case(format!("embedding, {encoding:?}"), |make| {
        let table = encoding.matrix(make, &[11, columns]);
        let mut cache = no_cache(&make.ops);
        let mut batch = Batch {
            sequences: sequences(&[(0, 3)]),
            tokens: [10, 0, 3].map(Token::Id).into(),
            positions: (0..3).map(text_position).collect(),
            ..Batch::new(&mut cache)
        };
        vec![read(&make.ops.step(&mut batch, |batch| make.ops.embed(&table, 1.5, batch)))]
    });
}

/// Each token picks out one column, so the results are the weights as the kernel has them. The counts reach CUDA's
/// fused kernel, its tiles, and cuBLASLt.
fn weights_are_rounded_once(encoding: Encoding, dtype: Dtype) {
    const ROWS: usize = 12;
    const COLUMNS: usize = 512;
    let make = Maker::new(tuned(dtype), dtype);
    let (matrix, weights) = encoding.with_weights(&make, &[ROWS, COLUMNS]);
    let linear = Linear::new(vec![matrix], None);
    let rounding = if dtype == Dtype::Bf16 { 1.0 / 256.0 } else { 1.0 / 2048.0 };
    // A CPU multiplies FP8 in fixed point.
    let slack = weights.iter().fold(0.0, |most, weight| weight.abs().max(most)) / 8192.0;
    for tokens in [0..8, 8..16, 16..24, 24..32, 0..40, 0..400] {
        let picked: Vec<usize> = tokens.map(|token| token * 37 % COLUMNS).collect();
        let ones: Vec<f32> = picked.iter().flat_map(|&one| (0..COLUMNS).map(move |at| f32::from(at == one))).collect();
        let x = HiddenStates::new(make.ops.upload_as(&ones, &[picked.len(), COLUMNS], make.ops.activation_dtype()));
        let results = read(&make.ops.linear(&x, &linear, Fused { f32_output: true, ..Fused::default() }));
        for (at, result) in results.into_iter().enumerate() {
            let weight = weights[at % ROWS * COLUMNS + picked[at / ROWS]];
            let is_close = (result - weight).abs() <= rounding * weight.abs() + slack;
            assert!(is_close, "{encoding:?} in {dtype}, {} tokens: {result} for {weight}", picked.len());
        }
    }
}
