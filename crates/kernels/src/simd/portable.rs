//! Plain arrays, in loops that the compiler vectorises for whatever the target always has.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};

use super::{IntLanes, Integers, LANES, Lanes, Target, Unpacker, Vector};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Portable([f32; LANES]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct PortableInt([i32; LANES]);

/// Defines methods that give each lane of the result as an expression of its index.
macro_rules! lanewise {
    ($lane:ident: $(fn $name:ident($($arguments:tt)*) -> $result:ty,
       $lanes:ty { $value:expr })*) => {$(
        #[inline(always)]
        fn $name($($arguments)*) -> $result {
            let mut lanes = <$lanes>::zeroed();
            for ($lane, slot) in lanes.iter_mut().enumerate() {
                *slot = $value;
            }
            cast(lanes)
        }
    )*};
}

macro_rules! operator {
    ($name:ident, $method:ident) => {
        impl std::ops::$name for Portable {
            type Output = Self;
            lanewise! { i: fn $method(self, other: Self) -> Self, [f32; 8] { self.0[i].$method(other.0[i]) } }
        }
    };
}
operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

/// Adding this to a small float leaves its nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn mul_add(a: f32, b: f32, c: f32) -> f32 {
    // Without the instruction, a fused multiply-add is a slow library call.
    if cfg!(any(target_arch = "aarch64", target_feature = "fma")) { a.mul_add(b, c) } else { a * b + c }
}

/// Moves the bits into place and corrects the exponent's bias by a product, which also serves subnormals.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let sign = u32::from(bits & 0x8000) << 16;
    let size = u32::from(bits & 0x7fff) << 13;
    let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits((f32::from_bits(size) * f32::from_bits(0x7780_0000)).to_bits() | not_finite | sign)
}

impl Target for Portable {
    type Widest = Self;

    #[inline(never)]
    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Lanes for Portable {
    type Int = PortableInt;
    type Halves = [u16; LANES];

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    lanewise! { i:
        fn from_i32(integers: PortableInt) -> Self, [f32; 8] { integers.0[i] as f32 }
        fn round(self) -> PortableInt, [u32; 8] { (self.0[i] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) }
        fn mul_add(self, factor: Self, addend: Self) -> Self, [f32; 8] { mul_add(self.0[i], factor.0[i], addend.0[i]) }
        fn max(self, other: Self) -> Self, [f32; 8] { if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] } }
        fn from_bf16(bits: [u16; LANES]) -> Self, [u32; 8] { u32::from(bits[i]) << 16 }
        fn from_f16(bits: [u16; LANES]) -> Self, [f32; 8] { widen_f16(bits[i]) }
        fn sums(vectors: [Self; 4]) -> [f32; 4], [f32; 4] { vectors[i].sum() }
    }
}

impl Vector for Portable {
    lanewise! { i:
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self, [f32; 8] {
            if self.0[i] < bound.0[i] { then.0[i] } else { otherwise.0[i] }
        }
        fn transpose(rows: [Self; LANES]) -> [Self; LANES], [[f32; 8]; 8] { from_fn(|row| rows[row].0[i]) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let four: [f32; 4] = from_fn(|i| self.0[i] + self.0[i + 4]);
        (four[0] + four[2]) + (four[1] + four[3])
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}

impl PortableInt {
    /// Combines two vectors lane by lane, seen as `N` lanes of `T`.
    #[inline(always)]
    fn zip<T: Pod, const N: usize>(self, other: Self, combine: impl Fn(T, T) -> T) -> Self
    where
        [T; N]: Pod,
    {
        let mut lanes: [T; N] = cast(self);
        let others: [T; N] = cast(other);
        for lane in 0..N {
            lanes[lane] = combine(lanes[lane], others[lane]);
        }
        cast(lanes)
    }
}

/// Defines methods from an expression of a lane `a` of `self` and a lane `b` of the other vector.
macro_rules! zipped {
    ($a:ident, $b:ident: $(fn $name:ident, [$lane:ty; $lanes:literal] { $value:expr })*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            self.zip::<$lane, $lanes>(other, #[inline(always)] |$a, $b| $value)
        }
    )*};
}

impl IntLanes for PortableInt {
    #[inline(always)]
    fn splat(value: i32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    zipped! { a, b:
        fn add_i16, [i16; 16] { a.wrapping_add(b) }
        fn add_i32, [i32; 8] { a.wrapping_add(b) }
        fn dot_u8_i8, [i16; 16] { ((a & 0xff) * (b << 8 >> 8)).wrapping_add((a >> 8 & 0xff) * (b >> 8)) }
        fn dot_i16, [i32; 8] { ((a << 16 >> 16) * (b << 16 >> 16)).wrapping_add((a >> 16) * (b >> 16)) }
    }

    #[inline(always)]
    fn shift_left_i32<const BITS: i32>(self) -> Self {
        self.zip::<i32, 8>(self, |lane, _| lane << BITS)
    }
}

impl Integers for PortableInt {
    zipped! { a, b: fn and, [i32; 8] { a & b } }

    #[inline(always)]
    fn shift_right_u16<const BITS: i32>(self) -> Self {
        self.zip::<u16, 16>(self, |lane, _| lane >> BITS)
    }

    #[inline(always)]
    fn narrow_i32(self, next: Self) -> Self {
        cast(cast::<_, [i32; 16]>([self, next]).map(|lane| lane as i16))
    }

    #[inline(always)]
    fn narrow_i16_even_odd(self, next: Self) -> Self {
        let pairs: [[i16; 2]; 16] = cast([self, next]);
        cast([pairs.map(|[even, _]| even as i8), pairs.map(|[_, odd]| odd as i8)])
    }

    #[inline(always)]
    fn unpack(stream: [u8; 16], codes: &Unpacker) -> Self {
        // Picking bytes one at a time is slow, and whole-byte codes need none of it.
        if codes.lower == 8 {
            return cast(stream.map(u16::from));
        }
        let pairs: Self = cast(cast::<_, [u8; 32]>(codes.bytes).map(|byte| stream[usize::from(byte) % 16]));
        pairs.zip::<u16, 16>(cast(codes.raise), |pair, raise| pair.wrapping_mul(raise) >> codes.lower)
    }
}
