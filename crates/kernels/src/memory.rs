//! Preparing the memory that weights, caches and activations live in.

/// Fills new memory with zeros.
pub fn clear(bytes: &mut [u8]) {
    offer_huge_pages(bytes);
    bytes.fill(0);
}

/// For a large buffer that is about to be written whole. With small pages, decode misses the TLB on every
/// page of the weights, and a vision tower faults on every page of its activations.
pub fn offer_huge_pages<T>(buffer: &mut [T]) {
    if size_of_val(buffer) >= 1 << 20 {
        // SAFETY: the advice changes no contents, and a refusal does no harm.
        #[cfg(target_os = "linux")]
        unsafe {
            let skew = buffer.as_ptr().addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let start = buffer.as_mut_ptr().wrapping_byte_sub(skew).cast();
            libc::madvise(start, skew + size_of_val(buffer), libc::MADV_HUGEPAGE);
        }
    }
}
