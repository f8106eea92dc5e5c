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
        advise_huge_pages(buffer, true);
    }
}

/// For a large buffer that is written a little at a time. A system that gives huge pages unasked would make 2 MiB
/// resident for each head of each layer of the KV cache, at its first token.
pub fn keep_small_pages<T>(buffer: &mut [T]) {
    advise_huge_pages(buffer, false);
}

#[cfg(target_os = "linux")]
fn advise_huge_pages<T>(buffer: &mut [T], wanted: bool) {
    let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: the advice changes no contents, and a refusal does no harm.
    unsafe {
        let skew = buffer.as_ptr().addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::madvise(buffer.as_mut_ptr().wrapping_byte_sub(skew).cast(), skew + size_of_val(buffer), advice);
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages<T>(_: &mut [T], _: bool) {}
