//! Pure functions from the index to what should be: no I/O and no clock.

pub mod allocation;
pub mod callers;
pub mod coverage;
pub mod duties;
pub mod events;
pub mod forwarding;
pub mod gate;
mod hand_written;
pub mod members;
pub mod network_status;
pub mod slices;
pub mod status;
pub mod survey;
#[cfg(test)]
mod tests;
mod trust;
