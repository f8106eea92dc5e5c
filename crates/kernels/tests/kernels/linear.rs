use std::f64::consts::PI;

use tailrace_kernels::{Activation, Floats, Linear, Matrix, Norm, Quantized, Rows};

use crate::{PRECISIONS, Precision, Random, Stored, assert_close, cpus, dot, rounding_cpus};

/// Bits and group size.
type Format = Option<(usize, usize)>;

struct Weights {
    cols: usize,
    format: Format,
    codes: Vec<u8>,
    /// The dense values, or the scales.
    values: Stored,
    biases: Stored,
    exact: Vec<f64>,
}

impl Weights {
    fn random(random: &mut Random, rows: usize, cols: usize, format: Format, precision: Precision) -> Self {
        let (bits, group) = format.unwrap_or((0, 1));
        let values = Stored::new(random.values(rows * cols / group, 0.2 / (1 << bits) as f32), precision);
        let biases = Stored::new(random.values(rows * cols / group, 0.1), precision);
        let codes: Vec<u8> = (0..rows * cols * bits / 8).map(|_| random.bits() as u8).collect();
        let scales = values.exact();
        let offsets = biases.exact();
        let bit = |at: usize| f64::from(codes[at / 8] >> (at % 8) & 1);
        let code = |index: usize| (0..bits).rev().fold(0.0, |code, place| 2.0 * code + bit(index * bits + place));
        let exact = match format {
            None => scales,
            Some(_) => (0..rows * cols).map(|at| scales[at / group] * code(at) + offsets[at / group]).collect(),
        };
        Self { cols, format, codes, values, biases, exact }
    }

    fn matrix(&self) -> Matrix<'_> {
        let codes = &self.codes;
        let scales = self.values.floats();
        let biases = self.biases.floats();
        match self.format {
            None => Matrix::dense(scales, self.cols),
            Some((bits, group)) => Matrix::quantized(Quantized::affine(codes, scales, biases, bits, group), self.cols),
        }
    }
}

fn matmul(input: &[f32], parts: &[Weights]) -> Vec<f64> {
    let rows = || parts.iter().flat_map(|part| part.exact.chunks(part.cols));
    input.chunks(parts[0].cols).flat_map(|token| rows().map(move |row| dot(token, row))).collect()
}

fn check(linear: &Linear, expected: &[f64], tolerance: f64, case: &str) {
    // Those that round nothing are tested where the tolerance is too tight for the others.
    for cpu in if tolerance > 1e-5 { rounding_cpus() } else { cpus() } {
        let mut out = vec![f32::NAN; expected.len()];
        cpu.linear(linear, &mut out);
        assert_close(&out, expected, tolerance, case);
    }
}

#[test]
fn every_format_at_every_tile_edge() {
    let mut random = Random(1);
    let quantized = [(2, 64), (3, 32), (4, 32), (4, 64), (4, 128), (5, 64), (6, 128), (8, 32), (8, 64)];
    for format in quantized.map(Some).into_iter().chain([None]) {
        for precision in PRECISIONS {
            let unit = format.map_or(1, |(_, group)| group);
            for (tokens, rows, cols) in
                [(1, 101, 640), (2, 7, 67), (7, 50, 24), (21, 5, 1152), (28, 59, 91), (41, 53, 592)]
            {
                let cols = usize::next_multiple_of(cols, unit);
                let parts = [Weights::random(&mut random, rows, cols, format, precision)];
                let input = random.values(tokens * cols, 1.0);
                let tolerance = match format {
                    Some((4, _)) if precision != Precision::F32 => 2e-2,
                    Some(_) if precision != Precision::F32 => 1e-4,
                    None if precision != Precision::F32 && tokens > 32 => 3e-4,
                    _ => 1e-5,
                };
                let case = format!("{format:?} {precision:?} {tokens}x{rows}x{cols}");
                let weights = [parts[0].matrix()];
                check(&Linear::new(Rows::new(&input, cols), &weights), &matmul(&input, &parts), tolerance, &case);
            }
        }
    }
}

#[test]
fn f32_scales_and_groups_of_16_are_multiplied_as_integers_in_a_16_bit_model() {
    let mut random = Random(7);
    let mixes: [&[(usize, usize)]; 5] = [&[(6, 16)], &[(4, 16)], &[(5, 32)], &[(4, 32)], &[(5, 32), (5, 32), (6, 16)]];
    for formats in mixes {
        for (tokens, rows, cols) in [(1, 101, 640), (3, 7, 96), (7, 50, 32), (41, 53, 1152)] {
            let part = |&format| Weights::random(&mut random, rows, cols, Some(format), Precision::F32);
            let parts: Vec<Weights> = formats.iter().map(part).collect();
            let weights: Vec<Matrix> = parts.iter().map(Weights::matrix).collect();
            let width = rows * parts.len();
            let input = random.values(tokens * cols, 1.0);
            let bias = random.values(width, 1.0);
            let residual = random.values(tokens * width, 1.0);
            let products = matmul(&input, &parts).into_iter().enumerate();
            let expected: Vec<f64> =
                products.map(|(at, sum)| sum + f64::from(bias[at % width] + residual[at])).collect();
            let bare = Linear::new(Rows::new(&input, cols), &weights);
            let linear = Linear { bias: Some(&bias), residual: Some(Rows::new(&residual, width)), ..bare };
            let case = format!("{formats:?} {tokens}x{rows}x{cols}");
            check(&linear, &expected, 1e-5, &case);
            check(&linear, &expected, if formats[0].0 == 4 { 2e-2 } else { 1e-4 }, &case);
        }
    }
}

