//! The scales or the biases of a quantised matrix, one for each group of weights, in the ways that they are stored.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use half::f16;

use crate::{
    Floats,
    simd::{IntLanes, Integers, LANES, LINE, Vector, math, prefetch},
};

/// What [`e4m3`] leaves its results to be multiplied by.
pub(crate) const E4M3_UNIT: f32 = 256.0;

#[derive(Debug, Clone, Copy)]
pub enum Factors<'a> {
    Floats(Floats<'a>),
    /// Powers of two, as E8M0.
    Exponents(&'a [u8]),
    /// E4M3, each times the float of its row of `span`.
    E4m3 {
        values: &'a [u8],
        rows: &'a [f32],
        span: usize,
    },
    /// Records of an f16 and `span` signed bytes, 8 or 16, which multiply it.
    Multiples {
        records: &'a [u8],
        span: usize,
    },
}

impl<'a> Factors<'a> {
    #[inline(always)]
    pub(crate) fn bytes(self) -> &'a [u8] {
        match self {
            Self::Floats(values) => values.bytes(),
            Self::Exponents(bytes) | Self::E4m3 { values: bytes, .. } | Self::Multiples { records: bytes, .. } => bytes,
        }
    }

    /// The bytes that this many of them take, which must be whole spans.
    #[inline(always)]
    pub(crate) fn size_of(self, count: usize) -> usize {
        match self {
            Self::Floats(Floats::F32(_)) => 4 * count,
            Self::Floats(_) => 2 * count,
            Self::Exponents(_) | Self::E4m3 { .. } => count,
            Self::Multiples { span, .. } => count + size_of::<f16>() * (count >> span.ilog2()),
        }
    }

    /// The range must be whole spans.
    #[inline(always)]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        let bytes = &self.bytes()[self.size_of(range.start)..self.size_of(range.end)];
        match self {
            Self::Floats(values) => Self::Floats(values.slice(range)),
            Self::Exponents(_) => Self::Exponents(bytes),
            Self::E4m3 { rows, span, .. } => {
                Self::E4m3 { values: bytes, rows: &rows[range.start / span..range.end / span], span }
            }
            Self::Multiples { span, .. } => Self::Multiples { records: bytes, span },
        }
    }

    /// The same kind of factors, in other bytes.
    #[inline(always)]
    pub(crate) fn stored_in(self, bytes: &'a [u8]) -> Self {
        match self {
            Self::Floats(Floats::F32(_)) => Self::Floats(Floats::F32(cast_slice(bytes))),
            Self::Floats(Floats::Bf16(_)) => Self::Floats(Floats::Bf16(cast_slice(bytes))),
            Self::Floats(Floats::F16(_)) => Self::Floats(Floats::F16(cast_slice(bytes))),
            Self::Exponents(_) => Self::Exponents(bytes),
            Self::E4m3 { rows, span, .. } => Self::E4m3 { values: bytes, rows, span },
            Self::Multiples { span, .. } => Self::Multiples { records: bytes, span },
        }
    }

    /// Fills `out` with a vector for each group from `first` on, from the interleaved factors of a `tile`, short of
    /// its [`Self::units`]. It prefetches those of the next tile. Multiples must be whole spans.
    #[inline(always)]
    pub(crate) fn widen_tile<V: Vector>(self, tile: &'a [u8], first: usize, out: &mut [f32]) {
        let bytes = &tile[self.size_of(first * LANES)..][..self.size_of(out.len())];
        for line in 0..bytes.len().div_ceil(LINE) {
            prefetch(bytes.as_ptr().wrapping_add(tile.len() + line * LINE));
        }
        V::enter(
            #[inline(always)]
            || match self.stored_in(bytes) {
                Self::Floats(values) => values.widen::<V>(0, out),
                Self::Exponents(values) => widen_exponents::<V>(values, out),
                Self::E4m3 { values, .. } => widen_e4m3::<V>(values, 1.0, out),
                Self::Multiples { records, span: 8 } => widen_tile_multiples::<V, 8>(records, out),
                Self::Multiples { records, .. } => widen_tile_multiples::<V, 16>(records, out),
            },
        );
    }

    /// What [`Self::widen_tile`] leaves out for the rows from `first` on.
    #[inline(always)]
    pub(crate) fn units<V: Vector>(self, first: usize) -> V {
        match self {
            Self::E4m3 { rows, .. } => V::read_some(&rows[first..], 0.0) * V::splat(E4M3_UNIT),
            _ => V::splat(1.0),
        }
    }

    /// Fills `out` from those that begin at `start`. For multiples, both must be whole vectors.
    #[inline(always)]
    pub(crate) fn widen<V: Vector>(self, start: usize, out: &mut [f32]) {
        match self {
            Self::Floats(values) => values.widen::<V>(start, out),
            Self::Exponents(values) => widen_exponents::<V>(&values[start..][..out.len()], out),
            Self::E4m3 { values, rows, span } => {
                widen_e4m3::<V>(&values[start..][..out.len()], E4M3_UNIT, out);
                let (first, rest) = out.split_at_mut((span - start % span).min(out.len()));
                for (out, &row) in [first].into_iter().chain(rest.chunks_mut(span)).zip(&rows[start / span..]) {
                    math::scale(out, row);
                }
            }
            Self::Multiples { records, span } => {
                let shift = span.ilog2();
                for (vector, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let index = start + vector * LANES;
                    let record = &records[(index >> shift) * (size_of::<f16>() + span)..];
                    let unit = V::from_f16(cast([[record[0], record[1]]; LANES]));
                    let multiples = &record[size_of::<f16>() + (index & (span - 1))..];
                    (signed_bytes::<V>(*multiples.first_chunk().expect("a record is whole")) * unit).write(out);
                }
            }
        }
    }
}

