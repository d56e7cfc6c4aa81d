//! Sums the threads' counters. Those count by id and are never cleared, so this remembers what each
//! id had when it got its present holder.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::Arc;

use sidelane_api::messages::{DropRow, Totals};

use crate::DropReason;
use crate::compile::Transition;
use crate::counters::{Counter, Counters, ServiceEvent};
use crate::snapshot::{NetworkId, Service, Tables, set_by_id};

#[derive(Default)]
pub struct Statistics {
    /// Housekeeping's own, then those of the other threads.
    counters: Vec<Arc<Counters>>,
    /// By backend id: the traffic of the id's earlier holders.
    inherited_traffic: Vec<[u64; 2]>,
    /// By service id: the traffic of the backends that it no longer has.
    departed_traffic: Vec<[u64; 2]>,
    /// By service id: the events of the id's earlier holders.
    inherited_events: Vec<[u64; ServiceEvent::COUNT]>,
    /// By network id, for each reason: the drops of the id's earlier holders.
    inherited_drops: Vec<Vec<u64>>,
    /// A snapshot's generation, and the bytes of its tables.
    pub(super) table_bytes: Cell<Option<(u64, usize)>>,
}

impl Statistics {
    pub fn new(housekeeping: Counters) -> Self {
        let counters = vec![Arc::new(housekeeping)];
        Self { counters, inherited_drops: vec![Vec::new()], ..Self::default() }
    }

    pub fn housekeeping(&self) -> &Counters {
        &self.counters[0]
    }

    pub fn threads(&self) -> usize {
        self.counters.len()
    }

    pub fn add_thread(&mut self) -> Arc<Counters> {
        let counters =
            Arc::new(Counters::new().expect("there is address space for a thread's counters"));
        self.counters.push(counters.clone());
        counters
    }

    /// Notes the ids that change hands when the transition replaces `tables`.
    pub fn follow(&mut self, tables: &Tables, transition: &Transition) {
        let networks = transition.next.networks.iter().map(|new| new.id);
        for id in networks.filter(|&id| tables.networks.get(id).is_none()) {
            let inherited = DropReason::ALL.iter().map(|&it| self.raw_drops(id, it)).collect();
            set_by_id(&mut self.inherited_drops, id.0.into(), inherited);
        }
        for (old, new) in &transition.successions {
            let Some(new) = new else { continue };
            if old.is_none() {
                let inherited = self.raw_events(new.id);
                set_by_id(&mut self.inherited_events, new.id, inherited);
            }
            let departed = old.as_ref().map_or([0, 0], |old| self.departed(old, new));
            set_by_id(&mut self.departed_traffic, new.id, departed);
            for backend in
                new.backends.iter().filter(|it| tables.backends.position(it.id).is_none())
            {
                let inherited = self.raw_traffic(backend.id);
                set_by_id(&mut self.inherited_traffic, backend.id, inherited);
            }
        }
    }

    pub fn totals(&self) -> Totals {
        let sum = |counter: fn(&Counters) -> &Counter| {
            self.counters.iter().map(|counters| counter(counters).get()).sum()
        };
        Totals {
            received: sum(|counters| &counters.received),
            forwarded: sum(|counters| &counters.forwarded),
            answered: sum(|counters| &counters.answered),
            dropped: sum(|counters| &counters.dropped),
            held: sum(|counters| &counters.held),
            generated: sum(|counters| &counters.generated),
            untracked: sum(|counters| &counters.untracked),
            evicted: sum(|counters| &counters.evicted),
        }
    }

    /// The packets and bytes that have gone to all holders of a backend id.
    fn raw_traffic(&self, backend: u32) -> [u64; 2] {
        self.counters.iter().map(|counters| counters.traffic().get(backend)).fold([0, 0], add)
    }

    /// The same for its present holder alone.
    pub fn traffic(&self, backend: u32) -> [u64; 2] {
        less(self.raw_traffic(backend), self.inherited_traffic[backend as usize])
    }

    fn raw_events(&self, service: u32) -> [u64; ServiceEvent::COUNT] {
        self.counters.iter().map(|counters| counters.events(service)).fold([0; _], add)
    }

    /// By [`ServiceEvent`].
    pub fn events(&self, service: u32) -> [u64; ServiceEvent::COUNT] {
        less(self.raw_events(service), self.inherited_events[service as usize])
    }

    pub fn service_traffic(&self, service: &Service) -> [u64; 2] {
        let present = service.backends.iter().map(|backend| self.traffic(backend.id));
        present.fold(self.departed_traffic[service.id as usize], add)
    }

    /// What has gone to the backends that a service will have lost once it is `new`.
    fn departed(&self, old: &Service, new: &Service) -> [u64; 2] {
        let kept: HashSet<_> = new.backends.iter().map(|backend| backend.id).collect();
        let leaving = old.backends.iter().filter(|backend| !kept.contains(&backend.id));
        leaving.map(|it| self.traffic(it.id)).fold(self.departed_traffic[old.id as usize], add)
    }

    fn raw_drops(&self, network: NetworkId, reason: DropReason) -> u64 {
        self.counters.iter().map(|counters| counters.drops(network, reason)).sum()
    }

    /// The reasons for which any packet has been dropped. The drops of networks that have been
    /// removed count as of no network.
    pub fn drops(&self, tables: &Tables) -> Vec<DropRow> {
        let mut rows = Vec::new();
        for &reason in DropReason::ALL {
            let mut row = |network: Option<&String>, packets| {
                rows.extend((packets > 0).then(|| DropRow {
                    network: network.cloned(),
                    reason: reason.name().into(),
                    packets,
                }));
            };
            let mut others = 0;
            for (id, inherited) in (0..).map(NetworkId).zip(&self.inherited_drops) {
                let Some(network) = tables.networks.get(id) else {
                    others += self.raw_drops(id, reason);
                    continue;
                };
                others += inherited[reason as usize];
                row(
                    Some(&network.config.name),
                    self.raw_drops(id, reason) - inherited[reason as usize],
                );
            }
            row(None, others);
        }
        rows
    }
}

fn add<const N: usize>(a: [u64; N], b: [u64; N]) -> [u64; N] {
    std::array::from_fn(|at| a[at].wrapping_add(b[at]))
}

fn less<const N: usize>(a: [u64; N], b: [u64; N]) -> [u64; N] {
    add(a, b.map(u64::wrapping_neg))
}
