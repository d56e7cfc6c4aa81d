//! The packet engine: bytes in, verdict out. It does no I/O and reads no clock.
//!
//! A [`Balancer`] compiles configurations into snapshots and does the housekeeping. Each of its
//! [`Worker`]s turns received bursts into bursts to send.

mod address;
mod balancer;
pub mod cache;
mod compile;
mod conntrack;
mod counters;
mod drop_reason;
pub mod election;
pub mod flowsync;
mod health;
mod inspect;
pub mod maglev;
mod neighbor;
mod neighbors;
mod packet;
mod path_mtus;
mod peers;
mod persist;
pub mod rcu;
mod rendezvous;
mod snapshot;
pub mod spread;
mod steer;
mod sweeper;
mod sync;
pub mod table;
mod time;
mod wire;
mod worker;

pub use balancer::{Attachment, Balancer, Error, PortInfo, Settings};
pub use compile::{Author, Draft, Drains, InForce, Room};
pub use drop_reason::DropReason;
pub use health::HealthNews;
pub use inspect::{Cursor, Flush};
pub use packet::{HeapPacket, HeapPool, Packet, Pool};
pub use persist::{NeededTable, Saved, Store};
pub use time::Time;
pub use wire::offload;
pub use worker::{BURST, Fate, Note, Vectors, Worker};