#[inline(always)]
fn widen_tile_multiples<V: Vector, const SPAN: usize>(records: &[u8], out: &mut [f32]) {
    let records = records.as_chunks::<LANES>().0.chunks_exact(size_of::<f16>() + SPAN);
    for (record, out) in records.zip(out.as_chunks_mut::<LANES>().0.as_chunks_mut::<SPAN>().0) {
        let units = V::from_f16(cast([record[0], record[1]]));
        for (group, out) in out.iter_mut().enumerate() {
            (signed_bytes::<V>(record[size_of::<f16>() + group]) * units).write(out);
        }
    }
}

#[inline(always)]
fn signed_bytes<V: Vector>(bytes: [u8; LANES]) -> V {
    V::from_i32(V::Int::from_i8(cast(bytes)))
}

/// The smallest exponent is read as zero.
#[inline(always)]
fn widen_exponents<V: Vector>(exponents: &[u8], out: &mut [f32]) {
    let (chunks, rest) = exponents.as_chunks::<LANES>();
    let (out_chunks, out_rest) = out.as_chunks_mut::<LANES>();
    for (&chunk, out) in chunks.iter().zip(out_chunks) {
        *out = cast(V::Int::from_i8(cast(chunk)).shift_left_i32::<23>().and(V::Int::splat(i32::MAX)));
    }
    rest.iter().zip(out_rest).for_each(|(&exponent, out)| *out = f32::from_bits(u32::from(exponent) << 23));
}

/// Sixteen E4M3 values over [`E4M3_UNIT`]. They are f16 once their bits are moved, subnormals too. NaN is read as 480.
#[inline(always)]
pub(crate) fn e4m3<V: Vector>(bytes: [i8; 16]) -> [V; 2] {
    let signed = V::Int::i16_from_i8(bytes);
    let [low, high]: [V::Halves; 2] = cast(signed.shift_left_i32::<7>().and(cast([0xbf80u16; 16])));
    [V::from_f16(low), V::from_f16(high)]
}

/// Writes [`e4m3`] of each byte, times `scale`.
#[inline(always)]
pub(crate) fn widen_e4m3<V: Vector>(bytes: &[u8], scale: f32, out: &mut [f32]) {
    let scale = V::splat(scale);
    let (chunks, rest) = bytes.as_chunks::<16>();
    let (out_chunks, out_rest) = out.as_chunks_mut::<16>();
    for (&chunk, out) in chunks.iter().zip(out_chunks) {
        let [low, high] = e4m3::<V>(cast(chunk));
        *out = cast([low * scale, high * scale]);
    }
    if !rest.is_empty() {
        let mut padded = [0; 16];
        padded[..rest.len()].copy_from_slice(rest);
        let [low, high] = e4m3::<V>(cast(padded));
        out_rest.copy_from_slice(&cast::<_, [f32; 16]>([low * scale, high * scale])[..rest.len()]);
    }
}
