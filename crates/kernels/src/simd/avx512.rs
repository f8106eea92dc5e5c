//! AVX-512, which holds a whole step of a panel in one register. With VNNI, integers are multiplied and added at once.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{IntLanes, Lanes, Target, avx2::Avx, intrinsics};

pub(crate) type Avx512 = Avx<true, false>;
pub(crate) type Avx512Vnni = Avx<true, true>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Sixteen<const VNNI: bool>(__m512);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct SixteenInt(__m512i);

#[target_feature(enable = "avx512bw,avx512vl")]
#[inline(never)]
fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx512bw,avx512vl,avx512vnni")]
#[inline(never)]
fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx512f")]
#[inline]
fn pin(mut value: __m512i) -> __m512i {
    // SAFETY: the assembly is only a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// Given the intrinsic, the compiler splits most of them into a multiplication and an addition, which is slower.
#[target_feature(enable = "avx512vnni")]
#[inline]
fn vpdpwssd(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled, and touches only its operands.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl<const VNNI: bool> Target for Avx<true, VNNI> {
    type Widest = Sixteen<VNNI>;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        // SAFETY: as in `intrinsics!`.
        unsafe { if VNNI { with_vnni(kernel) } else { with_features(kernel) } }
    }
}

impl<const VNNI: bool> std::ops::Add for Sixteen<VNNI> {
    type Output = Self;
    intrinsics! { fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) } }
}

impl<const VNNI: bool> std::ops::Sub for Sixteen<VNNI> {
    type Output = Self;
    intrinsics! { fn sub(self, other: Self) -> Self { Self(_mm512_sub_ps(self.0, other.0)) } }
}

impl<const VNNI: bool> std::ops::Mul for Sixteen<VNNI> {
    type Output = Self;
    intrinsics! { fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) } }
}

impl<const VNNI: bool> Lanes for Sixteen<VNNI> {
    type Int = SixteenInt;
    type Halves = [u16; 16];
    const FUSES_DOTS: bool = VNNI;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn from_bf16(bits: [u16; 16]) -> Self { cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(bits)))) }
        fn from_f16(bits: [u16; 16]) -> Self { Self(_mm512_cvtph_ps(cast(bits))) }
        fn from_i32(integers: SixteenInt) -> Self { Self(_mm512_cvtepi32_ps(integers.0)) }
        fn round(self) -> SixteenInt { SixteenInt(_mm512_cvtps_epi32(self.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        let [a, b, c, d]: [[Avx512; 2]; 4] = cast(vectors);
        Avx512::sums([a[0] + a[1], b[0] + b[1], c[0] + c[1], d[0] + d[1]])
    }
}

impl IntLanes for SixteenInt {
    intrinsics! {
        fn splat(value: i32) -> Self { Self(_mm512_set1_epi32(value)) }
        fn add_i16(self, other: Self) -> Self { Self(_mm512_add_epi16(self.0, other.0)) }
        fn add_i32(self, other: Self) -> Self { Self(_mm512_add_epi32(self.0, other.0)) }
        fn shift_left_i32<const BITS: i32>(self) -> Self { Self(_mm512_sllv_epi32(self.0, _mm512_set1_epi32(BITS))) }
        fn dot_u8_i8(self, signed: Self) -> Self { Self(_mm512_maddubs_epi16(self.0, signed.0)) }
        fn dot_i16(self, other: Self) -> Self { Self(_mm512_madd_epi16(self.0, other.0)) }
        fn fused_dot_u8_i8(self, unsigned: Self, signed: Self) -> Self {
            Self(_mm512_dpbusd_epi32(self.0, unsigned.0, signed.0))
        }
        fn fused_dot_i16(self, a: Self, b: Self) -> Self { Self(vpdpwssd(self.0, a.0, b.0)) }
        fn pinned(self) -> Self { Self(pin(self.0)) }
    }
}
