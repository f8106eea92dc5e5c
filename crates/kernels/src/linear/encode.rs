//! The forms that tokens take to be multiplied.
//!
//! An encoded token is a row of 32-bit words: its values, then a scale for each block of them if they are integers,
//! then for quantised weights the sum over each of their groups, which is what the biases multiply.

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};

use super::spec::Matmul;
use crate::{
    CodeKind, Matrix,
    panel::{self, PANEL},
    quantized::BLOCK,
    scratch::Scratch,
    simd::{IntLanes, Integers, Isa, LANES, Vector, math},
};

/// With more tokens than these, panels are faster.
const MOST_FLOAT_DOT_TOKENS: usize = 12;
const MOST_INTEGER_DOT_TOKENS: usize = 24;
/// Without integer dot instructions, panels in f32 are faster with more tokens than these.
const MOST_EMULATED_DOT_TOKENS: usize = 4;
/// With fewer tokens, converting the weights to fixed point costs more than it saves.
const FEWEST_FIXED_TOKENS: usize = 33;
/// Values that share a scale in fixed point.
pub(super) const STRETCH: usize = 256;
/// The length that a stretch is scaled to, which leaves room for rounding.
const LENGTH: f32 = 32_700.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    /// For dense and FP8 weights, and for all weights of an f32 model.
    F32,
    /// For 16-bit or FP8 weights and enough tokens to repay converting those too. See `fixed.rs`.
    Fixed,
    /// For 4-bit weights. In each block the even values come first, as the low nibbles of 16 bytes do.
    I8,
    /// For other widths, where products of bytes would overflow.
    I16,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    pub encoding: Encoding,
    /// Whether tokens lie side by side in panels, rather than one after another.
    pub panels: bool,
    pub cols: usize,
    /// How many groups a row of weights has. Zero unless the encoding uses their codes.
    pub groups: usize,
    /// Where the scales start, where the sums start and where the token ends: multiples of eight words.
    pub scales: usize,
    pub sums: usize,
    pub words: usize,
}

impl Layout {
    pub fn new(weights: &[Matrix], tokens: usize, isa: Isa, always_rounds: bool) -> Self {
        let cols = weights[0].cols;
        let formats = || weights.iter().map(|matrix| matrix.quantization().filter(|_| always_rounds));
        let shared_group = formats().map(|format| Some(format?.2)).reduce(|a, b| a.filter(|_| a == b)).flatten();
        let nibbles = formats().all(|format| matches!(format, Some((_, 4, _))));
        let integers = formats().all(|format| matches!(format, Some((CodeKind::Integer, bits, _)) if bits != 4));
        let halves = cols.is_multiple_of(2 * LANES)
            && (weights.iter().zip(formats()))
                .all(|(matrix, format)| matrix.bits() == 16 || matches!(format, Some((CodeKind::E4m3, ..))));
        let encoding = match shared_group {
            Some(_) if nibbles && (isa.has_byte_dots() || tokens <= MOST_EMULATED_DOT_TOKENS) => Encoding::I8,
            _ if !isa.has_i16_dots() && tokens > MOST_EMULATED_DOT_TOKENS => Encoding::F32,
            Some(_) if integers => Encoding::I16,
            _ if halves && tokens >= FEWEST_FIXED_TOKENS => Encoding::Fixed,
            _ => Encoding::F32,
        };
        let (panels, groups) = match (encoding, shared_group) {
            (Encoding::I8 | Encoding::I16, Some(group)) => (tokens > MOST_INTEGER_DOT_TOKENS, cols / group),
            _ => (tokens > MOST_FLOAT_DOT_TOKENS, 0),
        };
        let scales = (cols / encoding.values_per_word()).next_multiple_of(LANES);
        let blocks = match encoding {
            Encoding::F32 => 0,
            Encoding::Fixed => cols.div_ceil(STRETCH),
            Encoding::I8 | Encoding::I16 => cols / BLOCK,
        };
        let sums = scales + blocks.next_multiple_of(LANES);
        Self { encoding, panels, cols, groups, scales, sums, words: sums + groups.next_multiple_of(LANES) }
    }

    /// Plain f32 tokens, one after another.
    #[inline(always)]
    pub fn floats(cols: usize) -> Self {
        let words = cols.next_multiple_of(LANES);
        Self { encoding: Encoding::F32, panels: false, cols, groups: 0, scales: words, sums: words, words }
    }

