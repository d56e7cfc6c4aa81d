//! What a packet's destination means. It is rebuilt only when more than backends change.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rustc_hash::FxHashMap;
use sidelane_api::config::{Announce, IpNet, Mode, Protocol};

use super::quotas::Quotas;
use super::{
    Frontend, Listener, Listeners, Listening, NetworkId, Networks, Service, Tracking, set_by_id,
};
use crate::DropReason;
use crate::conntrack::Sharers;
use crate::wire::address::{Address, is_unicast, with_family};
use crate::wire::transport::Flow;

/// What one of the balancer's addresses is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressRole {
    pub is_vip: bool,
    /// A service on this VIP has its `network` here, and not only its backends.
    pub is_outer: bool,
    /// A service on this VIP has no `allow`.
    pub is_open: bool,
    /// An own, NAT or gateway address.
    pub is_own: bool,
    /// Whether we answer ARP or NDP for it.
    pub is_claimed: bool,
    /// A service on this VIP wants its traffic at a replica with a local backend, and has none here.
    pub is_shunned: bool,
}

impl AddressRole {
    pub fn is_ours(self) -> bool {
        self.is_vip || self.is_own
    }

    /// Why a packet to this address is dropped if no service listens for it and it is no reply.
    pub fn stray_reason(self) -> DropReason {
        match self {
            Self { is_vip: true, .. } => DropReason::UnknownPort,
            Self { is_own: true, .. } => DropReason::NoConnection,
            _ => DropReason::UnknownVip,
        }
    }
}

/// The NAT modes of the services that have their backends on a network.
#[derive(Clone, Default)]
pub struct NatUse {
    pub any: bool,
    /// Replies are addressed to clients, not to us.
    pub dnat: bool,
    /// One of the NAT sources is a VIP too.
    pub has_vip_as_source: bool,
    /// The services with one arm and no `egress` that translate SCTP.
    pub sctp: Vec<u32>,
}

/// What passes a network besides clients' packets and replies under NAT.
#[derive(Clone, Default)]
pub struct Transit {
    /// Backends here may send packets that are not addressed to us.
    pub from_backends: bool,
    /// The balancer sends packets to clients or peers here.
    pub to_clients: bool,
    /// The services with egress whose backends are here.
    pub egress: Vec<u32>,
    /// Backends reply from VIPs here, and neither egress nor `dnat` makes packets that look alike.
    pub has_plain_replies: bool,
    /// A bit for each of our addresses here, by its hash.
    ours: [u64; 32],
}

impl Transit {
    #[inline(always)]
    fn bit<A: Address>(address: A) -> (usize, u64) {
        let [low, high] = address.to_words();
        let hash = (low ^ high).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 53;
        (hash as usize / 64, 1 << (hash % 64))
    }

    /// False only if the address has no [`AddressRole`] here. That takes longer to look up.
    #[inline(always)]
    pub fn may_be_ours<A: Address>(&self, address: A) -> bool {
        let (word, bit) = Self::bit(address);
        self.ours[word] & bit != 0
    }
}

pub struct Index {
    frontends: Vec<Option<Frontend>>,
    listeners: Listeners,
    pub roles: FxHashMap<(NetworkId, IpAddr), AddressRole>,
    pub sharers: Sharers,
    pub quotas: Quotas,
    /// Whether any service has `allow` or `egress`.
    pub has_prefixes: bool,
    /// Whether any has `limits` or `quota`.
    pub has_limits: bool,
    nat: Vec<NatUse>,
    transit: Vec<Transit>,
    /// The services with `allow` or `egress` on each VIP, on both their networks.
    guarded: FxHashMap<(NetworkId, IpAddr), Vec<u32>>,
    /// The SCTP services of each scope.
    scopes: FxHashMap<u32, Vec<u32>>,
}

impl Default for Index {
    fn default() -> Self {
        Self::new(&Networks::default(), std::iter::empty(), &BTreeMap::new())
    }
}

