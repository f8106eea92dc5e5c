//! Slices of any of the three float types.

use std::ops::Range;

use half::{bf16, f16};

use crate::simd::{LANES, Lanes, Vector};

#[derive(Debug, Clone, Copy)]
pub enum Floats<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

#[derive(Debug)]
pub enum FloatsMut<'a> {
    F32(&'a mut [f32]),
    Bf16(&'a mut [bf16]),
    F16(&'a mut [f16]),
}

/// Evaluates an expression on the slice inside, whichever its type.
macro_rules! with_slice {
    ($kind:ident, $floats:expr, $slice:ident => $body:expr) => {
        match $floats {
            $kind::F32($slice) => $body,
            $kind::Bf16($slice) => $body,
            $kind::F16($slice) => $body,
        }
    };
}
pub(crate) use with_slice;

pub(crate) trait Element: bytemuck::Pod + Send + Sync {
    fn floats(slice: &[Self]) -> Floats<'_>;
    fn floats_mut(slice: &mut [Self]) -> FloatsMut<'_>;
    fn narrow(value: f32) -> Self;

    /// # Safety
    /// An element for each lane must be readable at `from`.
    unsafe fn load<L: Lanes>(from: *const Self) -> L;

    #[inline(always)]
    fn widen<V: Vector>(values: [Self; LANES]) -> V {
        // SAFETY: a `Vector` has that many lanes.
        unsafe { Self::load(values.as_ptr()) }
    }
}

macro_rules! element {
    ($type:ty, $variant:ident, $narrow:expr, $widen:expr) => {
        impl Element for $type {
            #[inline(always)]
            fn floats(slice: &[Self]) -> Floats<'_> {
                Floats::$variant(slice)
            }

            fn floats_mut(slice: &mut [Self]) -> FloatsMut<'_> {
                FloatsMut::$variant(slice)
            }

            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }

            #[inline(always)]
            unsafe fn load<L: Lanes>(from: *const Self) -> L {
                // SAFETY: the caller's promise.
                $widen(unsafe { std::ptr::read_unaligned(from.cast()) })
            }
        }
    };
}
element!(f32, F32, std::convert::identity, std::convert::identity);
element!(bf16, Bf16, bf16::from_f32, L::from_bf16);
element!(f16, F16, f16::from_f32, L::from_f16);

impl<'a> Floats<'a> {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        with_slice!(Self, self, slice => slice.len())
    }

    #[inline(always)]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        with_slice!(Self, self, slice => Element::floats(&slice[range]))
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> &'a [u8] {
        with_slice!(Self, self, slice => bytemuck::cast_slice(slice))
    }

    /// Fills `out` from the values that begin at `start`.
    #[inline(always)]
    pub(crate) fn widen<V: Vector>(self, start: usize, out: &mut [f32]) {
        with_slice!(Self, self, slice => widen::<V, _>(&slice[start..][..out.len()], out));
    }
}

impl FloatsMut<'_> {
    pub(crate) fn as_floats(&self) -> Floats<'_> {
        with_slice!(Self, self, slice => Element::floats(slice))
    }

    /// Cuts it into `count` equal pieces.
    pub(crate) fn split(&mut self, count: usize) -> Vec<FloatsMut<'_>> {
        let size = self.as_floats().len() / count;
        with_slice!(Self, self, slice => slice.chunks_mut(size).map(Element::floats_mut).collect())
    }

    /// Rounds `values` into the elements that begin at `start`.
    #[inline(always)]
    pub(crate) fn narrow(&mut self, start: usize, values: &[f32]) {
        with_slice!(Self, self, slice => {
            for (element, &value) in slice[start..][..values.len()].iter_mut().zip(values) {
                *element = Element::narrow(value);
            }
        });
    }
}

#[inline(always)]
fn widen<V: Vector, E: Element>(from: &[E], out: &mut [f32]) {
    let (chunks, rest) = from.as_chunks::<LANES>();
    let (out_chunks, out_rest) = out.as_chunks_mut::<LANES>();
    for (chunk, out) in chunks.iter().zip(out_chunks) {
        E::widen::<V>(*chunk).write(out);
    }
    if !rest.is_empty() {
        let mut padded = [E::zeroed(); LANES];
        padded[..rest.len()].copy_from_slice(rest);
        E::widen::<V>(padded).write_some(out_rest);
    }
}
