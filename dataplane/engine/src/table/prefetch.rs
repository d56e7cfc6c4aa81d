//! Hints that start loading a cache line. They take any address, and change nothing that can be seen.
#![allow(unsafe_code)]

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Takes the line from the core that has it, so that a write needn't ask again.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    // Stable Rust emits `prefetchw` only through assembly.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors without this one take it as a NOP.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
