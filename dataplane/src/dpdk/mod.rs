//! A safe wrapper around the parts of DPDK that the dataplane uses.

#![allow(unsafe_code)]

mod access;
mod clock;
mod eal;
mod ethdev;
mod filters;
mod kernel_rx;
mod limits;
mod log;
mod mbuf;
mod memif;
mod recovery;
mod ring;
mod tx_guard;

pub use access::{PortAccess, QueuePair, WorkerQueues};
pub use clock::Clock;
pub use eal::Eal;
pub use ethdev::{Ethdev, EthdevSetup, LinkState, PortCounters, PortResources, ProbedDevice};
pub use kernel_rx::KernelRx;
pub use limits::{DriverLimits, RssCoverage};
pub use mbuf::{Mbuf, Mempool, PoolSize};
pub use memif::{Memif, MemifRole};
pub use ring::MbufRing;
pub use tx_guard::{TxGuard, TxHabits};
