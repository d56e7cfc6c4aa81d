//! The packet engine: bytes in, verdict out. It does no I/O and reads no clock.
//!
//! A [`Balancer`] compiles configurations into snapshots and does the housekeeping. Each of its
//! [`Worker`]s turns received bursts into bursts to send.

mod address;
mod balancer;
pub mod cache;
mod conntrack;
mod counters;
mod drop_reason;
pub mod maglev;
mod neighbors;
pub mod ownership;
mod packet;
mod path_mtus;
pub mod rcu;
mod records;
mod rendezvous;
pub mod replication;
mod snapshot;
pub mod spread;
mod steer;
mod sync;
pub mod table;
mod time;
mod wire;
mod worker;

pub use balancer::{
    Attachment, Author, Balancer, Cursor, Draft, Drains, Error, Flush, HealthNews, InForce,
    NeededTable, PortInfo, Room, Saved, Settings, Store,
};
pub use drop_reason::DropReason;
pub use packet::{HeapPacket, HeapPool, Packet, Pool};
pub use time::Time;
pub use wire::offload;
pub use worker::{BURST, Fate, Note, Vectors, Worker};
