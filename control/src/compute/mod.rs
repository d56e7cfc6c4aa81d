//! Pure functions from the index to what should be: no I/O and no clock.

pub mod allocation;
pub mod callers;
pub mod duties;
pub mod forwarding;
mod hand_written;
pub mod members;
pub mod slices;
pub mod status;
