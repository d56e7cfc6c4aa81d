//! The engine through its public interface, on a virtual clock. Every random choice is seeded.
#![cfg(not(feature = "loom"))]

mod bursts;
mod rig;
