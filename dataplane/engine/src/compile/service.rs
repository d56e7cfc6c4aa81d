//! Compiles one service. What it had before keeps its id.

use std::net::IpAddr;
use std::sync::Arc;

use sidelane_api::config::{self, HashInput, Mode, Prefix};

use super::frontends;
use super::ids::IdRegistry;
use super::pools::PoolBuilder;
use crate::snapshot::{
    Backend, BackendPool, Egress, Network, Networks, NextHop, PrefixSet, Service, Target,
};
use crate::wire::address::family;

pub fn compile(
    config: config::Service,
    arms @ [network, backend_network]: [&Network; 2],
    old: Option<&Service>,
    registry: &mut IdRegistry,
    pools: &mut PoolBuilder,
) -> Service {
    let id = old.map_or_else(|| registry.new_service(&config.name), |old| old.id);
    let backends = backends(&config, backend_network, old, registry);
    let allowed_before = old.and_then(|old| old.config.allow.as_ref().zip(old.allow.as_ref()));
    let service = Service {
        id,
        network: network.id,
        backend_network: backend_network.id,
        scope: registry.scope(&config, old),
        frontends: frontends::compile(id, &config, arms, old, registry),
        allow: config.allow.as_ref().map(|prefixes| prefix_set(prefixes, allowed_before)),
        egress: egress(&config, &backends, old),
        backends,
        pool: BackendPool::Empty,
        locality: Vec::new(),
        hash_seed: pools.hash_seed,
        // Replicas then agree on a client before either has heard of the other's record.
        hash_input: if config.affinity.is_some() { HashInput::Source } else { config.hash },
        has_own_ports: config.backends.iter().any(|each| !each.target_ports.is_empty()),
        config,
    };
    pools.fill(service, network)
}

/// The same service by the latest verdicts of its health check, and the latest learned routes.
pub fn renew(old: &Service, networks: &Networks, pools: &mut PoolBuilder) -> Service {
    let (config, frontends, mut backends) =
        (old.config.clone(), old.frontends.clone(), old.backends.clone());
    for target in backends.iter_mut().flat_map(|backend| &mut backend.targets).flatten() {
        target.next_hop = next_hop_now(target, config.mode, &networks[old.backend_network]);
    }
    let bare = Service {
        config,
        frontends,
        backends,
        pool: BackendPool::Empty,
        locality: Vec::new(),
        allow: old.allow.clone(),
        egress: old.egress.clone(),
        ..*old
    };
    pools.fill(bare, &networks[old.network])
}

/// Whether learned routes have changed the way to any backend since the service was compiled.
pub fn has_outdated_hops(service: &Service, networks: &Networks) -> bool {
    let network = &networks[service.backend_network];
    let mut targets = service.backends.iter().flat_map(|backend| &backend.targets).flatten();
    network.config.learns_routes()
        && targets.any(|it| it.next_hop != next_hop_now(it, service.config.mode, network))
}

fn next_hop_now(target: &Target, mode: Mode, network: &Network) -> NextHop {
    match (target.next_hop, target.address) {
        (NextHop::Neighbor(_), Some(address)) => {
            NextHop::Neighbor(network.backend_hop(address, mode))
        }
        (fixed, _) => fixed,
    }
}

/// The old set, if it is of the same prefixes.
fn prefix_set(prefixes: &[Prefix], old: Option<(&Vec<Prefix>, &Arc<PrefixSet>)>) -> Arc<PrefixSet> {
    let same = old.filter(|(old, _)| *old == prefixes);
    same.map_or_else(|| Arc::new(PrefixSet::new(prefixes)), |(_, set)| set.clone())
}

fn egress(config: &config::Service, backends: &[Backend], old: Option<&Service>) -> Option<Egress> {
    let before =
        old.and_then(|old| Some((&old.config.egress.as_ref()?.to, &old.egress.as_ref()?.to)));
    let to = prefix_set(&config.egress.as_ref()?.to, before);
    let addresses = backends.iter().flat_map(|backend| {
        config.backends[backend.position].addresses.iter().map(|&address| (address, backend.id))
    });
    let sources = [true, false].map(|ipv4| config.egress_source(ipv4));
    Some(Egress { to, sources, backends: Arc::new(addresses.collect()) })
}

fn backends(
    config: &config::Service,
    network: &Network,
    old: Option<&Service>,
    registry: &mut IdRegistry,
) -> Vec<Backend> {
    let has_vip = [0, 1].map(|wanted| config.vips.iter().any(|&vip| family(vip) == wanted));
    let mut named: Vec<_> =
        config.backends.iter().map(config::Backend::identity).zip(0..).collect();
    named.sort();
    let backend = |(name, position): (String, usize)| {
        let backend = &config.backends[position];
        let targets = [0, 1].map(|family| {
            has_vip[family].then(|| target(backend, family, config.mode, network)).flatten()
        });
        // Translated flows can't follow a backend to another address, so that is a new one.
        let has_moved = |old: &Backend| {
            let mut pairs =
                old.targets.into_iter().zip(targets).filter_map(|(old, new)| old.zip(new));
            config.mode.is_nat() && pairs.any(|(old, new)| old.address != new.address)
        };
        let before = old.and_then(|old| old.backend_named(&name)).filter(|old| !has_moved(old));
        let id = before.map_or_else(|| registry.new_backend(&config.name, &name), |old| old.id);
        Backend { id, name, position, takes_new_flows: false, is_down: false, targets }
    };
    named.into_iter().map(backend).collect()
}

/// Where a backend's flows of one family go. Validation has left an address of the other family,
/// or none, only where the mode can do with that.
fn target(
    backend: &config::Backend,
    wanted: usize,
    mode: Mode,
    network: &Network,
) -> Option<Target> {
    let own = backend.addresses.iter().find(|&&address| family(address) == wanted);
    let address = own.or(backend.addresses.first()).copied();
    let through = |address: IpAddr| NextHop::Neighbor(network.backend_hop(address, mode));
    Some(Target { address, next_hop: backend.mac.map(NextHop::Fixed).or(address.map(through))? })
}
