//! What each instruction set implements: vectors of eight lanes.

use std::ops::Div;

use super::lanes::{IntLanes, Lanes};

pub(crate) const LANES: usize = 8;

/// What an instruction set offers beyond eight-lane vectors.
pub(crate) trait Target {
    /// For the loops over panels, which are bound by arithmetic. It has eight or sixteen lanes.
    type Widest: Lanes;

    /// Runs `kernel` in a function of its own, compiled for this instruction set.
    fn enter<R>(kernel: impl FnOnce() -> R) -> R;
}

/// Eight f32.
pub(crate) trait Vector: Target + Lanes<Int: Integers> + Div<Output = Self> {
    /// `then` where `self < bound`, and `otherwise` elsewhere.
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self;
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    fn transpose(rows: [Self; LANES]) -> [Self; LANES];

    #[inline(always)]
    fn abs(self) -> Self {
        bytemuck::cast(self.bits().and(Self::Int::splat(i32::MAX)))
    }

    #[inline(always)]
    fn lanes(self) -> [f32; LANES] {
        bytemuck::cast(self)
    }

    /// Up to eight floats, and then `filler`.
    #[inline(always)]
    fn read_some(from: &[f32], filler: f32) -> Self {
        if from.len() >= LANES {
            return Self::read(from);
        }
        let mut lanes = [filler; LANES];
        lanes[..from.len()].copy_from_slice(from);
        Self::read(&lanes)
    }

    /// As many lanes as `to` has room for.
    #[inline(always)]
    fn write_some(self, to: &mut [f32]) {
        match to.len() {
            LANES.. => self.write(to),
            len => to.copy_from_slice(&self.lanes()[..len]),
        }
    }
}

/// 32 bytes, seen as 32, 16 or 8 integers.
pub(crate) trait Integers: IntLanes {
    fn and(self, other: Self) -> Self;
    fn shift_right_u16<const BITS: i32>(self) -> Self;
    /// The i32 of both, in order, as i16. They must fit.
    fn narrow_i32(self, next: Self) -> Self;
    /// The i16 of both as i8, the even ones and then the odd ones. They must fit.
    fn narrow_i16_even_odd(self, next: Self) -> Self;
    /// The first 16 codes of a bit stream, as i16.
    fn unpack(stream: [u8; 16], codes: &Unpacker) -> Self;

    /// As i32.
    #[inline(always)]
    fn from_i8(bytes: [i8; LANES]) -> Self {
        bytemuck::cast(bytes.map(i32::from))
    }

    #[inline(always)]
    fn i16_from_i8(bytes: [i8; 16]) -> Self {
        bytemuck::cast(bytes.map(i16::from))
    }

    /// For a shift that is constant once loops are unrolled, like the next.
    #[inline(always)]
    fn shift_right_u16_by(self, bits: usize) -> Self {
        bytemuck::cast(bytemuck::cast::<_, [u16; 16]>(self).map(|lane| lane >> bits))
    }

    #[inline(always)]
    fn shift_left_u16_by(self, bits: usize) -> Self {
        bytemuck::cast(bytemuck::cast::<_, [u16; 16]>(self).map(|lane| lane << bits))
    }

    /// Replaces each byte, which must be below 16, with that entry of `table`.
    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        bytemuck::cast(bytemuck::cast::<_, [u8; 32]>(self).map(|index| table[usize::from(index) % 16]))
    }

    /// The low and the high four bits of each byte.
    #[inline(always)]
    fn nibbles(self) -> [Self; 2] {
        let mask = Self::splat(0x0f0f_0f0f);
        [self.and(mask), self.shift_right_u16::<4>().and(mask)]
    }
}

/// Where each of 16 codes lies in a little-endian bit stream.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Unpacker {
    /// The two bytes that hold the code.
    pub(super) bytes: [[u8; 2]; 16],
    /// The power of two that moves the code to the top of those 16 bits.
    pub(super) raise: [u16; 16],
    /// The shift that brings it down again.
    pub(super) lower: i32,
}

impl Unpacker {
    pub fn new(bits: usize) -> Self {
        let first_byte = |code: usize| (code * bits / 8) as u8;
        Self {
            bytes: std::array::from_fn(|code| [first_byte(code), (first_byte(code) + 1) % 16]),
            raise: std::array::from_fn(|code| 1 << (16 - bits - code * bits % 8)),
            lower: 16 - bits as i32,
        }
    }
}
