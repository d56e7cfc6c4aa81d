//! The logs and metrics that both of sidelane's programs have.

mod address;
pub mod logs;
pub mod metrics;

pub use address::Address;
