//! Asking for memory before it is needed.

/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Walks through memory that will be read next, a little at each step of a loop, so that fetching overlaps arithmetic.
/// A burst of prefetches would stall as loads do. The addresses need not be valid.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    next: *const u8,
    pace: usize,
}

impl Ahead {
    /// For a loop that takes `steps` over `bytes` that end at `start`. A step covers at most a line.
    #[inline(always)]
    pub fn new<T>(start: *const T, bytes: usize, steps: usize) -> Self {
        Self { next: start.cast(), pace: bytes.div_ceil(steps.max(1)).min(LINE) }
    }

    /// Keeps asking for `items`, which are in the cache already.
    #[inline(always)]
    pub fn idle<T>(items: &[T]) -> Self {
        Self { next: items.as_ptr().cast(), pace: 0 }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        prefetch(self.next);
        self.next = self.next.wrapping_add(self.pace);
    }
}

/// Asks for every cache line of `bytes`.
#[inline(always)]
pub(crate) fn prefetch_all(bytes: &[u8]) {
    let skew = bytes.as_ptr().addr() % LINE;
    for offset in (0..skew + bytes.len()).step_by(LINE) {
        prefetch(bytes.as_ptr().wrapping_sub(skew).wrapping_add(offset));
    }
}

/// The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
