//! Pure functions from the index to what should be: no I/O and no clock.

pub mod addressing;
pub mod allocation;
pub mod arms;
pub mod coverage;
pub mod events;
pub mod forwarding;
mod hand_written;
pub mod members;
pub mod network_status;
pub mod pod_addresses;
pub mod pod_setup;
pub mod slices;
pub mod status;
#[cfg(test)]
mod tests;
mod trust;
