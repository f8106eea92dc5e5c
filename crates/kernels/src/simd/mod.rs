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
mod portable;
mod prefetch;
mod vector;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::{Avx512, Avx512Vnni};
pub(crate) use lanes::{IntLanes, Lanes};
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
        found
    }
}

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
        }
    };
    (@enter $name:ident, $vector:ident, $body:expr) => {{
        type $vector = $crate::simd::$name;
        <$vector as $crate::simd::Target>::enter(#[inline(always)] || $body)
    }};
}
pub(crate) use vectorised;
