//! The logs and metrics that both of sidelane's programs have.

mod address;
mod escape;
pub mod logs;
pub mod metrics;

pub use address::Address;
pub use escape::harmless;
