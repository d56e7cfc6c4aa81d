//! The MTUs of the paths to tunnels' far ends (RFC 2003, section 5, and RFC 2473, section 6.7).
//! Workers report what routers say, and housekeeping keeps the table.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_queue::ArrayQueue;

use super::Neighbor;
use crate::conntrack::AnyTagged;
use crate::snapshot::{Network, NetworkId};
use crate::table::{ANY_OWNER, Meta, Place, State, Table};

/// The most paths that are remembered.
pub const MOST_PATHS: usize = 1 << 16;
const QUEUE: usize = 1024;

pub struct PathMtus {
    mtus: Table<AnyTagged, u64>,
    /// By network id: the least of its paths' MTUs. A packet that fits this needs no lookup.
    narrowest: Box<[AtomicU16]>,
    /// Far ends, each with the MTU that an error has given.
    pub reports: ArrayQueue<(Neighbor, u16)>,
}

impl PathMtus {
    pub fn new(secret: [u64; 3]) -> io::Result<Self> {
        Ok(Self {
            mtus: Table::new(2 * MOST_PATHS, secret)?,
            narrowest: (0..NetworkId::LIMIT).map(|_| AtomicU16::new(u16::MAX)).collect(),
            reports: ArrayQueue::new(QUEUE),
        })
    }

    fn place(&self, far_end: Neighbor) -> Place<'_, AnyTagged, u64> {
        let key = AnyTagged { address: far_end.address, tag: far_end.network.with(0) };
        self.mtus.place(ANY_OWNER, key)
    }

    /// The MTU that all of the network's tunnels have at least, outer headers included.
    #[inline(always)]
    pub fn narrowest(&self, network: &Network) -> usize {
        let learned = self.narrowest.get(network.id.index()).map(|mtu| mtu.load(Relaxed));
        network.mtu.min(learned.unwrap_or(u16::MAX).into())
    }

    pub fn get(&self, network: &Network, address: IpAddr) -> usize {
        let entry = self.place(Neighbor { network: network.id, address }).find();
        entry.map_or(network.mtu, |entry| network.mtu.min(entry.value as usize))
    }

    pub fn set(&self, far_end: Neighbor, mtu: Option<u16>) {
        let place = self.place(far_end);
        match mtu {
            // The word means nothing here, but an entry must have an owner other than 0.
            Some(mtu) => place.put(Meta::new(1, 0, State::Confirmed, 0), mtu.into(), &()),
            None => place.find().is_some_and(|entry| entry.remove()),
        };
    }

    pub fn set_narrowest(&self, network: NetworkId, mtu: Option<u16>) {
        self.narrowest[network.index()].store(mtu.unwrap_or(u16::MAX), Relaxed);
    }
}
