//! What the packet path needs of every backend, in flat arrays by id.

use std::net::{Ipv4Addr, Ipv6Addr};

use sidelane_api::config::Mac;

use super::{Backend, set_by_id};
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
    /// Empty until a health check takes a backend out.
    down: Vec<bool>,
}

/// A copy of the next hop's MAC, or 0 if that is unknown or the backend is gone or down. It is the
/// only part of a snapshot that changes: the resolver keeps it current.
#[derive(Default)]
struct Hop(AtomicU64);

impl Clone for Hop {
    fn clone(&self) -> Self {
        Self(AtomicU64::new(self.0.load(Relaxed)))
    }
}

/// The next hops for flows of one family.
#[derive(Clone, Copy)]
pub struct Hops<'a>(&'a [Hop]);

impl Hops<'_> {
    #[inline(always)]
    pub fn get(self, backend: u32) -> Option<MacWord> {
        MacWord::known(self.0.get(backend as usize)?.0.load(Relaxed))
    }

    #[inline(always)]
    pub fn prefetch(self, backend: u32) {
        self.0.get(backend as usize).inspect(|hop| prefetch(*hop));
    }
}

impl Backends {
    /// Adds a backend whose next hops are not known yet.
    pub fn insert(&mut self, service: u32, position: usize, backend: &Backend) {
        set_by_id(&mut self.positions, backend.id, (service, position as u32));
        if backend.is_down || self.is_down(backend.id) {
            set_by_id(&mut self.down, backend.id, backend.is_down);
        }
        if let Some(target) = backend.targets[0] {
            set_by_id(&mut self.hops[0], backend.id, Hop::default());
            set_by_id(&mut self.v4, backend.id, target.address.and_then(Address::from_ip).into());
        }
        if let Some(target) = backend.targets[1] {
            set_by_id(&mut self.hops[1], backend.id, Hop::default());
            set_by_id(&mut self.v6, backend.id, target.address.and_then(Address::from_ip).into());
        }
    }

    pub fn remove(&mut self, backend: &Backend) {
        self.insert(0, 0, backend);
    }

    #[inline(always)]
    pub fn is_down(&self, id: u32) -> bool {
        self.down.get(id as usize) == Some(&true)
    }

    /// A backend that is down gets no copy of its next hop. That sends its packets off the path of
    /// hits, which needs no test of its own, to where each flow stays or leaves.
    pub fn set_hop(&self, family: usize, backend: u32, mac: Option<Mac>) {
        let mac = mac.filter(|_| self.position(backend).is_some() && !self.is_down(backend));
        let mac = mac.unwrap_or_default();
        self.hops[family][backend as usize].0.store(MacWord::from(mac).0, Relaxed);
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