impl Index {
    /// The burst path takes no entry on trust from the services whose ids are in `rechecked`.
    pub fn new<'a>(
        networks: &Networks,
        services: impl Iterator<Item = &'a Service>,
        rechecked: &BTreeMap<u32, u64>,
    ) -> Self {
        let mut roles = FxHashMap::<_, AddressRole>::default();
        let mut nat = Vec::<NatUse>::new();
        for network in networks.iter() {
            set_by_id(&mut nat, network.id.0.into(), NatUse::default());
            let own = network.config.addresses.iter().map(IpNet::addr);
            for address in own
                .chain(network.config.nat_addresses.iter().copied())
                .chain(network.config.gateway_addresses.iter().copied())
                .chain([network.link_local().into()])
            {
                roles.insert(
                    (network.id, address),
                    AddressRole { is_own: true, is_claimed: true, ..AddressRole::default() },
                );
            }
        }

        let services: Vec<_> = services.collect();
        let mut index = Self {
            frontends: Vec::new(),
            listeners: Listeners::new(&[]),
            roles,
            sharers: Sharers::default(),
            quotas: Quotas::new(&services),
            has_prefixes: services.iter().any(|it| it.allow.is_some() || it.egress.is_some()),
            has_limits: services.iter().any(|it| it.has_limits()),
            transit: vec![Transit::default(); nat.len()],
            nat,
            guarded: FxHashMap::default(),
            scopes: FxHashMap::default(),
        };
        for service in &services {
            for &(mut frontend) in &service.frontends {
                if rechecked.contains_key(&service.id) {
                    frontend.fresh_seconds = 0;
                }
                index.add_frontend(networks, service, frontend);
            }
            index.add_service(service);
        }
        let listening = services.iter().flat_map(|service| {
            Protocol::ALL.iter().filter_map(|&protocol| index.listening(service, protocol))
        });
        index.listeners = Listeners::new(&listening.collect::<Vec<_>>());
        for (transit, nat) in index.transit.iter_mut().zip(&index.nat) {
            transit.has_plain_replies &= transit.egress.is_empty() && !nat.dnat;
        }
        for &(network, address) in index.roles.keys() {
            let (word, bit) = with_family!(address, |address| Transit::bit(address));
            index.transit[network.index()].ours[word] |= bit;
        }
        index
    }

    fn add_frontend(&mut self, networks: &Networks, service: &Service, frontend: Frontend) {
        set_by_id(&mut self.frontends, frontend.id, Some(frontend));
        let (network, vip) = (frontend.network, frontend.vip);
        let role = self.roles.entry((network, vip)).or_default();
        role.is_vip = true;
        role.is_open |= service.allow.is_none();
        if !frontend.is_inner() {
            role.is_outer = true;
            role.is_shunned |= !frontend.attracts;
            role.is_claimed |=
                networks[network].config.announce == Announce::Arp && is_unicast(vip);
        }
        self.nat[network.index()].has_vip_as_source |= role.is_own;
        if service.allow.is_some() || service.egress.is_some() {
            let services = self.guarded.entry((network, vip)).or_default();
            services.extend(Some(service.id).filter(|id| services.last() != Some(id)));
        }
        let passes_replies = frontend.outer.is_some();
        self.transit[network.index()].from_backends |= passes_replies;
        self.transit[network.index()].has_plain_replies |= passes_replies && frontend.is_inner();
        self.transit[frontend.vip_network.index()].to_clients |= passes_replies;
        self.transit[network.index()].to_clients |= frontend.mode.is_nat();
    }

    fn add_service(&mut self, service: &Service) {
        if service.config.tracking() {
            self.sharers.add(&service.frontends);
        }
        let has_sctp = service.frontends.iter().any(|it| it.protocol == Protocol::Sctp);
        if has_sctp {
            self.scopes.entry(service.scope).or_default().push(service.id);
        }
        let inside = service.backend_network.index();
        if service.egress.is_some() {
            self.transit[inside].egress.push(service.id);
            self.transit[inside].from_backends = true;
            self.transit[service.network.index()].to_clients = true;
        }
        if service.config.mode.is_nat() {
            let nat = &mut self.nat[inside];
            nat.any = true;
            nat.dnat |= service.config.mode == Mode::Dnat;
            self.transit[inside].from_backends |= nat.dnat;
            let is_plain = service.egress.is_none() && service.backend_network == service.network;
            nat.sctp.extend((has_sctp && is_plain).then_some(service.id));
        }
    }

    fn listening(&self, service: &Service, protocol: Protocol) -> Option<Listening<'_>> {
        let ports = service.config.ports.iter().filter(|port| port.protocol == protocol);
        let ports: Vec<_> = ports.map(|port| port.port).collect();
        let listens = |it: &&Frontend| it.protocol == protocol && it.tracking != Tracking::Egress;
        let frontends = service.frontends.iter().filter(listens);
        let frontends = frontends.filter_map(|frontend| self.frontend(frontend.id));
        (!ports.is_empty()).then(|| Listening { frontends: frontends.collect(), ports })
    }

    /// The frontend with this id, unless it is gone or newer than the snapshot.
    #[inline(always)]
    pub fn frontend(&self, id: u32) -> Option<&Frontend> {
        self.frontends.get(id as usize)?.as_ref()
    }

    #[inline(always)]
    pub fn listeners(&self) -> &Listeners {
        &self.listeners
    }

    /// The frontend to which a flow is addressed.
    #[inline(always)]
    pub fn frontend_of<A: Address>(&self, network: NetworkId, flow: &Flow<A>) -> Option<&Frontend> {
        let listener = self.listeners().get(
            network,
            flow.destination,
            flow.protocol,
            flow.ports.destination(),
        )?;
        self.frontend(listener.frontend())
    }

    pub fn listens(
        &self,
        network: NetworkId,
        address: IpAddr,
        protocol: Protocol,
        port: u16,
    ) -> Option<Listener> {
        with_family!(address, |address| self.listeners().get(network, address, protocol, port))
    }

    pub fn role(&self, network: NetworkId, address: impl Into<IpAddr>) -> AddressRole {
        self.roles.get(&(network, address.into())).copied().unwrap_or_default()
    }

    #[inline(always)]
    pub fn nat(&self, network: NetworkId) -> &NatUse {
        &self.nat[network.index()]
    }

    #[inline(always)]
    pub fn transit(&self, network: NetworkId) -> &Transit {
        &self.transit[network.index()]
    }

    /// The services on a VIP that have `allow` or `egress`.
    pub fn guarded(&self, network: NetworkId, vip: impl Into<IpAddr>) -> &[u32] {
        self.guarded.get(&(network, vip.into())).map_or(&[], Vec::as_slice)
    }

    pub fn scope(&self, scope: u32) -> &[u32] {
        self.scopes.get(&scope).map_or(&[], Vec::as_slice)
    }

    pub fn bytes(&self) -> usize {
        let roles = self.roles.capacity() * size_of::<((NetworkId, IpAddr), AddressRole)>();
        size_of_val(&*self.frontends) + self.listeners.bytes() + roles
    }
}
