//! Makes test traffic, and checks what a balancer made of it.
//!
//! Flows are numbered. A flow's number decides its client address, client port and VIP, and it
//! travels in a field that no forwarding mode rewrites, so a frame can be traced to its flow
//! after NAT too.

mod check;
mod make;
mod traffic;

pub use check::{Checker, Findings, Forwarding};
pub use make::{BURST, Maker, Stage};
pub use traffic::{Protocol, Scramble, Sizes, Traffic};
