//! Whether there are ids and memory for a change.

use std::collections::HashSet;

use sidelane_api::config::{self, Mac, Protocol};

use super::ids::IdRegistry;
use super::{Error, Request, RunningConfig, service};
use crate::snapshot::maglev::Maglev;
use crate::snapshot::{Listening, Network, NetworkId};

/// What a part of the configuration takes once it is compiled, checked, resolved and saved.
const SERVICE: usize = 2048;
const BACKEND: usize = 1024;
const FRONTEND: usize = 512;
const CLIENT: usize = 1024;
const PREFIX: usize = 256;
const COPIES_OF_A_NAME: usize = 6;

/// The bytes that a change may take.
#[derive(Clone, Copy)]
pub struct FreeMemory {
    pub memory: u64,
    /// Connection tables have had theirs since the start.
    pub address_space: u64,
}

impl FreeMemory {
    pub const UNLIMITED: Self = Self { memory: u64::MAX, address_space: u64::MAX };

    /// How much can be allocated.
    pub fn heap(self) -> u64 {
        self.memory.min(self.address_space)
    }
}

/// Assumes that nothing in the change can keep its id.
pub fn check_ids(request: &Request, registry: &IdRegistry) -> Result<(), Error> {
    let (networks, services) = (request.networks.as_deref().unwrap_or_default(), &request.put);
    let needs = [
        ("networks", networks.len(), &registry.networks),
        ("services", services.len(), &registry.services),
        (
            "VIPs, counted for each protocol,",
            services.iter().map(frontends).sum(),
            &registry.frontends,
        ),
        (
            "backends",
            services.iter().map(|service| service.backends.len()).sum(),
            &registry.backends,
        ),
    ];
    match needs.into_iter().find(|(_, needed, ids)| *needed > ids.available()) {
        Some((what, needed, ids)) => Err(Error::invalid(
            "",
            format_args!(
                "{needed} {what} are more than the {} for which there is room",
                ids.available()
            ),
            "spread the services over more balancers, or if many were just removed, try again in a minute",
        )),
        None => Ok(()),
    }
}

/// Memory that has run out can't be asked back, so the need is worked out beforehand.
/// `tables` is the bytes of the tables of records that come into use.
pub fn check_memory(
    base: &RunningConfig,
    request: &Request,
    tables: usize,
    free: FreeMemory,
) -> Result<(), Error> {
    if free.heap() == u64::MAX {
        return Ok(());
    }
    let clients: usize = request.clients.iter().map(|changes| changes.put.len()).sum();
    let mut heap = CLIENT * clients
        + request.put.iter().map(footprint).sum::<usize>()
        + index_bytes(base, request);
    let most = request.put.iter().map(most_maglev_bytes).sum::<Option<usize>>();
    if most.is_some_and(|most| (heap + tables + most) as u64 <= free.heap()) {
        return Ok(());
    }
    // Counting the Maglev tables takes some of that memory itself.
    if heap as u64 <= free.heap() {
        heap += maglev_bytes(base, &request.put);
    }
    let (need, free) = match (heap as u64, (heap + tables) as u64) {
        (_, all) if all > free.memory => (all, free.memory),
        (heap, _) if heap > free.address_space => (heap, free.address_space),
        _ => return Ok(()),
    };
    let remedy = if tables > heap { "lower `connections`" } else { "give it fewer services" };
    Err(Error::Memory(format!(
        "the change needs {} MiB of memory and {} MiB is free, so nothing has changed; give the \
         balancer more memory, or {remedy}",
        need.div_ceil(1 << 20),
        free >> 20
    )))
}

/// Counting a service's tables takes as long as compiling it. Most services have one at most.
fn most_maglev_bytes(service: &config::Service) -> Option<usize> {
    let is_flat = service.groups.is_empty() && service.locality.is_empty();
    is_flat.then(|| Maglev::bytes_for(service.backends.len()))
}

fn maglev_bytes(base: &RunningConfig, services: &[config::Service]) -> usize {
    let (mut ids, mut rehearsal) = (IdRegistry::new(), base.pools.rehearsal());
    // The tables don't depend on it.
    let network = Network::new(NetworkId(1), &config::Network::default(), 0, Mac::default(), false);
    for service in services {
        service::compile(service.clone(), [&network; 2], None, &mut ids, &mut rehearsal);
    }
    rehearsal.rehearsed_bytes()
}

/// A new index is built beside the old one.
fn index_bytes(base: &RunningConfig, request: &Request) -> usize {
    let keeps_front = |new: &config::Service| {
        let old = base.service(&new.name);
        old.is_some_and(|old| (&old.vips, &old.ports) == (&new.vips, &new.ports))
    };
    // Removing services frees more than it takes, and must work when memory is short.
    if request.networks.is_none() && request.put.iter().all(keeps_front) {
        return 0;
    }
    let touched: HashSet<_> =
        request.put.iter().map(|it| &it.name).chain(&request.delete).collect();
    let all = base.services().filter(|it| !touched.contains(&it.name)).chain(&request.put);
    Listening::memory(all.flat_map(|service| {
        let ipv4 = service.vips.iter().filter(|vip| vip.is_ipv4()).count();
        Protocol::ALL.iter().flat_map(move |&protocol| {
            let ports = service.ports.iter().filter(|port| port.protocol == protocol).count();
            [ipv4, service.vips.len() - ipv4].map(|vips| (arms(service) * vips, ports))
        })
    }))
}

fn arms(service: &config::Service) -> usize {
    1 + usize::from(service.backend_network.is_some())
}

/// The most that a service has.
fn frontends(service: &config::Service) -> usize {
    let listening = arms(service) * service.ports.len().min(Protocol::ALL.len());
    service.vips.len() * (listening + 2 * usize::from(service.egress.is_some()))
}

fn footprint(service: &config::Service) -> usize {
    let backend = |backend: &config::Backend| {
        let labels = backend.topology.iter().flat_map(|(label, value)| [label, value]);
        let names: usize = labels.chain(&backend.name).chain(&backend.group).map(String::len).sum();
        BACKEND + COPIES_OF_A_NAME * names
    };
    let peers = service.egress.iter().map(|egress| &egress.to);
    SERVICE
        + COPIES_OF_A_NAME * service.name.len()
        + FRONTEND * frontends(service)
        + PREFIX * service.allow.iter().chain(peers).map(Vec::len).sum::<usize>()
        + service.backends.iter().map(backend).sum::<usize>()
}
