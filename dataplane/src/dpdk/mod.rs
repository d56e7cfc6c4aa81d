//! A safe wrapper around the parts of DPDK that the dataplane uses.

#![allow(unsafe_code)]

mod clock;
mod eal;
mod ethdev;
mod filters;
mod gate;
mod intake;
mod limits;
mod log;
mod mbuf;
mod memif;
mod recovery;
mod ring;
mod xstats;

pub use clock::Clock;
pub use eal::Eal;
pub use ethdev::{Counters, Ethdev, Link, Probed, Setup, Wiring};
pub use gate::{Gate, Lane, Order, Queue};
pub use intake::{Intake, IntakeSetup};
pub use limits::{Limits, Spreads};
pub use mbuf::{Mbuf, Mempool, PoolSize};
pub use memif::{Memif, Role};
pub use ring::Ring;
