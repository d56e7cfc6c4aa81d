//! Compares a word with those of a bucket's four slots at once.
#![allow(unsafe_code)]

use super::atomic::{AtomicU64, Ordering};
use super::slot::WAYS;

/// A bit for each word of the row whose bits under `mask` are `wanted`.
#[cfg(all(target_arch = "x86_64", not(loom)))]
#[inline(always)]
pub fn matching(row: &[AtomicU64; WAYS], _: Ordering, mask: u64, wanted: u64) -> u32 {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 processor has SSE2, and the row has 32 bytes. The loads are as good as
    // atomic ones of its aligned words. x86 keeps loads in their order, and behind atomic writes.
    unsafe {
        let (low, high): (__m128i, __m128i);
        std::arch::asm!(
            "movdqu {low}, [{row}]",
            "movdqu {high}, [{row} + 16]",
            low = out(xmm_reg) low,
            high = out(xmm_reg) high,
            row = in(reg) row.as_ptr(),
            options(nostack, preserves_flags),
        );
        let (mask, wanted) = (_mm_set1_epi64x(mask as i64), _mm_set1_epi64x(wanted as i64));
        let wrong = |words| _mm_and_si128(_mm_xor_si128(words, wanted), mask);
        // Packing saturates, so what is not zero stays so.
        let matches =
            _mm_cmpeq_epi32(_mm_packs_epi32(wrong(low), wrong(high)), _mm_setzero_si128());
        _mm_movemask_ps(_mm_castsi128_ps(matches)) as u32
    }
}

#[cfg(not(all(target_arch = "x86_64", not(loom))))]
#[inline(always)]
pub fn matching(row: &[AtomicU64; WAYS], order: Ordering, mask: u64, wanted: u64) -> u32 {
    (0..WAYS).fold(0, |bits, way| bits | u32::from(row[way].load(order) & mask == wanted) << way)
}
