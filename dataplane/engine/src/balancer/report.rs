//! The balancer's state as rows for operators.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use sidelane_api::config::{BackendState, Protocol};
use sidelane_api::messages::{
    BackendRow, ConnectionRow, DropRow, Health, NeighborRow, ServiceRow, TablesStatus, Totals,
};

use super::Balancer;
use crate::address::Address;
use crate::counters::{Counter, Counters};
use crate::records::{Kind, Tagged};
use crate::snapshot::{Backend, NetworkId, Places, Pool, Service};
use crate::steer::{self, Context};
use crate::table::{Meta, Table, Words};
use crate::{DropReason, Time};

/// The buckets that one call of [`Balancer::connections`] reads.
const SLICE: usize = 1024;

/// How far a listing of connections has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    table: usize,
    bucket: usize,
}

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

    pub fn status(&self) -> TablesStatus {
        let tables = self.tables();
        let mut seen = HashSet::new();
        let maglevs =
            self.services.values().flat_map(|service| service.pools()).flat_map(Pool::maglevs);
        let maglev_bytes: usize = maglevs
            .filter(|maglev| seen.insert(Arc::as_ptr(maglev)))
            .map(|maglev| maglev.bytes())
            .sum();
        let places = self.services.values().flat_map(|service| &service.places);
        let clients = tables.clients.iter().flatten().map(|clients| clients.bytes());
        let locality_bytes: usize = places.map(Places::bytes).chain(clients).sum();
        let bytes = |&kind: &Kind| (kind.name(), self.shared.records.table(kind).bytes());
        TablesStatus {
            generation: self.generation(),
            services: self.services.len(),
            table_bytes: maglev_bytes
                + locality_bytes
                + tables.index.bytes()
                + tables.backends.bytes(),
            connection_bytes: self.sweeper.kinds.iter().map(bytes).collect(),
            retired_snapshots: self.publisher.retired().len(),
        }
    }

    /// The packets and bytes that have gone to all holders of a backend id.
    pub(super) fn raw_traffic(&self, backend: u32) -> [u64; 2] {
        self.counters.iter().map(|counters| counters.traffic().get(backend)).fold([0, 0], add)
    }

    fn traffic(&self, backend: u32) -> [u64; 2] {
        add(
            self.raw_traffic(backend),
            self.inherited_traffic[backend as usize].map(u64::wrapping_neg),
        )
    }

    fn network_name(&self, service: &Service) -> String {
        self.tables().networks[service.network].config.name.clone()
    }

    /// What has gone to the backends that a service will have lost once it is `new`.
    pub(super) fn departed(&self, old: &Service, new: &Service) -> [u64; 2] {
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

    pub(super) fn raw_drops(&self, network: NetworkId, reason: DropReason) -> u64 {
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

    /// The next slice of the connections, which may be empty, or `None` at the end.
    pub fn connections(&self, cursor: &mut Cursor, now: Time) -> Option<Vec<ConnectionRow>> {
        let kind = *self.sweeper.kinds.get(cursor.table)?;
        let (cx, end) = (self.context(now), self.shared.records.table(kind).buckets());
        let buckets = cursor.bucket..end.min(cursor.bucket + SLICE);
        let (v4, v6) = (cx.records.of::<Ipv4Addr>(), cx.records.of::<Ipv6Addr>());
        let rows = match kind {
            Kind::Flows(0) => Some(connections(&cx, &v4.flows, &buckets, false)),
            Kind::Flows(_) => Some(connections(&cx, &v6.flows, &buckets, false)),
            Kind::Nat(0) => Some(connections(&cx, &v4.nat, &buckets, true)),
            Kind::Nat(_) => Some(connections(&cx, &v6.nat, &buckets, true)),
            Kind::Paths(0) => Some(connections(&cx, &v4.paths, &buckets, false)),
            Kind::Paths(_) => Some(connections(&cx, &v6.paths, &buckets, false)),
            _ => None,
        };
        *cursor = match rows {
            Some(_) if buckets.end < end => Cursor { bucket: buckets.end, ..*cursor },
            _ => Cursor { table: cursor.table + 1, bucket: 0 },
        };
        Some(rows.unwrap_or_default())
    }
}

fn add(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0].wrapping_add(b[0]), a[1].wrapping_add(b[1])]
}

fn connections<A: Address, V: Words>(
    cx: &Context,
    table: &Table<Tagged<A>, V>,
    buckets: &Range<usize>,
    is_nat: bool,
) -> Vec<ConnectionRow> {
    let row = |(client, meta, _): (Tagged<A>, Meta, V)| {
        let frontend = cx.live(meta).ok()??;
        let flow = client.flow_to(frontend.vip(), frontend.protocol);
        // An entry may be left from before its service changed its mode or ports.
        let suits_mode = frontend.protocol == Protocol::Sctp || is_nat == frontend.mode.is_nat();
        cx.tables
            .index
            .frontend_of(frontend.network, &flow)
            .filter(|current| suits_mode && current.id == frontend.id)?;
        let course = steer::existing(cx, frontend, &flow, None).ok()??;
        let (service, backend) = cx.tables.backend(course.backend)?;
        Some(ConnectionRow {
            network: cx.tables.networks[frontend.network].config.name.clone(),
            service: service.config.name.clone(),
            protocol: frontend.protocol,
            client: SocketAddr::new(flow.source.into(), flow.ports.source()),
            vip: SocketAddr::new(frontend.vip, flow.ports.destination()),
            backend: backend.name.clone(),
            state: meta.state().name().into(),
            idle_seconds: meta.age(cx.second),
            nat_source: course
                .translation
                .map(|to| SocketAddr::new(to.source.into(), to.ports.source())),
        })
    };
    table.entries(buckets.clone()).filter_map(row).collect()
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
