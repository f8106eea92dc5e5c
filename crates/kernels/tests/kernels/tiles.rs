//! Every kind of code and of scale, as rows and interleaved.

use half::f16;
use tailrace_kernels::{Activation, CodeKind, Cpu, Factors, Floats, Linear, Matrix, Quantized, Rows};

use crate::{Random, assert_close, cpus, dot, rounding_cpus};

#[derive(Debug, Clone, Copy)]
enum Scales {
    F16,
    F32,
    Exponents,
    E4m3,
    Multiples,
}

#[derive(Debug, Clone, Copy)]
struct Format {
    kind: CodeKind,
    bits: usize,
    group: usize,
    scales: Scales,
    has_biases: bool,
}

const fn integers(bits: usize, group: usize, scales: Scales, has_biases: bool) -> Format {
    Format { kind: CodeKind::Integer, bits, group, scales, has_biases }
}

const MXFP4: Format = Format { kind: CodeKind::E2m1, ..integers(4, 32, Scales::Exponents, false) };
const FP8: Format = Format { kind: CodeKind::E4m3, ..integers(8, 128, Scales::F32, false) };
const FORMATS: [Format; 13] = [
    MXFP4,
    Format { group: 16, scales: Scales::E4m3, ..MXFP4 },
    FP8,
    Format { group: COLS, ..FP8 },
    integers(2, 64, Scales::F16, true),
    integers(3, 16, Scales::F32, true),
    integers(4, 16, Scales::F32, true),
    integers(4, 128, Scales::F16, true),
    integers(4, 32, Scales::Multiples, true),
    integers(4, 32, Scales::F16, false),
    integers(5, 32, Scales::Multiples, true),
    integers(6, 16, Scales::Multiples, false),
    integers(8, 32, Scales::F16, false),
];
/// More than one slab and one run of blocks, and no power of two.
const COLS: usize = 1280;

fn small_float(bits: u8, exponent_bits: i32, mantissa_bits: i32) -> f64 {
    let bits = i32::from(bits);
    let exponent = bits >> mantissa_bits & ((1 << exponent_bits) - 1);
    let fraction = f64::from(bits & ((1 << mantissa_bits) - 1)) / f64::from(1 << mantissa_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let size = (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias);
    if bits >> (exponent_bits + mantissa_bits) == 1 { -size } else { size }
}

struct Weights {
    format: Format,
    rows: usize,
    /// The codes, the scales and any biases.
    arrays: Vec<Vec<u8>>,
    row_scales: Vec<f32>,
    exact: Vec<f64>,
    is_interleaved: bool,
}

impl Weights {
    fn random(random: &mut Random, rows: usize, format: Format) -> Self {
        let Format { kind, bits, group, has_biases, .. } = format;
        let mut codes: Vec<u8> = (0..rows * COLS * bits / 8).map(|_| random.bits() as u8).collect();
        if kind == CodeKind::E4m3 {
            codes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|nan| *nan = 0);
        }
        let row_scales = random.values(rows, 1.0);
        let (stored_scales, scales) = Self::factors(random, format, &row_scales);
        let (stored_biases, biases) = Self::factors(random, format, &row_scales);
        let weight = |at: usize| {
            let bit = |place: usize| (codes[(at * bits + place) / 8] >> ((at * bits + place) % 8) & 1) << place;
            let code: u8 = (0..bits).map(bit).sum();
            match kind {
                CodeKind::Integer if has_biases => scales[at / group] * f64::from(code) + biases[at / group],
                CodeKind::Integer => scales[at / group] * (f64::from(code) - f64::from(1 << (bits - 1))),
                CodeKind::E2m1 => scales[at / group] * small_float(code, 2, 1),
                CodeKind::E4m3 => scales[at / group] * small_float(code, 4, 3),
            }
        };
        let exact = (0..rows * COLS).map(weight).collect();
        let arrays = [codes, stored_scales].into_iter().chain(has_biases.then_some(stored_biases)).collect();
        Self { format, rows, arrays, row_scales, exact, is_interleaved: false }
    }

    /// As they are stored, and what they stand for.
    fn factors(random: &mut Random, format: Format, row_scales: &[f32]) -> (Vec<u8>, Vec<f64>) {
        let groups = COLS / format.group;
        let mut stored = Vec::new();
        let mut unit = f16::ZERO;
        let factor = |index: usize| {
            let value = random.values(1, 1.0)[0];
            let byte = random.bits() as u8;
            let (bytes, exact) = match format.scales {
                Scales::F16 => (f16::from_f32(value).to_le_bytes().into(), f16::from_f32(value).to_f64()),
                Scales::F32 => (value.to_le_bytes().into(), value.into()),
                Scales::Exponents => (vec![126 + byte % 4], 2f64.powi(i32::from(byte % 4) - 1)),
                Scales::E4m3 => {
                    (vec![byte % 127], small_float(byte % 127, 4, 3) * f64::from(row_scales[index / groups]))
                }
                Scales::Multiples => {
                    if index.is_multiple_of(256 / format.group) {
                        unit = f16::from_f32(value);
                        stored.extend(unit.to_le_bytes());
                    }
                    (vec![byte], unit.to_f64() * f64::from(byte as i8))
                }
            };
            stored.extend(bytes);
            exact
        };
        let exact = (0..row_scales.len() * groups).map(factor).collect();
        (stored, exact)
    }

    fn interleave(&mut self, cpu: &Cpu) {
        let pieces = self.matrix().pieces();
        self.is_interleaved = !pieces.is_empty();
        for (array, pieces) in self.arrays.iter_mut().zip(pieces) {
            let row_bytes = array.len() / self.rows;
            cpu.interleave(vec![array], row_bytes, pieces);
        }
    }

    fn matrix(&self) -> Matrix<'_> {
        let Format { kind, bits, group, scales, has_biases } = self.format;
        let factors = |index: usize| {
            let values = &self.arrays[index][..];
            match scales {
                Scales::F16 => Factors::Floats(Floats::F16(bytemuck::cast_slice(values))),
                Scales::F32 => Factors::Floats(Floats::F32(bytemuck::cast_slice(values))),
                Scales::Exponents => Factors::Exponents(values),
                Scales::E4m3 => Factors::E4m3 { values, rows: &self.row_scales, span: COLS / group },
                Scales::Multiples => Factors::Multiples { records: values, span: 256 / group },
            }
        };
        let biases = has_biases.then(|| factors(2));
        let values = Quantized { codes: &self.arrays[0], kind, bits, group, scales: factors(1), biases };
        let matrix = Matrix::quantized(values, COLS);
        if self.is_interleaved { matrix.interleaved() } else { matrix }
    }
}

