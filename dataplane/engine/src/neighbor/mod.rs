//! ARP, NDP and the MTUs of paths. In come snapshots, the time, and what workers have queued of the
//! frames they saw. Out go frames, and changes to the neighbour table.

mod announcer;
mod client_cache;
mod path_mtu;
mod resolver;

use std::collections::VecDeque;
use std::sync::Arc;

pub use announcer::Announcer;
use path_mtu::PathMtuDiscovery;
use resolver::Resolver;
pub use resolver::solicitation;
use sidelane_api::messages::NeighborRow;

use crate::Time;
use crate::compile::Succession;
use crate::neighbor_table::{Neighbor, NeighborTable};
use crate::snapshot::Tables;
use crate::steer::Context;

/// A slice ends with the service that reaches this.
const BACKENDS_A_SLICE: usize = 4096;

pub struct NeighborDiscovery {
    is_live: bool,
    resolver: Resolver,
    announcer: Announcer,
    path_mtus: PathMtuDiscovery,
    /// The changes of backends that the resolver has yet to hear of.
    unattached: VecDeque<Succession>,
}

impl NeighborDiscovery {
    /// Unless it is live, it sends only what a packet prompts.
    pub fn new(is_live: bool) -> Self {
        let (announcer, path_mtus, unattached) = Default::default();
        Self { is_live, resolver: Resolver::new(is_live), announcer, path_mtus, unattached }
    }

    /// From now on the election announces the addresses that replicas share.
    pub fn leave_shared_addresses(&mut self) {
        self.announcer.leaves_shared = true;
    }

    /// Prepares for the snapshot that is about to replace `old`.
    pub fn follow(
        &mut self,
        old: &Tables,
        next: &Tables,
        successions: Vec<Succession>,
        table: &NeighborTable,
        now: Time,
    ) {
        if !Arc::ptr_eq(&old.networks, &next.networks) {
            self.resolver.set_networks(&next.networks, table, now);
            self.resolver.restart(&next.networks, now, |new| {
                old.networks.get(new.id).is_some_and(|old| old.link_differs(new))
            });
        }
        if self.is_live && !Arc::ptr_eq(&old.index, &next.index) {
            self.announcer.plan(next, now, |network, address| {
                !old.index.role(network, address).is_claimed
                    || old.networks[network].link_differs(&next.networks[network])
            });
        }
        self.unattached.extend(successions);
        self.attach_slice(next, now);
    }

    /// Gives a slice of the changed backends their next hops, and returns whether all have them.
    pub fn attach_slice(&mut self, tables: &Tables, now: Time) -> bool {
        let mut backends = 0;
        while backends < BACKENDS_A_SLICE
            && let Some((old, new)) = self.unattached.pop_front()
        {
            old.iter().for_each(|old| self.resolver.detach(old, new.as_deref()));
            new.iter().for_each(|new| self.resolver.attach(new, tables, now));
            backends += old.iter().chain(&new).map(|service| service.backends.len()).sum::<usize>();
        }
        self.unattached.is_empty()
    }

    pub fn tick(&mut self, cx: &Context, send: &mut dyn FnMut(usize, &[u8])) {
        self.attach_slice(cx.tables, cx.now);
        self.announcer.tick(cx.tables, cx.now, send);
        self.resolver.tick(cx, send);
        self.path_mtus.tick(cx);
    }

    pub fn link_up(&mut self, tables: &Tables, port: usize, now: Time) {
        self.announcer.plan(tables, now, |network, _| tables.networks[network].port == port);
        self.resolver.restart(&tables.networks, now, |network| network.port == port);
    }

    pub fn answers(&self, neighbor: Neighbor) -> bool {
        self.resolver.answers(neighbor)
    }

    pub fn rows(&self, tables: &Tables) -> Vec<NeighborRow> {
        self.resolver.rows(&tables.networks)
    }
}
