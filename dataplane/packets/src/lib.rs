//! Makes test traffic, and checks what a balancer made of it.
//!
//! Flows are numbered. A flow's number decides its client address, client port and VIP, and it
//! travels in a field that no forwarding mode rewrites, so a frame can be traced to its flow
//! after NAT too.

mod arrival;
mod check;
mod make;
mod neighbor;
mod rate;
mod stamp;
mod traffic;

pub use arrival::{Arrival, Destination};
pub use check::{CheckCounts, Checker, Expectation};
pub use make::{BURST, Maker, Stage};
pub use neighbor::{LinkPeer, NeighborMessage};
pub use rate::Rate;
pub use stamp::{Stamp, Stamper};
pub use traffic::{Protocol, Scramble, Sizes, Traffic};