#[test]
fn the_largest_codes_and_values_do_not_overflow() {
    let ones = Stored::new(vec![1.0; 8], Precision::Bf16);
    let zeros = Stored::new(vec![0.0; 8], Precision::Bf16);
    for (bits, tokens, value) in [(4, 1, 1.0), (4, 40, 1.0), (4, 40, -1.0), (8, 1, -1.0), (8, 40, 1.0)] {
        let codes = &vec![0xff; 128 * bits];
        let input = vec![value; tokens * 128];
        let values = Quantized::affine(codes, ones.floats(), zeros.floats(), bits, 128);
        let expected = vec![f64::from(value) * 128.0 * f64::from((1 << bits) - 1); tokens * 8];
        check(&Linear::new(Rows::new(&input, 128), &[Matrix::quantized(values, 128)]), &expected, 2e-5, "extremes");
    }
}

#[test]
fn fixed_point_holds_for_aligned_vectors_of_any_size() {
    for size in [1e-9, 1.0, 1e9] {
        let mut spike = vec![0.0; 512];
        spike[300] = -size;
        for row in [vec![size; 512], spike] {
            let weights = Stored::new(row.clone(), Precision::Bf16);
            let input = row.repeat(40);
            let matrix = [Matrix::dense(weights.floats(), 512)];
            check(&Linear::new(Rows::new(&input, 512), &matrix), &[dot(&row, &weights.exact()); 40], 5e-4, "aligned");
        }
    }
}

#[test]
fn a_nan_reaches_its_own_tokens_outputs_and_no_others() {
    let mut random = Random(2);
    for (format, tokens) in [(Some((4, 64)), 3), (Some((4, 64)), 30), (Some((8, 64)), 3), (None, 30), (None, 40)] {
        let weights = Weights::random(&mut random, 10, 192, format, Precision::Bf16);
        let mut input = random.values(tokens * 192, 1.0);
        input[192 + 70] = f32::NAN;
        input[2 * 192..3 * 192].fill(0.0);
        for cpu in rounding_cpus() {
            let mut out = vec![0.0; tokens * 10];
            cpu.linear(&Linear::new(Rows::new(&input, 192), &[weights.matrix()]), &mut out);
            assert!(out.iter().enumerate().all(|(at, value)| value.is_nan() == (at / 10 == 1)), "{format:?}: {out:?}");
        }
    }
}

#[test]
fn mixed_parts_with_everything_fused() {
    let mut random = Random(3);
    let cols = 64;
    let half = 53;
    for (tokens, formats) in
        [(3, [Some((4, 64)), None]), (530, [Some((4, 32)), Some((6, 32))]), (40, [Some((5, 32)), Some((6, 32))])]
    {
        let parts = [(31, formats[0]), (75, formats[1])];
        let parts = parts.map(|(rows, format)| Weights::random(&mut random, rows, cols, format, Precision::F16));
        let [input, weight, bias, residual] =
            [tokens * cols, cols, 2 * half, tokens * half].map(|count| random.values(count, 1.0));
        let normed = input.chunks(cols).flat_map(|token| {
            let size = (token.iter().map(|x| x * x).sum::<f32>() / cols as f32 + 1e-5).sqrt();
            token.iter().zip(&weight).map(move |(x, weight)| x / size * weight)
        });
        let sums = matmul(&normed.collect::<Vec<_>>(), &parts);
        let expected = (0..tokens * half).map(|at| {
            let [gate, up] =
                [at % half, at % half + half].map(|col| sums[at / half * 2 * half + col] + f64::from(bias[col]));
            f64::from(residual[at]) + 0.5 * up * gate / (1.0 + (-gate).exp())
        });
        let weights = parts.each_ref().map(Weights::matrix);
        let linear = Linear {
            norm: Some(Norm { centered: false, span: cols, eps: 1e-5, weight: &weight, bias: None }),
            bias: Some(&bias),
            activation: Some(Activation::Silu),
            gated: true,
            scale: 0.5,
            residual: Some(Rows::new(&residual, half)),
            ..Linear::new(Rows::new(&input, cols), &weights)
        };
        check(&linear, &expected.collect::<Vec<_>>(), 1e-4, "fused");
    }
}

/// The normal distribution's integral up to `x`, by the midpoint rule.
fn normal_below(x: f64) -> f64 {
    let step = x.clamp(-8.0, 8.0) / 4000.0;
    0.5 + (0..4000).map(|at| (-((f64::from(at) + 0.5) * step).powi(2) / 2.0).exp()).sum::<f64>() * step
        / (2.0 * PI).sqrt()
}

#[test]
fn activations_hold_over_their_whole_range() {
    let inputs: Vec<f32> = (-40..=40).map(|at| at as f32 * 0.23).chain([-1e4, -100.0, 100.0, 1e4]).collect();
    let weights = [Matrix::dense(Floats::F32(&inputs), 1)];
    for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
        let exact = |x: f64| match activation {
            Activation::Silu => x / (1.0 + (-x).exp()),
            Activation::Gelu => x * normal_below(x),
            Activation::GeluTanh => 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
            other => unreachable!("{other:?} is compared with its portable form"),
        };
        for cpu in cpus() {
            let mut out = vec![0.0; inputs.len()];
            cpu.linear(
                &Linear { activation: Some(activation), ..Linear::new(Rows::new(&[1.0], 1), &weights) },
                &mut out,
            );
            for (&x, got) in inputs.iter().zip(out) {
                assert!((f64::from(got) - exact(x.into())).abs() < 3e-6, "{activation:?}({x}) gave {got}");
            }
        }
    }
}
