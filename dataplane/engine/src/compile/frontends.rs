//! Compiles a service's frontends. Each keeps its id for as long as its entries mean the same.

use std::collections::HashMap;

use sidelane_api::config::{self, Protocol};

use super::ids::{FrontendIds, IdRegistry, frontend_ids};
use crate::conntrack::Lifetime;
use crate::snapshot::{Frontend, Network, NetworkId, Service, Tracking};

/// The outer ones, then the inner ones, then those for egress.
pub fn compile(
    service: u32,
    config: &config::Service,
    [outside, inside]: [&Network; 2],
    old: Option<&Service>,
    registry: &mut IdRegistry,
) -> Vec<Frontend> {
    let [outer_ids, inner_ids, egress_ids] = match registry.inherited(&config.name) {
        Some(inherited) => inherited.all_frontends().map(Clone::clone),
        None => kept_ids(config, [outside.id, inside.id], old),
    };
    let guards = [config.allow.is_some(), config.egress.is_some()];
    let is_guarded = guards.contains(&true) || config.limits.is_some() || config.quota.is_some();
    let mut list = |known: FrontendIds, network: NetworkId, kinds: &[(Protocol, Tracking)]| {
        let known: HashMap<_, _> = known.into_iter().map(|(vip, of, id)| ((vip, of), id)).collect();
        let pairs = config.vips.iter().flat_map(|&vip| kinds.iter().map(move |&kind| (vip, kind)));
        let frontend = |(vip, (protocol, tracking))| {
            let lifetime = Lifetime::new(config, protocol, tracking);
            Frontend {
                id: known
                    .get(&(vip, protocol))
                    .copied()
                    .unwrap_or_else(|| registry.frontends.take()),
                service,
                network,
                vip_network: outside.id,
                backend_network: inside.id,
                vip,
                protocol,
                mode: config.mode,
                tracking,
                gue_port: config.gue_port(),
                lifetime,
                has_locality_or_affinity: config.affinity.is_some() || !config.locality.is_empty(),
                is_guarded,
                fresh_seconds: lifetime.refresh,
                outer: None,
                attracts: true,
            }
        };
        pairs.map(frontend).collect::<Vec<_>>()
    };

    let is_used = |protocol: &Protocol| config.ports.iter().any(|port| port.protocol == *protocol);
    let served = Protocol::ALL.iter().copied().filter(is_used);
    let served: Vec<_> =
        served.map(|protocol| (protocol, Tracking::of(config, protocol))).collect();
    let mut frontends = list(outer_ids, outside.id, &served);
    let outer = frontends.len();
    if inside.id != outside.id {
        frontends.extend(list(inner_ids, inside.id, &served));
    }
    let is_gateway = inside.id != outside.id
        || config.egress.is_some()
        || !inside.config.gateway_addresses.is_empty();
    if is_gateway && !config.mode.is_nat() {
        let first_inside = frontends.len() - outer;
        for at in 0..outer {
            frontends[first_inside + at].outer = Some(frontends[at].id);
        }
    }
    if config.egress.is_some() {
        let kinds = [Protocol::Tcp, Protocol::Udp].map(|protocol| (protocol, Tracking::Egress));
        frontends.extend(list(egress_ids, outside.id, &kinds));
    }
    frontends
}

/// Entries that a service has had no use for must not come back when it changes again.
fn kept_ids(
    config: &config::Service,
    [outside, inside]: [NetworkId; 2],
    old: Option<&Service>,
) -> [FrontendIds; 3] {
    let tracking = |config: &config::Service| (config.tracking(), config.mode.is_nat());
    let is_alike =
        |old: &&Service| tracking(&old.config) == tracking(config) && old.network == outside;
    let Some(old) = old.filter(is_alike) else { return Default::default() };
    let [outer, inner, egress] = frontend_ids(old);
    match (old.backend_network == inside, config.mode.is_nat()) {
        (true, _) => [outer, inner, egress],
        (false, false) => [outer, Vec::new(), Vec::new()],
        (false, true) => Default::default(),
    }
}