    /// Encodes one token, or one panel of them.
    #[inline(always)]
    pub fn encode<V: Vector>(&self, matmul: &Matmul, tokens: Range<usize>, out: &mut [f32]) {
        let mut scratch = Scratch::new(self.cols + if self.panels { PANEL * self.words } else { 0 });
        let (normed, rows) = scratch.split_at_mut(self.cols);
        let encoded = if self.panels { &mut *rows } else { &mut *out };
        encoded[tokens.len() * self.words..].fill(0.0);
        for (token, encoded) in tokens.zip(encoded.chunks_mut(self.words)) {
            let mut values = matmul.linear.input.row(matmul.picks.map_or(token, |picks| picks[token]));
            if let Some(norm) = &matmul.linear.norm {
                normed.copy_from_slice(values);
                norm.apply::<V>(normed);
                values = normed;
            }
            match self.encoding {
                Encoding::F32 => {
                    encoded[..self.cols].copy_from_slice(values);
                    encoded[self.cols..].fill(0.0);
                }
                Encoding::Fixed => {
                    let (codes, scales) = encoded.split_at_mut(self.scales);
                    let stretches = values.chunks(STRETCH).zip(codes.chunks_mut(STRETCH / 2));
                    for ((values, codes), scale) in stretches.zip(scales) {
                        *scale = encode_stretch::<V>(values, codes);
                    }
                }
                Encoding::I8 | Encoding::I16 => self.quantize::<V>(values, encoded),
            }
        }
        if self.panels {
            panel::pack::<V>(rows, out);
            if V::PAIRS_STEPS && self.encoding == Encoding::I8 {
                super::paired::pair_steps::<V>(&mut out[..self.scales * PANEL]);
            }
        }
    }

    #[inline(always)]
    fn quantize<V: Vector>(&self, values: &[f32], out: &mut [f32]) {
        let (codes, rest) = out.split_at_mut(self.scales);
        rest.fill(0.0);
        let (scales, sums) = rest.split_at_mut(self.sums - self.scales);
        let limit = if self.encoding == Encoding::I8 { f32::from(i8::MAX) } else { f32::from(i16::MAX) };
        let group_shift = self.blocks_per_group().ilog2();
        for (block, values) in values.as_chunks::<BLOCK>().0.iter().enumerate() {
            let [a, b, c, d]: [V; 4] = cast(*values);
            // The floor keeps the inverse finite for a block of zeros.
            let peak = a.abs().max(b.abs()).max(c.abs().max(d.abs())).max(V::splat(1e-30)).largest();
            let inverse = V::splat(limit / peak);
            let rounded = [(a * inverse).round(), (b * inverse).round(), (c * inverse).round(), (d * inverse).round()];
            let totals = [rounded[0].add_i32(rounded[1]), rounded[2].add_i32(rounded[3])];
            // Rounding to integers loses a NaN, so add the values times zero to carry it to the output.
            let values = (a + b) + (c + d);
            if self.splits_blocks() {
                sums[2 * block] = values.mul_add(V::zero(), V::from_i32(totals[0])).sum() * (peak / limit);
                sums[2 * block + 1] = V::from_i32(totals[1]).sum() * (peak / limit);
            } else {
                let total = values.mul_add(V::zero(), V::from_i32(totals[0].add_i32(totals[1]))).sum();
                sums[block >> group_shift] += total * (peak / limit);
            }
            scales[block] = peak / limit;
            let halves = [rounded[0].narrow_i32(rounded[1]), rounded[2].narrow_i32(rounded[3])];
            if self.encoding == Encoding::I8 {
                cast_slice_mut::<_, [f32; 8]>(codes)[block] = cast(halves[0].narrow_i16_even_odd(halves[1]));
            } else {
                cast_slice_mut::<_, [f32; 16]>(codes)[block] = cast(halves);
            }
        }
    }

    #[inline(always)]
    pub fn blocks_per_group(&self) -> usize {
        (self.cols / self.groups).div_ceil(BLOCK)
    }

    /// Whether a group of weights is half a block.
    #[inline(always)]
    pub fn splits_blocks(&self) -> bool {
        self.groups * BLOCK > self.cols
    }
}

impl Encoding {
    #[inline(always)]
    pub fn values_per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::I8 => 4,
            Self::Fixed | Self::I16 => 2,
        }
    }
}

/// Writes a stretch, whose length is a multiple of 16, as i16, and returns their scale.
#[inline(always)]
pub(super) fn encode_stretch<V: Vector>(values: &[f32], out: &mut [f32]) -> f32 {
    // The floor keeps the inverse finite for a stretch of zeros.
    let length = (math::dot::<V>(values, values) + 1e-30).sqrt();
    let inverse = V::splat(LENGTH / length);
    for (values, out) in values.as_chunks::<{ 2 * LANES }>().0.iter().zip(out.as_chunks_mut::<LANES>().0) {
        let [first, second]: [V; 2] = bytemuck::cast(*values);
        *out = bytemuck::cast((first * inverse).round().narrow_i32((second * inverse).round()));
    }
    length / LENGTH
}
