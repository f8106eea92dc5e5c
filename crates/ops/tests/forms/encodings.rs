//! Random matrices in the block formats or with fine scales, and the weights that they stand for.

use half::f16;
use tailrace_mlx::{Array, Dtype, Quantized};
use tailrace_ops::{BlockFormat, BlockScaled, Matrix, Storage};

use crate::harness::Maker;

const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// About the largest weight.
const SPREAD: f32 = 0.125;

#[derive(Debug, Clone, Copy)]
pub enum Encoding {
    Blocks(BlockFormat),
    Fp8ByRow,
    Affine { bits: usize, group: usize, has_f32_scales: bool },
}

/// An array, with the number that it gives each of the runs of weights that it covers.
type Decoded = (Array, Vec<f32>);

impl Encoding {
    /// Whether it can hold rows of this length.
    pub fn fits(self, columns: usize) -> bool {
        columns.is_multiple_of(match self {
            Self::Blocks(BlockFormat::Superblocks { .. }) => BlockFormat::SUPERBLOCK,
            Self::Blocks(format) => format.group(),
            Self::Fp8ByRow => 1,
            Self::Affine { group, .. } => group,
        })
    }

    /// Where the ops cannot read the format, the matrix is dense.
    pub fn matrix(self, make: &Maker, shape: &[usize]) -> Matrix {
        self.with_weights(make, shape).0
    }

    pub fn with_weights(self, make: &Maker, shape: &[usize]) -> (Matrix, Vec<f32>) {
        let (&columns, leading) = shape.split_last().unwrap();
        let source = Source { make, leading, columns };
        let (storage, weights) = match self {
            Self::Blocks(format) => source.blocks(format),
            Self::Fp8ByRow => source.blocks(BlockFormat::Fp8 { group: columns }),
            Self::Affine { bits, group, has_f32_scales } => source.affine(bits, group, has_f32_scales),
        };
        let matrix = match &storage {
            Storage::BlockScaled(blocks) if !make.ops.reads(blocks.format, columns) => {
                Matrix::new(Storage::Dense(make.ops.upload_as(&weights, shape, make.ops.dtype())))
            }
            _ => make.arranged(storage),
        };
        (matrix, weights)
    }
}

struct Source<'a> {
    make: &'a Maker,
    leading: &'a [usize],
    columns: usize,
}