#[test]
fn every_code_and_scale_is_multiplied_and_embedded() {
    let mut random = Random(11);
    let [exact_cpus, rounding_cpus] = [cpus(), rounding_cpus()];
    for format in FORMATS {
        let mut weights = Weights::random(&mut random, 59, format);
        let cases = [1, 3, 35].map(|tokens| {
            let input = random.values(tokens * COLS, 1.0);
            let rows = || weights.exact.chunks(COLS);
            let expected: Vec<f64> = input.chunks(COLS).flat_map(|token| rows().map(|row| dot(token, row))).collect();
            (input, expected)
        });
        let rounded = if format.bits == 4 { 2e-2 } else { 3e-4 };
        for is_interleaved in [false, true] {
            if is_interleaved {
                weights.interleave(&rounding_cpus[0]);
            }
            let tolerances =
                exact_cpus.iter().map(|cpu| (cpu, 1e-5)).chain(rounding_cpus.iter().map(|cpu| (cpu, rounded)));
            for (cpu, tolerance) in tolerances {
                let case = format!("{format:?}, interleaved: {is_interleaved}");
                for (input, expected) in &cases {
                    let mut out = vec![f32::NAN; expected.len()];
                    cpu.linear(&Linear::new(Rows::new(input, COLS), &[weights.matrix()]), &mut out);
                    assert_close(&out, expected, tolerance, &case);
                }
                let mut out = vec![f32::NAN; 59 * COLS];
                cpu.embed(&weights.matrix(), &(0..59).collect::<Vec<_>>(), 1.0, &mut out);
                assert_close(&out, &weights.exact, 1e-6, &case);
            }
        }
    }
}

/// The gate's last rows share a tile with the first of the up projection.
#[test]
fn a_gate_may_end_inside_a_tile() {
    let mut random = Random(12);
    let mut weights = Weights::random(&mut random, 106, integers(6, 16, Scales::Multiples, false));
    let plain = Weights { arrays: weights.arrays.clone(), row_scales: Vec::new(), exact: Vec::new(), ..weights };
    weights.interleave(&Cpu::new(2));
    for tokens in [2, 40] {
        let input = random.values(tokens * COLS, 1e-4);
        let run = |cpu: &Cpu, weights: &Weights| {
            let mut out = vec![f32::NAN; tokens * 53];
            let parts = [weights.matrix()];
            let bare = Linear::new(Rows::new(&input, COLS), &parts);
            cpu.linear(&Linear { activation: Some(Activation::Silu), gated: true, ..bare }, &mut out);
            out
        };
        let expected: Vec<f64> = run(&Cpu::new(1), &plain).into_iter().map(f64::from).collect();
        rounding_cpus().iter().for_each(|cpu| assert_close(&run(cpu, &weights), &expected, 3e-4, "gated"));
    }
}

#[test]
fn the_largest_e2m1_codes_do_not_overflow() {
    let mut weights = Weights::random(&mut Random(13), 8, MXFP4);
    weights.arrays[0].fill(0x77);
    weights.arrays[1].fill(127);
    for (tokens, value) in [(1, 1.0), (1, -1.0), (40, 1.0)] {
        let input = vec![value; tokens * COLS];
        for cpu in rounding_cpus() {
            let mut out = vec![f32::NAN; tokens * 8];
            cpu.linear(&Linear::new(Rows::new(&input, COLS), &[weights.matrix()]), &mut out);
            assert_close(&out, &vec![6.0 * f64::from(value) * COLS as f64; tokens * 8], 1e-5, "extremes");
        }
    }
}
