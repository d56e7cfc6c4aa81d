//! One service, with its frontends, backends and Maglev table.

use std::net::IpAddr;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use sidelane_api::config::{self, HashInput, Mac, Protocol};

use super::maglev::flow_hash;
use super::{BackendPool, BackendsByLocation, Frontend, NetworkId, PrefixSet, Tracking};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

pub struct Service {
    pub id: u32,
    pub config: config::Service,
    /// That of its VIPs.
    pub network: NetworkId,
    pub backend_network: NetworkId,
    /// Services with the same scope share their SCTP associations.
    pub scope: u32,
    /// Those for the clients on `network` come first.
    pub frontends: Vec<Frontend>,
    /// In the order of their names.
    pub backends: Vec<Backend>,
    pub pool: BackendPool,
    /// For each rule of its `locality`.
    pub locality: Vec<BackendsByLocation>,
    pub hash_seed: u64,
    pub hash_input: HashInput,
    /// Whether any backend has `target_ports` of its own.
    pub has_own_ports: bool,
    pub allow: Option<Arc<PrefixSet>>,
    pub egress: Option<Egress>,
}

#[derive(Clone)]
pub struct Egress {
    pub to: Arc<PrefixSet>,
    /// By family: the VIP that a backend's own address is translated to.
    pub sources: [Option<IpAddr>; 2],
    /// The ids of the backends, by each of their addresses.
    pub backends: Arc<FxHashMap<IpAddr, u32>>,
}

#[derive(Clone)]
pub struct Backend {
    pub id: u32,
    pub name: String,
    /// Its position in the service's configuration.
    pub position: usize,
    pub takes_new_flows: bool,
    /// Whether its state or a health check has taken it out.
    pub is_down: bool,
    /// By the family of the flow, for the families that the service has VIPs of.
    pub targets: [Option<Target>; 2],
}

impl Backend {
    /// By the configuration of its service, whatever its health.
    pub fn is_ready(&self, service: &config::Service) -> bool {
        service.backends[self.position].state == config::BackendState::Ready
    }

    pub fn has_weight(&self, service: &config::Service) -> bool {
        service.weight_of(&service.backends[self.position]) > 0 && !self.is_set_down(service)
    }

    pub fn is_set_down(&self, service: &config::Service) -> bool {
        service.backends[self.position].state == config::BackendState::Down
    }
}

/// Where a backend's packets go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    /// Of the other family only for a tunnel, and absent only for `dsr`.
    pub address: Option<IpAddr>,
    pub next_hop: NextHop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NextHop {
    Fixed(Mac),
    Neighbor(IpAddr),
}

impl Service {
    /// The backend that the hash gives to a flow.
    #[inline(always)]
    pub fn choose<A: Address>(&self, flow: &Flow<A>) -> Option<u32> {
        self.pool.pick(self.hash(flow))
    }

    #[inline(always)]
    pub fn hash<A: Address>(&self, flow: &Flow<A>) -> u64 {
        flow_hash(self.hash_seed, self.hash_input, flow.source.bytes().as_ref(), flow.ports.bytes())
    }

    pub fn allows(&self, client: impl Into<IpAddr>) -> bool {
        self.allow.as_ref().is_none_or(|allow| allow.contains(client))
    }

    pub fn has_limits(&self) -> bool {
        self.config.limits.is_some() || self.config.quota.is_some()
    }

    pub fn has_egress_to(&self, peer: impl Into<IpAddr>) -> bool {
        self.egress.as_ref().is_some_and(|egress| egress.to.contains(peer))
    }

    /// The frontend that has the flows which backends open from a VIP.
    pub fn egress_frontend(&self, vip: IpAddr, protocol: Protocol) -> Option<&Frontend> {
        self.frontends.iter().find(|it| {
            (it.vip, it.protocol) == (vip, protocol)
                && (it.tracking == Tracking::Egress || protocol == Protocol::Sctp)
        })
    }

    /// Whether it shuts out a client or a peer that `old` let in.
    pub fn narrows(&self, old: &Self) -> bool {
        let covers = |new: &Arc<PrefixSet>, old| Arc::ptr_eq(new, old) || new.covers(old);
        let keeps_clients = match (&self.allow, &old.allow) {
            (Some(new), Some(old)) => covers(new, old),
            (new, _) => new.is_none(),
        };
        let keeps_peers = match (&self.egress, &old.egress) {
            (Some(new), Some(old)) => covers(&new.to, &old.to),
            (_, old) => old.is_none(),
        };
        !(keeps_clients && keeps_peers)
    }

    pub fn pools(&self) -> impl Iterator<Item = &BackendPool> {
        self.locality.iter().flat_map(BackendsByLocation::pools).chain([&self.pool])
    }

    pub fn backend_named(&self, name: &str) -> Option<&Backend> {
        let position = self.backends.binary_search_by(|backend| backend.name.as_str().cmp(name));
        position.ok().map(|position| &self.backends[position])
    }

    /// The backend's port for flows to one of the service's.
    #[inline]
    pub fn target_port(&self, backend: &Backend, protocol: Protocol, port: u16) -> u16 {
        let own = self.config.backends[backend.position].target_ports.get(&port).copied();
        own.unwrap_or_else(|| self.common_target_port(protocol, port))
    }

    /// The same for a backend without `target_ports`.
    #[inline]
    pub fn common_target_port(&self, protocol: Protocol, port: u16) -> u16 {
        let mut ports = self.config.ports.iter();
        let listed = ports.find(|listed| listed.protocol == protocol && listed.port.contains(port));
        listed.and_then(|listed| listed.target_port).unwrap_or(port)
    }

    /// Whether both have the same backends in the same places and health, whatever their weights
    /// and states.
    pub fn has_backends_of(&self, other: &Self) -> bool {
        let place = |backend: &Backend| (backend.id, backend.targets, backend.is_down);
        (self.network, self.backend_network) == (other.network, other.backend_network)
            && self.backends.iter().map(place).eq(other.backends.iter().map(place))
    }

    /// Whether a backend that both have would see a translated flow differently.
    pub fn outdates_translations_of(&self, old: &Self) -> bool {
        let has_other_ports = |backend: &Backend| {
            old.backend_named(&backend.name).is_some_and(|before| {
                old.config.backends[before.position].target_ports
                    != self.config.backends[backend.position].target_ports
            })
        };
        self.config.mode.is_nat()
            && (self.config.ports != old.config.ports
                || (self.has_own_ports || old.has_own_ports)
                    && self.backends.iter().any(has_other_ports))
    }

    /// Whether flows find and treat both services alike, whatever their backends.
    pub fn has_front_of(&self, other: &Self) -> bool {
        let guards =
            |it: &Self| [it.allow.is_some(), it.egress.is_some(), it.config.limits.is_some()];
        (&self.frontends, &self.config.ports, self.scope, &self.config.quota)
            == (&other.frontends, &other.config.ports, other.scope, &other.config.quota)
            && guards(self) == guards(other)
    }
}
