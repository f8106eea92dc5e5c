//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{IntLanes, Integers, LANES, Lanes, Target, Unpacker, Vector, intrinsics};

/// The same eight lanes serve AVX-512, whose kernels are compiled apart.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Avx<const HAS_512: bool, const VNNI: bool>(__m256);

pub(crate) type Avx2 = Avx<false, false>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Avx2Int(__m256i);

macro_rules! operator {
    ($name:ident, $method:ident, $intrinsic:ident) => {
        impl<const HAS_512: bool, const VNNI: bool> std::ops::$name for Avx<HAS_512, VNNI> {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    };
}
operator!(Add, add, _mm256_add_ps);
operator!(Sub, sub, _mm256_sub_ps);
operator!(Mul, mul, _mm256_mul_ps);
operator!(Div, div, _mm256_div_ps);

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx2")]
#[inline]
fn pin(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl Target for Avx2 {
    type Widest = Self;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce() -> R) -> R {
        // SAFETY: as in `intrinsics!`.
        unsafe { with_features(kernel) }
    }
}

impl<const HAS_512: bool, const VNNI: bool> Lanes for Avx<HAS_512, VNNI> {
    type Int = Avx2Int;
    type Halves = [u16; LANES];
    const FUSES_DOTS: bool = VNNI;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn from_i32(integers: Avx2Int) -> Self { Self(_mm256_cvtepi32_ps(integers.0)) }
        fn round(self) -> Avx2Int { Avx2Int(_mm256_cvtps_epi32(self.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn from_bf16(bits: [u16; LANES]) -> Self { cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(bits)))) }
        fn from_f16(bits: [u16; LANES]) -> Self { Self(_mm256_cvtph_ps(cast(bits))) }
        fn sums(vectors: [Self; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0));
            cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }
}

impl<const HAS_512: bool, const VNNI: bool> Vector for Avx<HAS_512, VNNI>
where
    Self: Target,
{
    intrinsics! {
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0)))
        }

        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn largest(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
            let mut quads = rows;
            for half in [0, 4] {
                let [a, b, c, d] = [rows[half].0, rows[half + 1].0, rows[half + 2].0, rows[half + 3].0];
                let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                quads[half].0 = _mm256_shuffle_ps::<0x44>(low.0, low.1);
                quads[half + 1].0 = _mm256_shuffle_ps::<0xee>(low.0, low.1);
                quads[half + 2].0 = _mm256_shuffle_ps::<0x44>(high.0, high.1);
                quads[half + 3].0 = _mm256_shuffle_ps::<0xee>(high.0, high.1);
            }
            let mut columns = quads;
            for index in 0..4 {
                columns[index].0 = _mm256_permute2f128_ps::<0x20>(quads[index].0, quads[index + 4].0);
                columns[index + 4].0 = _mm256_permute2f128_ps::<0x31>(quads[index].0, quads[index + 4].0);
            }
            columns
        }
    }
}

impl IntLanes for Avx2Int {
    intrinsics! {
        fn splat(value: i32) -> Self { Self(_mm256_set1_epi32(value)) }
        fn add_i16(self, other: Self) -> Self { Self(_mm256_add_epi16(self.0, other.0)) }
        fn add_i32(self, other: Self) -> Self { Self(_mm256_add_epi32(self.0, other.0)) }
        fn shift_left_i32<const BITS: i32>(self) -> Self { Self(_mm256_slli_epi32::<BITS>(self.0)) }
        fn dot_u8_i8(self, signed: Self) -> Self { Self(_mm256_maddubs_epi16(self.0, signed.0)) }
        fn dot_i16(self, other: Self) -> Self { Self(_mm256_madd_epi16(self.0, other.0)) }
        fn fused_dot_u8_i8(self, unsigned: Self, signed: Self) -> Self {
            Self(_mm256_dpbusd_epi32(self.0, unsigned.0, signed.0))
        }
        fn fused_dot_i16(self, a: Self, b: Self) -> Self { Self(_mm256_dpwssd_epi32(self.0, a.0, b.0)) }
        fn pinned(self) -> Self { Self(pin(self.0)) }
    }
}

impl Integers for Avx2Int {
    intrinsics! {
        fn and(self, other: Self) -> Self { Self(_mm256_and_si256(self.0, other.0)) }
        fn shift_right_u16<const BITS: i32>(self) -> Self { Self(_mm256_srli_epi16::<BITS>(self.0)) }

        fn narrow_i32(self, next: Self) -> Self {
            Self(_mm256_permute4x64_epi64::<0xd8>(_mm256_packs_epi32(self.0, next.0)))
        }

        fn narrow_i16_even_odd(self, next: Self) -> Self {
            let order = _mm256_broadcastsi128_si256(cast::<[u8; 16], _>([0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15]));
            let sorted = _mm256_shuffle_epi8(_mm256_packs_epi16(self.0, next.0), order);
            Self(_mm256_permutevar8x32_epi32(sorted, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }

        fn from_i8(bytes: [i8; LANES]) -> Self { Self(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(cast(bytes)))) }
        fn i16_from_i8(bytes: [i8; 16]) -> Self { Self(_mm256_cvtepi8_epi16(cast(bytes))) }
        fn shift_right_u16_by(self, bits: usize) -> Self { Self(_mm256_srl_epi16(self.0, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_left_u16_by(self, bits: usize) -> Self { Self(_mm256_sll_epi16(self.0, _mm_cvtsi32_si128(bits as i32))) }
        fn look_up(self, table: [u8; 16]) -> Self { Self(_mm256_shuffle_epi8(cast([table; 2]), self.0)) }

        fn unpack(stream: [u8; 16], codes: &Unpacker) -> Self {
            let pairs = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(stream)), cast(codes.bytes));
            let raised = _mm256_mullo_epi16(pairs, cast(codes.raise));
            Self(_mm256_srl_epi16(raised, _mm_cvtsi32_si128(codes.lower)))
        }
    }
}
