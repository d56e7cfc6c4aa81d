//! What the packet path needs of every backend, in flat arrays by id.

use std::net::{Ipv4Addr, Ipv6Addr};

use sidelane_api::config::Mac;

use super::{Backend, NetworkId, Service, set_by_id};
use crate::table::atomic::{AtomicU64, Ordering::Relaxed};
use crate::table::prefetch::prefetch;
use crate::wire::address::{Address, MaybeAddress, of_family};
use crate::wire::ethernet::MacWord;

#[derive(Clone, Default)]
pub struct Backends {
    /// Each backend's service, or 0 if it is gone, and its position there.
    positions: Vec<(u32, u32)>,
    /// By the family of the flow.
    hops: [Vec<Hop>; 2],
    v4: Vec<MaybeAddress<Ipv4Addr>>,
    v6: Vec<MaybeAddress<Ipv6Addr>>,
    /// Empty until a backend is taken out.
    down: Vec<bool>,
}

/// A copy of the next hop's MAC, or 0 if that is unknown or the backend is gone or down. It is the
/// only part of a snapshot that changes: the resolver keeps it current.
///
/// For a service with two arms, the bits above the MAC have [`ACROSS`] and the backends' network. So
/// the one test that tells a known MAC from none also sets those backends apart.
#[derive(Default)]
struct Hop(AtomicU64);

const ACROSS: u64 = 1 << 63;
const NETWORK_SHIFT: u32 = 48;

impl Clone for Hop {
    fn clone(&self) -> Self {
        Self(AtomicU64::new(self.0.load(Relaxed)))
    }
}

/// The next hops for flows of one family.
#[derive(Clone, Copy)]
pub struct Hops<'a>(&'a [Hop]);

impl Hops<'_> {
    /// Of a backend whose service has one arm.
    #[inline(always)]
    pub fn get(self, backend: u32) -> Option<MacWord> {
        let word = self.0.get(backend as usize)?.0.load(Relaxed);
        (word.cast_signed() > 0).then_some(MacWord(word))
    }

    /// Of any backend. The network is [`NetworkId::NONE`] unless its service has two arms.
    #[inline(always)]
    pub fn with_network(self, backend: u32) -> Option<(MacWord, NetworkId)> {
        let word = self.0.get(backend as usize)?.0.load(Relaxed);
        let network = NetworkId(((word & !ACROSS) >> NETWORK_SHIFT) as u16);
        Some((MacWord::known(word & MacWord::BITS)?, network))
    }

    #[inline(always)]
    pub fn prefetch(self, backend: u32) {
        self.0.get(backend as usize).inspect(|hop| prefetch(*hop));
    }
}

impl Backends {
    /// Adds a backend whose next hops are not known yet.
    pub fn insert(&mut self, service: &Service, position: usize) {
        let across = ACROSS | u64::from(service.backend_network.0) << NETWORK_SHIFT;
        let hop = if service.backend_network == service.network { 0 } else { across };
        self.set(&service.backends[position], (service.id, position as u32), hop);
    }

    fn set(&mut self, backend: &Backend, position: (u32, u32), hop: u64) {
        set_by_id(&mut self.positions, backend.id, position);
        if backend.is_down || self.is_down(backend.id) {
            set_by_id(&mut self.down, backend.id, backend.is_down);
        }
        if let Some(target) = backend.targets[0] {
            set_by_id(&mut self.hops[0], backend.id, Hop(AtomicU64::new(hop)));
            set_by_id(&mut self.v4, backend.id, target.address.and_then(Address::from_ip).into());
        }
        if let Some(target) = backend.targets[1] {
            set_by_id(&mut self.hops[1], backend.id, Hop(AtomicU64::new(hop)));
            set_by_id(&mut self.v6, backend.id, target.address.and_then(Address::from_ip).into());
        }
    }

    pub fn remove(&mut self, backend: &Backend) {
        self.set(backend, (0, 0), 0);
    }

    #[inline(always)]
    pub fn is_down(&self, id: u32) -> bool {
        self.down.get(id as usize) == Some(&true)
    }

    /// A backend that is down gets no copy of its next hop. That sends its packets off the path of
    /// hits, which needs no test of its own, to where each flow stays or leaves.
    pub fn set_hop(&self, family: usize, backend: u32, mac: Option<Mac>) {
        let mac = mac.filter(|_| self.position(backend).is_some() && !self.is_down(backend));
        let (mac, Hop(hop)) = (mac.unwrap_or_default(), &self.hops[family][backend as usize]);
        hop.store(hop.load(Relaxed) & !MacWord::BITS | MacWord::from(mac).0, Relaxed);
    }

    #[inline(always)]
    pub fn position(&self, id: u32) -> Option<(u32, usize)> {
        let &(service, position) = self.positions.get(id as usize)?;
        (service != 0).then_some((service, position as usize))
    }

    #[inline(always)]
    pub fn hops(&self, family: usize) -> Hops<'_> {
        Hops(&self.hops[family])
    }

    /// The backend's address for flows of family `A`, if that is of the same family.
    #[inline(always)]
    pub fn address<A: Address>(&self, id: u32) -> Option<A> {
        self.addresses().get(id as usize)?.get()
    }

    #[inline(always)]
    pub fn addresses<A: Address>(&self) -> &[MaybeAddress<A>] {
        of_family::<Vec<MaybeAddress<A>>>(&self.v4, &self.v6)
    }

    pub fn bytes(&self) -> usize {
        let hops: usize = self.hops.iter().map(|hops| size_of_val(&**hops)).sum();
        hops + size_of_val(&*self.positions) + size_of_val(&*self.v4) + size_of_val(&*self.v6)
    }
}
