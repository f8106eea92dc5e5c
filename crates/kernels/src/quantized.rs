//! Quantised weights: their codes, and the way from those back to floats.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use crate::{
    Factors, Floats,
    factors::{E4M3_UNIT, widen_e4m3},
    simd::{IntLanes, Integers, LANES, Unpacker, Vector, math},
};

/// The values in a block of quantised activations. A group of weights is whole blocks, or half of one.
pub(crate) const BLOCK: usize = 32;
/// Twice an E2M1 value is a whole number within 12 of zero, so kernels multiply it as the unsigned integer here.
pub(crate) const E2M1_CODES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// What the bits of a code stand for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CodeKind {
    /// Unsigned. Without biases, the middle code is zero.
    Integer,
    /// A 4-bit float.
    E2m1,
    /// An 8-bit float, which must not be NaN.
    E4m3,
}

impl CodeKind {
    /// The worth of a code that kernels read as one.
    #[inline(always)]
    pub(crate) fn unit(self) -> f32 {
        match self {
            Self::Integer => 1.0,
            Self::E2m1 => 0.5,
            Self::E4m3 => E4M3_UNIT,
        }
    }
}

/// A weight is `scale * code + bias`, with a scale and a bias for each `group` along a row.
#[derive(Debug, Clone, Copy)]
pub struct Quantized<'a> {
    /// A little-endian stream of codes of `bits` each.
    pub codes: &'a [u8],
    pub kind: CodeKind,
    pub bits: usize,
    pub group: usize,
    pub scales: Factors<'a>,
    /// Only integers may have them.
    pub biases: Option<Factors<'a>>,
}

impl<'a> Quantized<'a> {
    /// MLX's affine mode.
    #[inline(always)]
    pub fn affine(codes: &'a [u8], scales: Floats<'a>, biases: Floats<'a>, bits: usize, group: usize) -> Self {
        let biases = Some(Factors::Floats(biases));
        Self { codes, kind: CodeKind::Integer, bits, group, scales: Factors::Floats(scales), biases }
    }

    /// How many rows of `cols` it has.
    pub(crate) fn check(&self, cols: usize) -> usize {
        let Self { codes, kind, bits, group, scales, biases } = *self;
        let has_small_groups = matches!(group, 16 | 32 | 64 | 128);
        let is_supported = match kind {
            CodeKind::Integer => matches!(bits, 2..=6 | 8) && has_small_groups,
            CodeKind::E2m1 => bits == 4 && group <= BLOCK && has_small_groups && biases.is_none(),
            CodeKind::E4m3 => {
                bits == 8
                    && group.is_multiple_of(BLOCK)
                    && (group == cols || group.is_power_of_two())
                    && biases.is_none()
            }
        };
        assert!(is_supported, "{bits}-bit {kind:?} weights in groups of {group} are not supported");
        assert!(cols > 0 && cols.is_multiple_of(group.max(BLOCK)), "rows of {cols} do not suit groups of {group}");
        let rows = codes.len() * 8 / (cols * bits);
        let fits = |factors: Factors| {
            let has_whole_spans = match factors {
                Factors::E4m3 { rows: floats, span, .. } => floats.len() == rows && span * group == cols,
                Factors::Multiples { span, .. } => matches!(span, 8 | 16) && cols.is_multiple_of(span * group),
                _ => true,
            };
            has_whole_spans && factors.bytes().len() == factors.size_of(rows * cols / group)
        };
        assert!(
            codes.len() * 8 == rows * cols * bits && fits(scales) && biases.is_none_or(fits),
            "the codes, scales and biases disagree in size"
        );
        rows
    }

    /// Some weights, which must be whole rows.
    #[inline(always)]
    pub(crate) fn slice(&self, weights: Range<usize>) -> Self {
        let groups = weights.start / self.group..weights.end / self.group;
        Self {
            codes: &self.codes[weights.start * self.bits / 8..weights.end * self.bits / 8],
            scales: self.scales.slice(groups.clone()),
            biases: self.biases.map(|biases| biases.slice(groups)),
            ..*self
        }
    }

    /// Where there are no biases, a group's bias is its widened scale times this.
    #[inline(always)]
    pub(crate) fn implied_bias(&self) -> f32 {
        match self.kind {
            CodeKind::Integer => -f32::from(1u8 << (self.bits - 1)),
            CodeKind::E2m1 => -f32::from(E2M1_CODES[0]),
            CodeKind::E4m3 => 0.0,
        }
    }

    /// The scales from group `start` on, for the codes as kernels read them.
    #[inline(always)]
    pub(crate) fn widen_scales<V: Vector>(&self, start: usize, out: &mut [f32]) {
        self.scales.widen::<V>(start, out);
        math::scale(out, self.kind.unit());
    }

    /// As [`Self::widen_scales`], and as many biases.
    #[inline(always)]
    fn widen_factors<V: Vector>(&self, start: usize, scales: &mut [f32], biases: &mut [f32]) {
        self.widen_scales::<V>(start, scales);
        match self.biases {
            Some(stored) => stored.widen::<V>(start, biases),
            None => {
                let implied = self.implied_bias();
                biases.iter_mut().zip(scales).for_each(|(bias, scale)| *bias = implied * *scale);
            }
        }
    }

    /// Fills `out` from weight `start` on, with whole groups or with part of one.
    #[inline(always)]
    pub(crate) fn widen<V: Vector>(&self, start: usize, out: &mut [f32]) {
        static BY_WIDTH: LazyLock<[Unpacker; 8]> = LazyLock::new(|| std::array::from_fn(|at| Unpacker::new(at + 1)));
        let unpacker = BY_WIDTH[self.bits - 1];
        let step = 2 * self.bits;
        let own = start * self.bits / 8..(start + out.len()) * self.bits / 8;
        // Every read takes 16 bytes, however narrow the codes, so the end of a matrix is copied and padded.
        let bytes = match self.codes.get(own.start..own.end + 16 - step) {
            Some(bytes) => Cow::Borrowed(bytes),
            None => Cow::Owned([&self.codes[own], &[0; 16]].concat()),
        };
        let mut index = 0;
        let mut scales = [0.0; LANES];
        let mut biases = [0.0; LANES];
        for (stretch, out) in out.chunks_mut(LANES * self.group).enumerate() {
            let groups = out.len().div_ceil(self.group);
            self.widen_factors::<V>(start / self.group + stretch * LANES, &mut scales[..groups], &mut biases[..groups]);
            for ((out, scale), bias) in out.chunks_mut(self.group).zip(scales).zip(biases) {
                if self.kind == CodeKind::E4m3 {
                    widen_e4m3::<V>(&bytes[16 * index..][..out.len()], scale, out);
                    index += out.len() / 16;
                    continue;
                }
                for out in out.as_chunks_mut::<16>().0 {
                    let mut codes =
                        V::Int::unpack(*bytes[index * step..].first_chunk().expect("the bytes are padded"), &unpacker);
                    if self.kind == CodeKind::E2m1 {
                        codes = codes.look_up(E2M1_CODES).and(V::Int::splat(0x00ff_00ff));
                    }
                    for (weight, code) in out.iter_mut().zip(bytemuck::cast::<_, [i16; 16]>(codes)) {
                        *weight = scale * f32::from(code) + bias;
                    }
                    index += 1;
                }
            }
        }
    }
}
