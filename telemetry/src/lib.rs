//! The logs, metrics and HTTP server that both of sidelane's programs have.

mod address;
mod escape;
pub mod http;
pub mod logs;
pub mod metrics;

pub use address::ListenAddress;
pub use escape::harmless;