impl Source<'_> {
    fn affine(&self, bits: usize, group: usize, has_f32_scales: bool) -> (Storage, Vec<f32>) {
        let factors = |center: f32| {
            if has_f32_scales {
                return self.floats(group, center, Dtype::F32);
            }
            let values = self.make.values(self.count(group), center, center / 4.0);
            (self.make.ops.upload_as(&values, &self.shape(self.columns / group), self.make.ops.dtype()), values)
        };
        let (words, levels) = self.levels(bits, !0, |code| code as f32);
        let (scales, scale_values) = factors(2.0 * SPREAD / (1 << bits) as f32);
        let (biases, bias_values) = factors(-SPREAD);
        let weights = combine(combine(levels, &scale_values, |a, b| a * b), &bias_values, |a, b| a + b);
        (Storage::Quantized(Quantized { words, scales, biases, bits, group }), weights)
    }

    fn blocks(&self, format: BlockFormat) -> (Storage, Vec<f32>) {
        let bits = format.bits();
        let group = format.group();
        let middle = (1 << (bits - 1)) as f32;
        let (words, levels) = match format {
            // With one bit of the mantissa clear in every other weight and another in the rest, none is NaN.
            BlockFormat::Fp8 { .. } => self.levels(bits, !0x0201_0401, e4m3),
            BlockFormat::Mxfp4 | BlockFormat::Nvfp4 => {
                self.levels(bits, !0, |code| E2M1[code as usize % 8] * if code < 8 { 1.0 } else { -1.0 })
            }
            BlockFormat::Superblocks { has_biases: true, .. } => self.levels(bits, !0, |code| code as f32),
            _ => self.levels(bits, !0, |code| code as f32 - middle),
        };
        let scales = match format {
            BlockFormat::Fp8 { .. } => vec![self.floats(group, SPREAD / 256.0, Dtype::F32)],
            BlockFormat::Mxfp4 => vec![self.bytes(group, 119, 4, |code| 2f32.powi(code as i32 - 127))],
            BlockFormat::Nvfp4 => vec![self.bytes(group, 0, 127, e4m3), self.floats(self.columns, 2e-4, Dtype::F32)],
            BlockFormat::Symmetric { .. } => vec![self.floats(group, SPREAD / middle, Dtype::F16)],
            BlockFormat::Superblocks { .. } => vec![self.superblocks(group, SPREAD / middle / 2.0)],
        };
        let mut weights = scales.iter().fold(levels, |weights, (_, scales)| combine(weights, scales, |a, b| a * b));
        let mut arrays: Vec<Array> = [words].into_iter().chain(scales.into_iter().map(|(array, _)| array)).collect();
        if let BlockFormat::Superblocks { has_biases: true, .. } = format {
            let (array, biases) = self.superblocks(group, SPREAD / 2.0);
            arrays.push(array);
            weights = combine(weights, &biases, |a, b| a + b);
        }
        (Storage::BlockScaled(BlockScaled { format, arrays }), weights)
    }

    fn levels(&self, bits: usize, word_mask: u32, decode: impl Fn(u32) -> f32) -> Decoded {
        let words: Vec<u32> = (0..self.count(32) * bits).map(|_| self.make.bits() & word_mask).collect();
        let code = |index: usize| {
            let first = index * bits;
            let pair = u64::from(words[first / 32]) | u64::from(words[(first + bits - 1) / 32]) << 32;
            (pair >> (first % 32)) as u32 % (1 << bits)
        };
        let levels = (0..self.count(1)).map(code).map(decode).collect();
        (self.make.ops.upload(&words, &self.shape(self.columns * bits / 32)), levels)
    }

    /// They use all the precision of their type, whatever the model's is.
    fn floats(&self, group: usize, center: f32, dtype: Dtype) -> Decoded {
        let round = |value| if dtype == Dtype::F16 { f16::from_f32(value).to_f32() } else { value };
        let values: Vec<f32> = (0..self.count(group)).map(|_| round(self.near(center))).collect();
        (self.make.ops.upload_as(&values, &self.shape(self.columns / group), dtype), values)
    }

    fn bytes(&self, group: usize, least: u32, choices: u32, decode: impl Fn(u32) -> f32) -> Decoded {
        let bytes: Vec<u8> = (0..self.count(group)).map(|_| (least + self.make.bits() % choices) as u8).collect();
        let values = bytes.iter().map(|&byte| decode(byte.into())).collect();
        (self.make.ops.upload(&bytes, &self.shape(self.columns / group)), values)
    }

    fn superblocks(&self, group: usize, largest: f32) -> Decoded {
        let mut bytes = Vec::new();
        let mut values = Vec::new();
        for _ in 0..self.count(BlockFormat::SUPERBLOCK) {
            let common = f16::from_f32(self.near(largest / 128.0));
            bytes.extend(common.to_le_bytes());
            for _ in 0..BlockFormat::SUPERBLOCK / group {
                let multiplier = self.make.bits() as i8;
                bytes.push(multiplier as u8);
                values.push(common.to_f32() * f32::from(multiplier));
            }
        }
        (self.make.ops.upload(&bytes, &self.shape(bytes.len() / self.count(self.columns))), values)
    }

    fn near(&self, center: f32) -> f32 {
        center * (0.7 + 0.6 * self.make.bits() as f32 / u32::MAX as f32)
    }

    /// Of the runs of this many weights.
    fn count(&self, run: usize) -> usize {
        self.leading.iter().product::<usize>() * self.columns / run
    }

    fn shape(&self, width: usize) -> Vec<usize> {
        [self.leading, &[width]].concat()
    }
}

/// Each factor meets an equal run of the weights.
fn combine(mut weights: Vec<f32>, factors: &[f32], op: impl Fn(f32, f32) -> f32) -> Vec<f32> {
    let run = weights.len() / factors.len();
    for (weights, &factor) in weights.chunks_mut(run).zip(factors) {
        weights.iter_mut().for_each(|weight| *weight = op(*weight, factor));
    }
    weights
}

fn e4m3(code: u32) -> f32 {
    let exponent = code >> 3 & 15;
    let significand = (code & 7) + if exponent > 0 { 8 } else { 0 };
    (significand << exponent.max(1)) as f32 / if code < 128 { 1024.0 } else { -1024.0 }
}
