//! NEON, with a vector in two registers. Dotprod multiplies and adds bytes at once, and i8mm twice as many.

use std::arch::{aarch64::*, asm};

use bytemuck::{Pod, Zeroable, cast};

use super::{IntLanes, Integers, LANES, Lanes, Target, Unpacker, Vector, intrinsics};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Arm<const DOTPROD: bool, const I8MM: bool>([float32x4_t; 2]);

pub(crate) type Neon = Arm<false, false>;
pub(crate) type NeonDotprod = Arm<true, false>;
pub(crate) type NeonI8mm = Arm<true, true>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct NeonInt([int32x4_t; 2]);

/// Evaluates an expression for the low and for the high halves of the named vectors. Each is cast to the type that
/// the expression asks for, and the two results to the type of the whole.
macro_rules! by_halves {
    ($($name:ident = $vector:expr),* => $value:expr) => {{
        $(let $name: [_; 2] = cast($vector);)*
        let low = { $(let $name = $name[0];)* $value };
        let high = { $(let $name = $name[1];)* $value };
        cast([low, high])
    }};
}

macro_rules! operator {
    ($name:ident, $method:ident, $intrinsic:ident) => {
        impl<const DOTPROD: bool, const I8MM: bool> std::ops::$name for Arm<DOTPROD, I8MM> {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { by_halves!(a = self, b = other => $intrinsic(a, b)) } }
        }
    };
}
operator!(Add, add, vaddq_f32);
operator!(Sub, sub, vsubq_f32);
operator!(Mul, mul, vmulq_f32);
operator!(Div, div, vdivq_f32);

/// Defines an instruction that adds products of i8 to i32. Stable Rust has no intrinsic for these.
macro_rules! byte_instruction {
    ($name:ident, $feature:literal) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
            // SAFETY: the instruction is enabled, and touches only its operands.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {:v}.4s, {:v}.16b, {:v}.16b"),
                    inout(vreg) sums,
                    in(vreg) a,
                    in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}
byte_instruction!(sdot, "dotprod");
byte_instruction!(smmla, "i8mm");

#[inline(never)]
fn with_neon<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "dotprod")]
#[inline(never)]
fn with_dotprod<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "dotprod,i8mm")]
#[inline(never)]
fn with_i8mm<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

impl<const DOTPROD: bool, const I8MM: bool> Target for Arm<DOTPROD, I8MM> {
    type Widest = Self;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        // SAFETY: as in `intrinsics!`.
        unsafe {
            if I8MM {
                with_i8mm(kernel)
            } else if DOTPROD {
                with_dotprod(kernel)
            } else {
                with_neon(kernel)
            }
        }
    }
}

impl<const DOTPROD: bool, const I8MM: bool> Lanes for Arm<DOTPROD, I8MM> {
    type Int = NeonInt;
    type Halves = [u16; LANES];
    const FUSES_DOTS: bool = DOTPROD;
    const PAIRS_STEPS: bool = I8MM;

