//! From a block of a tile to vectors of integers, each of which meets one word of an encoded token.

use crate::{
    quantized::E2M1_CODES,
    simd::{IntLanes, Integers, Vector},
};

/// The most vectors in a part of a block.
pub(super) const PART: usize = 8;

/// Runs a block for each index below a constant of at most eight. Left a loop, it would not always be unrolled, and
/// then the shifts are not constants.
macro_rules! unrolled {
    ($index:ident < $end:expr => $body:block) => {
        unrolled!(@each $index, $end, $body, 0 1 2 3 4 5 6 7)
    };
    (@each $index:ident, $end:expr, $body:block, $($value:literal)*) => {{
        let mut body = std::convert::identity(#[inline(always)] |$index: usize| $body);
        $(if const { $value < $end } { body($value); })*
    }};
}
pub(super) use unrolled;

pub(super) trait Unpack {
    const BITS: usize;
    /// How many parts of a block are summed and scaled apart.
    const PARTS: usize;
    /// Whether the integers are bytes, rather than i16.
    const BYTES: bool = Self::BITS == 4;
    /// The vectors in a part.
    const VECTORS: usize = if Self::BYTES { PART / Self::PARTS } else { PART };
    /// The words in a token's block.
    const WORDS: usize = Self::PARTS * Self::VECTORS;

    /// Which of those words a vector meets.
    #[inline(always)]
    fn word(part: usize, vector: usize) -> usize {
        if Self::BYTES { byte_word(Self::PARTS, part, vector) } else { part * PART + vector }
    }

    /// # Safety
    /// `block` must have a vector for each bit of a code.
    unsafe fn vector<V: Vector>(block: *const u8, part: usize, vector: usize) -> V::Int;

    /// # Safety
    /// As for [`Self::vector`].
    #[inline(always)]
    unsafe fn part<V: Vector>(block: *const u8, part: usize) -> [V::Int; PART] {
        let mut codes = [V::Int::splat(0); PART];
        // SAFETY: the contract is the same.
        unrolled!(vector < Self::VECTORS => { codes[vector] = unsafe { Self::vector::<V>(block, part, vector) } });
        codes
    }
}

/// Which word of a token's block of bytes a vector of a part meets. The even values fill four, and then the odd ones.
#[inline(always)]
pub(super) const fn byte_word(parts: usize, part: usize, vector: usize) -> usize {
    vector % 2 * 4 + (part * PART / parts + vector) / 2
}

/// # Safety
/// `block` must have this vector.
#[inline(always)]
unsafe fn stored<V: Vector>(block: *const u8, index: usize) -> V::Int {
    // SAFETY: the caller's promise.
    unsafe { block.cast::<V::Int>().add(index).read_unaligned() }
}

/// 4-bit integers, or else `E2M1`. A whole block of those would overflow an i16, so they take two parts.
pub(super) struct Nibbles<const PARTS: usize, const E2M1: bool>;

impl<const PARTS: usize, const E2M1: bool> Unpack for Nibbles<PARTS, E2M1> {
    const BITS: usize = 4;
    const PARTS: usize = PARTS;

    #[inline(always)]
    unsafe fn vector<V: Vector>(block: *const u8, part: usize, vector: usize) -> V::Int {
        // SAFETY: the caller's promise.
        let codes = unsafe { stored::<V>(block, (part * Self::VECTORS + vector) / 2) }.nibbles()[vector % 2];
        if E2M1 { codes.look_up(E2M1_CODES) } else { codes }
    }
}

/// Integers of any other width.
pub(super) struct Pairs<const BITS: usize>;

impl<const BITS: usize> Unpack for Pairs<BITS> {
    const BITS: usize = BITS;
    const PARTS: usize = 2;

    #[inline(always)]
    unsafe fn vector<V: Vector>(block: *const u8, part: usize, vector: usize) -> V::Int {
        let place = (part * PART + vector) * BITS;
        let shift = place % 16;
        // SAFETY: the caller's promise.
        let mut codes = unsafe { stored::<V>(block, place / 16) }.shift_right_u16_by(shift);
        if shift + BITS > 16 {
            // SAFETY: the code ends in that vector.
            codes = codes.add_i16(unsafe { stored::<V>(block, place / 16 + 1) }.shift_left_u16_by(16 - shift));
        }
        if shift + BITS == 16 { codes } else { codes.and(V::Int::splat(((1 << BITS) - 1) * 0x0001_0001)) }
    }
}

/// Evaluates an expression with the named type standing for the [`Unpack`] of some weights.
macro_rules! with_unpack {
    ($weights:expr, $name:ident => $body:expr) => {{
        use $crate::linear::unpack::{Nibbles, Pairs};
        match ($weights.kind, $weights.bits, $weights.group) {
            ($crate::CodeKind::E2m1, ..) => with_unpack!(@as Nibbles<2, true>, $name, $body),
            (_, 4, 16) => with_unpack!(@as Nibbles<2, false>, $name, $body),
            (_, 4, _) => with_unpack!(@as Nibbles<1, false>, $name, $body),
            (_, 2, _) => with_unpack!(@as Pairs<2>, $name, $body),
            (_, 3, _) => with_unpack!(@as Pairs<3>, $name, $body),
            (_, 5, _) => with_unpack!(@as Pairs<5>, $name, $body),
            (_, 6, _) => with_unpack!(@as Pairs<6>, $name, $body),
            _ => with_unpack!(@as Pairs<8>, $name, $body),
        }
    }};
    (@as $type:ty, $name:ident, $body:expr) => {{
        type $name = $type;
        $body
    }};
}
pub(super) use with_unpack;
