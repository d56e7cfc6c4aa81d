//! The balancer's state as rows for operators.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use sidelane_api::config::BackendState;
use sidelane_api::messages::{
    BackendRow, DropRow, Health, NeighborRow, ServiceRow, TablesStatus, Totals,
};

use crate::Balancer;
use crate::conntrack::RecordKind;
use crate::counters::{Counter, Counters};
use crate::snapshot::{Backend, BackendPool, BackendsByLocation, NetworkId, Service};
use crate::{DropReason, Time};

impl Balancer {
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
            generated: sum(|counters| &counters.generated)
                + self.shared.neighbors.exchange.generated(),
            untracked: sum(|counters| &counters.untracked),
            evicted: sum(|counters| &counters.evicted),
        }
    }

    /// It takes a walk through all services, so it is counted once for each snapshot.
    fn table_bytes(&self) -> usize {
        let tables = self.tables();
        if let Some((_, bytes)) = self.counted_bytes.get().filter(|it| it.0 == tables.generation) {
            return bytes;
        }
        let mut seen = HashSet::new();
        let maglevs = self
            .services
            .values()
            .flat_map(|service| service.pools())
            .flat_map(BackendPool::maglevs);
        let maglev_bytes: usize = maglevs
            .filter(|maglev| seen.insert(Arc::as_ptr(maglev)))
            .map(|maglev| maglev.bytes())
            .sum();
        let places = self.services.values().flat_map(|service| &service.locality);
        let clients = tables.clients.iter().flatten().map(|clients| clients.bytes());
        let locality_bytes: usize = places.map(BackendsByLocation::bytes).chain(clients).sum();
        let bytes = maglev_bytes + locality_bytes + tables.index.bytes() + tables.backends.bytes();
        self.counted_bytes.set(Some((tables.generation, bytes)));
        bytes
    }

    pub fn status(&self) -> TablesStatus {
        let bytes = |&kind: &RecordKind| (kind.name(), self.shared.records.table(kind).bytes());
        TablesStatus {
            generation: self.generation(),
            services: self.services.len(),
            table_bytes: self.table_bytes(),
            connection_bytes: self.sweeper.kinds.iter().map(bytes).collect(),
            retired_snapshots: self.publisher.retired().len(),
        }
    }

    /// The packets and bytes that have gone to all holders of a backend id.
    pub(crate) fn raw_traffic(&self, backend: u32) -> [u64; 2] {
        self.counters.iter().map(|counters| counters.traffic().get(backend)).fold([0, 0], add)
    }

    /// The same for its present holder alone.
    fn traffic(&self, backend: u32) -> [u64; 2] {
        let (all, inherited) =
            (self.raw_traffic(backend), self.inherited_traffic[backend as usize]);
        [all[0].wrapping_sub(inherited[0]), all[1].wrapping_sub(inherited[1])]
    }

    fn network_name(&self, service: &Service) -> String {
        self.tables().networks[service.network].config.name.clone()
    }

    /// What has gone to the backends that a service will have lost once it is `new`.
    pub(crate) fn departed(&self, old: &Service, new: &Service) -> [u64; 2] {
        let kept: HashSet<_> = new.backends.iter().map(|backend| backend.id).collect();
        let leaving = old.backends.iter().filter(|backend| !kept.contains(&backend.id));
        leaving.map(|it| self.traffic(it.id)).fold(self.departed_traffic[old.id as usize], add)
    }

    pub fn services(&self) -> Vec<ServiceRow> {
        let row = |service: &Arc<Service>| {
            let config = &service.config;
            let [packets, bytes] = service
                .backends
                .iter()
                .map(|backend| self.traffic(backend.id))
                .fold(self.departed_traffic[service.id as usize], add);
            let is_ready = |backend: &&Backend| {
                config.backends[backend.position].state == BackendState::Ready && !backend.is_down
            };
            let is_failing = |backend: &&Backend| {
                self.health_of(service, backend).is_some_and(|it| it.state == Health::Failing)
            };
            ServiceRow {
                name: config.name.clone(),
                network: self.network_name(service),
                vips: config.vips.clone(),
                ports: config.ports.clone(),
                mode: config.mode,
                backends: config.backends.len(),
                ready: service.backends.iter().filter(is_ready).count(),
                failing: service.backends.iter().filter(is_failing).count(),
                fails_open: self.fails_open(service),
                packets,
                bytes,
            }
        };
        self.services.values().map(row).collect()
    }

    pub fn backends(&self) -> Vec<BackendRow> {
        self.backends_up_to(usize::MAX)
    }

    pub fn backends_up_to(&self, most: usize) -> Vec<BackendRow> {
        self.services.values().flat_map(|service| self.backends_of(service)).take(most).collect()
    }

    fn backends_of<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = BackendRow> {
        let (share, cx) = (shares(service), self.context(Time::default()));
        service.backends.iter().map(move |backend| {
            let (config, [packets, bytes]) =
                (&service.config.backends[backend.position], self.traffic(backend.id));
            BackendRow {
                service: service.config.name.clone(),
                network: self.network_name(service),
                name: backend.name.clone(),
                addresses: config.addresses.clone(),
                mac: (0..2)
                    .find_map(|family| cx.backend_hop(service.network, backend.id, family).ok())
                    .map(|hop| hop.mac()),
                state: config.state,
                health: self.health_of(service, backend),
                weight: config.weight(),
                share: share(backend),
                packets,
                bytes,
            }
        })
    }

    pub fn neighbors(&self) -> Vec<NeighborRow> {
        self.resolver.rows(&self.tables().networks)
    }

    pub(crate) fn raw_drops(&self, network: NetworkId, reason: DropReason) -> u64 {
        self.counters.iter().map(|counters| counters.drops(network, reason)).sum()
    }

    /// The reasons for which any packet has been dropped. The drops of networks that have been
    /// removed count as of no network.
    pub fn drops(&self) -> Vec<DropRow> {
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
                let Some(network) = self.tables().networks.get(id) else {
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

fn add(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0].wrapping_add(b[0]), a[1].wrapping_add(b[1])]
}

/// Gives each backend's part of the service's new flows.
fn shares(service: &Service) -> impl Fn(&Backend) -> f64 {
    let config = |backend: &Backend| &service.config.backends[backend.position];
    let mut totals = HashMap::<_, f64>::new();
    for member in service.backends.iter().filter(|backend| backend.takes_new_flows).map(config) {
        *totals.entry(member.group.as_deref()).or_default() += f64::from(member.weight());
    }
    let weight = |group| f64::from(service.config.group_weight(group));
    let all_groups: f64 = totals.keys().copied().map(weight).sum();
    move |backend| {
        if !backend.takes_new_flows {
            return 0.0;
        }
        let group = config(backend).group.as_deref();
        weight(group) / all_groups * f64::from(config(backend).weight()) / totals[&group]
    }
}
