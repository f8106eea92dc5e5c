//! Vectors, with one implementation for each instruction set.
//!
//! Kernels are generic over [`Vector`] and marked `#[inline(always)]`, closures included, so that they are compiled
//! inside [`Target::enter`] with its instructions enabled. The general SIMD crates lack the byte multiplies and
//! half-precision loads that these kernels live on.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod lanes;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod prefetch;
#[cfg(test)]
mod tests;
mod vector;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::{Avx512, Avx512Vnni};
pub(crate) use lanes::{IntLanes, Lanes};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::{Neon, NeonDotprod, NeonI8mm};
pub(crate) use portable::Portable;
pub(crate) use prefetch::{Ahead, LINE, prefetch, prefetch_all};
pub(crate) use vector::{Integers, LANES, Target, Unpacker, Vector};

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "aarch64")]
    NeonDotprod,
    #[cfg(target_arch = "aarch64")]
    NeonI8mm,
}

impl Isa {
    /// The best comes last.
    pub fn available() -> impl Iterator<Item = Self> {
        let found = [Self::Portable].into_iter();
        #[cfg(target_arch = "x86_64")]
        let found = {
            let avx2 =
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
            let avx512 = avx2 && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl");
            let vnni = avx512 && is_x86_feature_detected!("avx512vnni");
            let kinds = [(avx2, Self::Avx2), (avx512, Self::Avx512), (vnni, Self::Avx512Vnni)];
            found.chain(kinds.into_iter().filter_map(|(has, kind)| has.then_some(kind)))
        };
        #[cfg(target_arch = "aarch64")]
        let found = {
            let dotprod = std::arch::is_aarch64_feature_detected!("dotprod");
            let i8mm = dotprod && std::arch::is_aarch64_feature_detected!("i8mm");
            let kinds = [(true, Self::Neon), (dotprod, Self::NeonDotprod), (i8mm, Self::NeonI8mm)];
            found.chain(kinds.into_iter().filter_map(|(has, kind)| has.then_some(kind)))
        };
        found
    }

    /// Whether it multiplies bytes in fewer instructions than f32.
    pub fn has_byte_dots(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        if self == Self::Neon {
            return false;
        }
        self != Self::Portable
    }

    /// The same for i16. NEON takes four instructions for eight of them, and two for eight f32.
    pub fn has_i16_dots(self) -> bool {
        cfg!(target_arch = "x86_64") && self != Self::Portable
    }
}

/// Defines methods whose bodies are intrinsics on registers.
macro_rules! intrinsics {
    ($(fn $name:ident $(<const $constant:ident: i32>)? ($($arguments:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $constant: i32>)? ($($arguments)*) -> $result {
            // SAFETY: only `vectorised!` names these types, and only once `Isa::available` has found their
            // instructions.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

/// Evaluates an expression with the named type standing for the vector of an [`Isa`]. Nothing else names those types.
macro_rules! vectorised {
    ($isa:expr, $vector:ident => $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable => vectorised!(@enter Portable, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2 => vectorised!(@enter Avx2, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512 => vectorised!(@enter Avx512, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512Vnni => vectorised!(@enter Avx512Vnni, $vector, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon => vectorised!(@enter Neon, $vector, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::NeonDotprod => vectorised!(@enter NeonDotprod, $vector, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::NeonI8mm => vectorised!(@enter NeonI8mm, $vector, $body),
        }
    };
    (@enter $name:ident, $vector:ident, $body:expr) => {{
        type $vector = $crate::simd::$name;
        <$vector as $crate::simd::Target>::enter(#[inline(always)] || $body)
    }};
}
pub(crate) use vectorised;
