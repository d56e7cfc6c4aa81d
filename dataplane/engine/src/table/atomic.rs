//! The atomics of the lock-free protocols, or loom's models of them.

#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence};

#[cfg(loom)]
pub use loom::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence};

/// Marks a `SeqCst` write that later `SeqCst` loads must not overtake. The language guarantees
/// that already, but loom models the guarantee only for fences.
#[inline(always)]
pub fn write_before_loads() {
    #[cfg(loom)]
    fence(Ordering::SeqCst);
}