    intrinsics! {
        fn splat(value: f32) -> Self { Self([vdupq_n_f32(value); 2]) }
        fn from_i32(integers: NeonInt) -> Self { by_halves!(a = integers => vcvtq_f32_s32(a)) }
        fn round(self) -> NeonInt { by_halves!(a = self => vcvtnq_s32_f32(a)) }
        fn max(self, other: Self) -> Self { by_halves!(a = self, b = other => vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn from_bf16(bits: [u16; LANES]) -> Self { by_halves!(a = bits => vshll_n_u16::<16>(a)) }
        fn from_f16(bits: [u16; LANES]) -> Self { by_halves!(a = bits => vcvt_f32_f16(vreinterpret_f16_u16(a))) }

        fn mul_add(self, factor: Self, addend: Self) -> Self {
            by_halves!(a = self, b = factor, c = addend => vfmaq_f32(c, a, b))
        }

        fn sums(vectors: [Self; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let first = vpaddq_f32(vaddq_f32(a.0[0], a.0[1]), vaddq_f32(b.0[0], b.0[1]));
            let second = vpaddq_f32(vaddq_f32(c.0[0], c.0[1]), vaddq_f32(d.0[0], d.0[1]));
            cast(vpaddq_f32(first, second))
        }

        // `smmla` takes eight bytes of each of two tokens, and gives their two sums for one row, then for the other.
        fn pair_steps(steps: [NeonInt; 2]) -> [NeonInt; 2] {
            [
                by_halves!(a = steps[0], b = steps[1] => vzip1q_s32(a, b)),
                by_halves!(a = steps[0], b = steps[1] => vzip2q_s32(a, b)),
            ]
        }

        fn add_dot_pairs(sums: [NeonInt; 2], rows: [[i32; 2]; 2], steps: [NeonInt; 2]) -> [NeonInt; 2] {
            let rows = vcombine_s8(cast(rows[0]), cast(rows[1]));
            [
                by_halves!(sums = sums[0], tokens = steps[0] => smmla(sums, rows, tokens)),
                by_halves!(sums = sums[1], tokens = steps[1] => smmla(sums, rows, tokens)),
            ]
        }

        fn sums_by_row(sums: [NeonInt; 2]) -> [NeonInt; 2] {
            [
                by_halves!(a = sums[0], b = sums[1] => vzip1q_s64(a, b)),
                by_halves!(a = sums[0], b = sums[1] => vzip2q_s64(a, b)),
            ]
        }
    }
}

/// The columns of a 4 by 4 block.
#[target_feature(enable = "neon")]
#[inline]
fn transpose_block([a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
    let low = (vzip1q_f32(a, c), vzip1q_f32(b, d));
    let high = (vzip2q_f32(a, c), vzip2q_f32(b, d));
    [vzip1q_f32(low.0, low.1), vzip2q_f32(low.0, low.1), vzip1q_f32(high.0, high.1), vzip2q_f32(high.0, high.1)]
}

impl<const DOTPROD: bool, const I8MM: bool> Vector for Arm<DOTPROD, I8MM> {
    intrinsics! {
        fn sum(self) -> f32 { vaddvq_f32(vaddq_f32(self.0[0], self.0[1])) }
        fn largest(self) -> f32 { vmaxnmvq_f32(vmaxnmq_f32(self.0[0], self.0[1])) }

        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            by_halves!(a = self, b = bound, yes = then, no = otherwise => vbslq_f32(vcltq_f32(a, b), yes, no))
        }

        fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
            let mut columns = rows;
            for (down, rows) in rows.as_chunks::<4>().0.iter().enumerate() {
                for across in 0..2 {
                    let block = [rows[0].0[across], rows[1].0[across], rows[2].0[across], rows[3].0[across]];
                    for (index, column) in transpose_block(block).into_iter().enumerate() {
                        columns[4 * across + index].0[down] = column;
                    }
                }
            }
            columns
        }
    }
}

impl IntLanes for NeonInt {
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    intrinsics! {
        fn splat(value: i32) -> Self { Self([vdupq_n_s32(value); 2]) }
        fn add_i16(self, other: Self) -> Self { by_halves!(a = self, b = other => vaddq_s16(a, b)) }
        fn add_i32(self, other: Self) -> Self { by_halves!(a = self, b = other => vaddq_s32(a, b)) }
        fn shift_left_i32<const BITS: i32>(self) -> Self { by_halves!(a = self => vshlq_n_s32::<BITS>(a)) }
        fn widen_pairs(self) -> Self { by_halves!(a = self => vpaddlq_s16(a)) }

        fn dot_u8_i8(self, signed: Self) -> Self {
            by_halves!(a = self, b = signed => vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
        }

        fn dot_i16(self, other: Self) -> Self {
            by_halves!(a = self, b = other => vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        }

        fn fused_dot_u8_i8(self, unsigned: Self, signed: Self) -> Self {
            by_halves!(sums = self, a = unsigned, b = signed => sdot(sums, a, b))
        }
    }
}

impl Integers for NeonInt {
    intrinsics! {
        fn and(self, other: Self) -> Self { by_halves!(a = self, b = other => vandq_s32(a, b)) }
        fn shift_right_u16<const BITS: i32>(self) -> Self { by_halves!(a = self => vshrq_n_u16::<BITS>(a)) }
        fn look_up(self, table: [u8; 16]) -> Self { by_halves!(a = self => vqtbl1q_u8(cast(table), a)) }
        fn i16_from_i8(bytes: [i8; 16]) -> Self { by_halves!(a = bytes => vmovl_s8(a)) }
        fn from_i8(bytes: [i8; LANES]) -> Self { by_halves!(a = vmovl_s8(cast(bytes)) => vmovl_s16(a)) }

        fn shift_right_u16_by(self, bits: usize) -> Self {
            by_halves!(a = self => vshlq_u16(a, vdupq_n_s16(-(bits as i16))))
        }

        fn shift_left_u16_by(self, bits: usize) -> Self {
            by_halves!(a = self => vshlq_u16(a, vdupq_n_s16(bits as i16)))
        }

        fn nibbles(self) -> [Self; 2] {
            [self.and(Self::splat(0x0f0f_0f0f)), by_halves!(a = self => vshrq_n_u8::<4>(a))]
        }

        fn narrow_i32(self, next: Self) -> Self {
            let [a, b, c, d] = cast([self, next]);
            cast([vuzp1q_s16(a, b), vuzp1q_s16(c, d)])
        }

        fn narrow_i16_even_odd(self, next: Self) -> Self {
            let [a, b, c, d] = cast([self, next]);
            let first = vuzp1q_s8(a, b);
            let second = vuzp1q_s8(c, d);
            cast([vuzp1q_s8(first, second), vuzp2q_s8(first, second)])
        }

        fn unpack(stream: [u8; 16], codes: &Unpacker) -> Self {
            let lower = vdupq_n_s16(-codes.lower as i16);
            by_halves!(bytes = codes.bytes, raise = codes.raise => {
                vshlq_u16(vmulq_u16(cast(vqtbl1q_u8(cast(stream), bytes)), raise), lower)
            })
        }
    }
}
