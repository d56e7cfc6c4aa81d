//! Compiles one service. What it had before keeps its id.

use std::collections::HashMap;
use std::net::IpAddr;

use sidelane_api::config::{self, HashInput, Protocol};

use super::ids::IdRegistry;
use super::pools::PoolBuilder;
use crate::conntrack::Lifetime;
use crate::snapshot::{
    Backend, BackendPool, Frontend, Network, NextHop, Service, Target, Tracking,
};
use crate::wire::address::family;

pub fn compile(
    config: config::Service,
    network: &Network,
    old: Option<&Service>,
    registry: &mut IdRegistry,
    pools: &mut PoolBuilder,
) -> Service {
    let id = old.map_or_else(|| registry.new_service(&config.name), |old| old.id);
    let service = Service {
        id,
        network: network.id,
        scope: registry.scope(&config, old),
        frontends: frontends(id, &config, network, old, registry),
        backends: backends(&config, network, old, registry),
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

/// The same service by the latest verdicts of its health check.
pub fn renew(old: &Service, network: &Network, pools: &mut PoolBuilder) -> Service {
    let (config, frontends, backends) =
        (old.config.clone(), old.frontends.clone(), old.backends.clone());
    let bare = Service {
        config,
        frontends,
        backends,
        pool: BackendPool::Empty,
        locality: Vec::new(),
        ..*old
    };
    pools.fill(bare, network)
}

fn frontends(
    service: u32,
    config: &config::Service,
    network: &Network,
    old: Option<&Service>,
    registry: &mut IdRegistry,
) -> Vec<Frontend> {
    let protocols = protocols(config);
    // Entries that a service has had no use for must not come back when it changes again.
    let tracking = |config: &config::Service| (config.tracking(), config.mode.is_nat());
    let old = old.filter(|old| tracking(&old.config) == tracking(config));
    let known = old.into_iter().flat_map(|old| &old.frontends);
    let known = known.filter(|old| old.network == network.id);
    let mut ids: HashMap<_, _> = known.map(|old| ((old.vip, old.protocol), old.id)).collect();
    let inherited = registry.inherited(&config.name).into_iter().flat_map(|it| &it.frontends);
    ids.extend(inherited.map(|&(vip, protocol, id)| ((vip, protocol), id)));
    let pairs =
        config.vips.iter().flat_map(|&vip| protocols.iter().map(move |&protocol| (vip, protocol)));
    let frontend = |(vip, protocol)| {
        let id = ids.get(&(vip, protocol)).copied().unwrap_or_else(|| registry.frontends.take());
        let (mode, gue_port, lifetime) =
            (config.mode, config.gue_port(), Lifetime::new(config, protocol));
        Frontend {
            id,
            service,
            network: network.id,
            vip,
            protocol,
            mode,
            tracking: Tracking::of(config, protocol),
            gue_port,
            lifetime,
            has_locality_or_affinity: config.affinity.is_some() || !config.locality.is_empty(),
            attracts: true,
        }
    };
    pairs.map(frontend).collect()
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
        let targets = [0, 1]
            .map(|family| has_vip[family].then(|| target(backend, family, network)).flatten());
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

/// Those that a service has ports of.
fn protocols(config: &config::Service) -> Vec<Protocol> {
    let is_used = |protocol: &Protocol| config.ports.iter().any(|port| port.protocol == *protocol);
    Protocol::ALL.iter().copied().filter(is_used).collect()
}

/// Where a backend's flows of one family go. Validation has left an address of the other family,
/// or none, only where the mode can do with that.
fn target(backend: &config::Backend, wanted: usize, network: &Network) -> Option<Target> {
    let own = backend.addresses.iter().find(|&&address| family(address) == wanted);
    let address = own.or(backend.addresses.first()).copied();
    let through = |address: IpAddr| NextHop::Neighbor(network.next_hop(address).unwrap_or(address));
    Some(Target { address, next_hop: backend.mac.map(NextHop::Fixed).or(address.map(through))? })
}
