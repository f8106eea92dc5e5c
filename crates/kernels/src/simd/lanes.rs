//! What vectors of every width can do.

use std::ops::{Add, Mul, Sub};

use bytemuck::Pod;

/// Some f32 side by side.
pub(crate) trait Lanes: Pod + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    type Int: IntLanes;
    /// Sixteen bits for each lane.
    type Halves: Pod;
    const COUNT: usize = size_of::<Self>() / size_of::<f32>();
    /// Whether the fused dot products of [`IntLanes`] may be used.
    const FUSES_DOTS: bool = false;
    /// Whether [`Self::pair_steps`] and the two methods after it may be used.
    const PAIRS_STEPS: bool = false;

    fn splat(value: f32) -> Self;
    fn from_bf16(bits: Self::Halves) -> Self;
    fn from_f16(bits: Self::Halves) -> Self;
    fn from_i32(integers: Self::Int) -> Self;
    /// To the nearest i32, ties to even. The lanes must be below 2^22 in size.
    fn round(self) -> Self::Int;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `other` where either is NaN.
    fn max(self, other: Self) -> Self;
    fn sums(vectors: [Self; 4]) -> [f32; 4];

    /// Adds [`IntLanes::dot_i16`] to running sums.
    #[inline(always)]
    fn add_dot_i16(sums: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int {
        if Self::FUSES_DOTS { sums.fused_dot_i16(a, b) } else { sums.add_i32(a.dot_i16(b).pinned()) }
    }

    /// Adds products of u8 and i8 to running sums, which only [`Self::byte_sums`] can read. They must fit in i16.
    #[inline(always)]
    fn add_dot_bytes(sums: Self::Int, unsigned: Self::Int, signed: Self::Int) -> Self::Int {
        if Self::FUSES_DOTS { sums.fused_dot_u8_i8(unsigned, signed) } else { sums.add_i16(unsigned.dot_u8_i8(signed)) }
    }

    #[inline(always)]
    fn byte_sums(sums: Self::Int) -> Self {
        Self::from_i32(if Self::FUSES_DOTS { sums } else { sums.widen_pairs() })
    }

    /// Arranges two consecutive words of each lane's bytes for [`Self::add_dot_pairs`].
    fn pair_steps(_steps: [Self::Int; 2]) -> [Self::Int; 2] {
        unreachable!("it needs `PAIRS_STEPS`")
    }

    /// Adds the products of each of two rows' eight bytes with each lane's eight to running sums.
    fn add_dot_pairs(_sums: [Self::Int; 2], _rows: [[i32; 2]; 2], _steps: [Self::Int; 2]) -> [Self::Int; 2] {
        unreachable!("it needs `PAIRS_STEPS`")
    }

    /// From those sums, the i32 of the first row and of the second.
    fn sums_by_row(_sums: [Self::Int; 2]) -> [Self::Int; 2] {
        unreachable!("it needs `PAIRS_STEPS`")
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::zeroed()
    }

    #[inline(always)]
    fn bits(self) -> Self::Int {
        bytemuck::cast(self)
    }

    /// # Safety
    /// A float for each lane must be readable at `from`.
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// A float for each lane must be writable at `to`.
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// The first floats of `from`.
    #[inline(always)]
    fn read(from: &[f32]) -> Self {
        // SAFETY: the slice has a float for each lane.
        unsafe { Self::load(from[..Self::COUNT].as_ptr()) }
    }

    #[inline(always)]
    fn write(self, to: &mut [f32]) {
        // SAFETY: the slice has a float for each lane.
        unsafe { self.store(to[..Self::COUNT].as_mut_ptr()) }
    }
}

/// As many bytes, seen as integers of 8, 16 or 32 bits.
pub(crate) trait IntLanes: Pod {
    fn splat(value: i32) -> Self;
    fn add_i16(self, other: Self) -> Self;
    fn add_i32(self, other: Self) -> Self;
    fn shift_left_i32<const BITS: i32>(self) -> Self;
    /// Multiplies u8 by i8, and adds neighbours into i16. The u8 must be below 128, since Arm takes them as signed.
    fn dot_u8_i8(self, signed: Self) -> Self;
    /// Multiplies i16 by i16, and adds neighbours into i32.
    fn dot_i16(self, other: Self) -> Self;
    /// The same value, hidden from the optimiser, which would otherwise regroup a running sum and spill its terms.
    fn pinned(self) -> Self;

    /// Adds each four products to an i32. It needs [`Lanes::FUSES_DOTS`].
    #[inline(always)]
    fn fused_dot_u8_i8(self, unsigned: Self, signed: Self) -> Self {
        self.add_i32(unsigned.dot_u8_i8(signed).widen_pairs())
    }

    /// Adds each two products to an i32. On x86-64 it needs [`Lanes::FUSES_DOTS`].
    #[inline(always)]
    fn fused_dot_i16(self, a: Self, b: Self) -> Self {
        self.add_i32(a.dot_i16(b))
    }

    /// Adds neighbouring i16 into i32.
    #[inline(always)]
    fn widen_pairs(self) -> Self {
        self.dot_i16(Self::splat(0x0001_0001))
    }
}
