//! Numbers that differ from run to run.

use std::hash::{BuildHasher, RandomState};

/// The standard library keys each hasher differently, starting from the kernel's randomness.
pub fn word() -> u64 {
    RandomState::new().hash_one(())
}
