//! The balancer's state as rows for operators.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use sidelane_api::messages::{BackendRow, Health, ServiceRow, TablesStatus};

use super::Inspector;
use crate::conntrack::RecordKind;
use crate::counters::ServiceEvent;
use crate::snapshot::{Backend, BackendPool, BackendsByLocation, NetworkId, Service};

impl Inspector<'_> {
    /// It takes a walk through all services, so it is counted once for each snapshot.
    fn table_bytes(&self) -> usize {
        let (tables, counted) = (self.cx.tables, &self.statistics.table_bytes);
        if let Some((_, bytes)) = counted.get().filter(|it| it.0 == tables.generation) {
            return bytes;
        }
        let mut seen = HashSet::new();
        let services = || self.publisher.services().values();
        let maglevs = services().flat_map(|service| service.pools()).flat_map(BackendPool::maglevs);
        let maglev_bytes: usize = maglevs
            .filter(|maglev| seen.insert(Arc::as_ptr(maglev)))
            .map(|maglev| maglev.bytes())
            .sum();
        let places = services().flat_map(|service| &service.locality);
        let clients = tables.clients.iter().flatten().map(|clients| clients.bytes());
        let locality_bytes: usize = places.map(BackendsByLocation::bytes).chain(clients).sum();
        let bytes = maglev_bytes + locality_bytes + tables.index.bytes() + tables.backends.bytes();
        counted.set(Some((tables.generation, bytes)));
        bytes
    }

    pub fn status(&self) -> TablesStatus {
        let bytes = |&kind: &RecordKind| (kind.name(), self.cx.records.table(kind).bytes());
        TablesStatus {
            generation: self.cx.tables.config_generation,
            services: self.publisher.services().len(),
            table_bytes: self.table_bytes(),
            connection_bytes: self.publisher.kinds().iter().map(bytes).collect(),
            retired_snapshots: self.publisher.retired().len(),
        }
    }

    fn network_name(&self, network: NetworkId) -> String {
        self.cx.tables.networks[network].config.name.clone()
    }

    pub fn services(&self) -> Vec<ServiceRow> {
        let row = |service: &Arc<Service>| {
            let config = &service.config;
            let [packets, bytes] = self.statistics.service_traffic(service);
            let events = self.statistics.events(service.id);
            let is_ready = |backend: &&Backend| backend.is_ready(config) && !backend.is_down;
            let is_failing = |backend: &&Backend| {
                self.health
                    .health_of(service, backend)
                    .is_some_and(|it| it.state == Health::Failing)
            };
            ServiceRow {
                name: config.name.clone(),
                network: self.network_name(service.network),
                backend_network: (service.backend_network != service.network)
                    .then(|| self.network_name(service.backend_network)),
                vips: config.vips.clone(),
                ports: config.ports.clone(),
                mode: config.mode,
                backends: config.backends.len(),
                ready: service.backends.iter().filter(is_ready).count(),
                failing: service.backends.iter().filter(is_failing).count(),
                fails_open: self.health.fails_open(service),
                packets,
                bytes,
                connections: self.cx.room.flows_of(service.id),
                limited: events[ServiceEvent::Limited as usize],
                not_allowed: events[ServiceEvent::NotAllowed as usize],
                egress_packets: events[ServiceEvent::EgressPacket as usize],
            }
        };
        self.publisher.services().values().map(row).collect()
    }

    pub fn backends_up_to(&self, most: usize) -> Vec<BackendRow> {
        let services = self.publisher.services().values();
        services.flat_map(|service| self.backends_of(service)).take(most).collect()
    }

    fn backends_of<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = BackendRow> {
        let (share, cx) = (shares(service), &self.cx);
        service.backends.iter().map(move |backend| {
            let (config, [packets, bytes]) =
                (&service.config.backends[backend.position], self.statistics.traffic(backend.id));
            BackendRow {
                service: service.config.name.clone(),
                network: self.network_name(service.backend_network),
                name: backend.name.clone(),
                addresses: config.addresses.clone(),
                mac: (0..2)
                    .find_map(|family| {
                        cx.backend_hop(service.backend_network, backend.id, family).ok()
                    })
                    .map(|hop| hop.mac()),
                state: config.state,
                health: self.health.health_of(service, backend),
                weight: config.weight(),
                share: share(backend),
                packets,
                bytes,
            }
        })
    }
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
