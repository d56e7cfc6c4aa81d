//! The packet engine: bytes in, verdict out. It does no I/O and reads no clock.
//!
//! A [`Balancer`] compiles configurations into snapshots and does the housekeeping. Each of its
//! [`Worker`]s turns received bursts into bursts to send.

mod balancer;
mod compile;
mod conntrack;
mod counters;
mod drop_reason;
pub mod election;
pub mod flowsync;
mod health;
mod inspect;
mod neighbor;
mod neighbor_table;
mod packet;
mod peers;
mod persist;
mod snapshot;
mod steer;
mod sweeper;
pub mod table;
mod time;
mod wire;
mod worker;

pub use balancer::{Balancer, Configurator, Settings};
pub use compile::{Attachment, Author, Change, Drains, Error, FreeMemory, PortInfo, RunningConfig};
pub use drop_reason::DropReason;
pub use health::HealthNews;
pub use inspect::{Cursor, Flush};
pub use packet::{HeapPacket, HeapPool, Packet, Pool};
pub use persist::{NeededTable, Saved, StateStore};
pub use snapshot::{Learned, LearnedRoute, LearnedRoutes, rcu};
pub use time::Time;
pub use wire::{offload, spread};
pub use worker::{BURST, Fate, Note, Vectors, Worker};
