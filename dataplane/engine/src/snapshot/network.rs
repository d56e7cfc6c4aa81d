//! Networks: which frames belong to each, its own addresses and its routes.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use sidelane_api::config::{self, IpNet, Mac, Mode};

use super::{Learned, LearnedRoutes, NetworkId, set_by_id};
use crate::wire::address::{Address, of_family, with_family};
use crate::wire::ethernet::{self, MacWord};
use crate::wire::ndp;

#[derive(Clone)]
pub struct Network {
    pub id: NetworkId,
    pub config: config::Network,
    pub port: usize,
    pub mac: MacWord,
    /// The bits of a frame's destination that must equal `mac`: all of them, except in replay.
    pub mac_filter: u64,
    pub mtu: usize,
    v4: Addressing<Ipv4Addr>,
    v6: Addressing<Ipv6Addr>,
    learned: Learned,
}

/// A network's addresses and routes of one family.
#[derive(Clone)]
pub struct Addressing<A> {
    /// The source of tunnels.
    pub source: Option<A>,
    nat_sources: Vec<A>,
    /// The subnets that have other NAT sources than those, longest prefix first.
    subnet_sources: Vec<(Route<A>, Vec<A>)>,
    /// Longest prefix first. While there are learned routes, these are in `mixed` instead, so that
    /// a network without any never looks for them.
    routes: Vec<Route<A>>,
    mixed: Option<Box<MixedRoutes<A>>>,
}

#[derive(Clone)]
struct MixedRoutes<A> {
    configured: Vec<Route<A>>,
    learned: Arc<LearnedRoutes>,
}

#[derive(Clone)]
struct Route<A> {
    prefix: [u64; 2],
    mask: [u64; 2],
    length: u8,
    via: Option<A>,
}

impl<A: Address> Route<A> {
    #[inline(always)]
    fn contains(&self, address: A) -> bool {
        let [low, high] = address.to_words();
        [low & self.mask[0], high & self.mask[1]] == self.prefix
    }
}

impl<A: Address> Addressing<A> {
    fn new(config: &config::Network, owned: Option<&BTreeSet<IpAddr>>) -> Self {
        let is_link_local =
            |address: &IpAddr| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
        let (local, global): (Vec<_>, Vec<_>) =
            config.addresses.iter().map(IpNet::addr).partition(is_link_local);
        let of_this_family = |lists: &[&[IpAddr]]| -> Vec<A> {
            lists.concat().into_iter().filter_map(A::from_ip).collect()
        };
        let mut nat = config.nat_addresses.clone();
        nat.retain(|address| owned.is_none_or(|owned| owned.contains(address)));
        // Flows from an own address end with this replica, so among replicas it is a last resort.
        let usual = if owned.is_some() {
            of_this_family(&[&nat])
        } else {
            of_this_family(&[&global, &nat])
        };
        let choices = [usual, of_this_family(&[&global]), of_this_family(&[&local])];
        let nat_sources = choices.into_iter().find(|it| !it.is_empty()).unwrap_or_default();

        let on_link = config.addresses.iter().map(|&to| config::Route { to, via: None });
        let route = |route: config::Route| {
            Some(Route {
                prefix: A::from_ip(route.to.network())?.to_words(),
                mask: A::from_ip(route.to.netmask())?.to_words(),
                length: route.to.prefix_len(),
                via: route.via.and_then(A::from_ip),
            })
        };
        let mut routes: Vec<_> =
            on_link.chain(config.routes.iter().copied()).filter_map(route).collect();
        routes.sort_by_key(|route| Reverse(route.length));
        let own = of_this_family(&[&global, &local]);
        let subnet_sources = Self::by_subnet(&routes, &nat_sources, &own);
        Self { source: own.first().copied(), nat_sources, subnet_sources, routes, mixed: None }
    }

    fn learn(&mut self, learned: &Arc<LearnedRoutes>) {
        if let Some(mixed) = self.mixed.take() {
            self.routes = mixed.configured;
        }
        if learned.has_any(A::FAMILY) {
            let configured = std::mem::take(&mut self.routes);
            self.mixed = Some(Box::new(MixedRoutes { configured, learned: learned.clone() }));
        }
    }

    /// A neighbour may have no route to another of the link's subnets, so it gets sources from its
    /// own. Those that are in no subnet are routed to the balancer, and serve all.
    fn by_subnet(routes: &[Route<A>], sources: &[A], own: &[A]) -> Vec<(Route<A>, Vec<A>)> {
        let subnets = || routes.iter().filter(|route| route.via.is_none() && route.length > 0);
        let is_routed = |&source: &A| !subnets().any(|subnet| subnet.contains(source));
        let routed: Vec<A> = sources.iter().copied().filter(is_routed).collect();
        let choose = |subnet: &Route<A>| {
            let within =
                |all: &[A]| Vec::from_iter(all.iter().copied().filter(|&it| subnet.contains(it)));
            let (usual, own) = (within(sources), within(own));
            let chosen = match (usual.is_empty(), own.is_empty()) {
                (true, true) => return None,
                (true, false) if routed.is_empty() => own,
                _ => [usual, routed.clone()].concat(),
            };
            Some((subnet.clone(), chosen))
        };
        let chosen: Vec<_> = subnets().filter_map(choose).collect();
        let has_all = |chosen: &[A]| {
            chosen.len() == sources.len() && chosen.iter().all(|it| sources.contains(it))
        };
        if chosen.iter().all(|(_, chosen)| has_all(chosen)) { Vec::new() } else { chosen }
    }

    /// The addresses from which a backend may see a flow come under NAT.
    #[inline(always)]
    pub fn nat_sources(&self, backend: A) -> &[A] {
        if self.subnet_sources.is_empty() { &self.nat_sources } else { self.sources_near(backend) }
    }

    /// Those of the backend's subnet, or else of its gateway's.
    #[inline(never)]
    fn sources_near(&self, backend: A) -> &[A] {
        let of = |address| self.subnet_sources.iter().find(|(subnet, _)| subnet.contains(address));
        let found = of(backend).or_else(|| of(self.next_hop(backend)?));
        found.map_or(&self.nat_sources, |(_, sources)| sources)
    }

    #[inline(always)]
    pub fn has_nat_sources(&self) -> bool {
        !self.nat_sources.is_empty()
    }

    /// The next hop and the length of the longest configured prefix that leads to `destination`.
    fn configured_route(&self, destination: A) -> Option<(A, u8)> {
        let routes = self.mixed.as_ref().map_or(&self.routes, |mixed| &mixed.configured);
        let route = routes.iter().find(|route| route.contains(destination))?;
        Some((route.via.unwrap_or(destination), route.length))
    }

    /// The same of all prefixes. A learned one must be longer to win.
    #[cold]
    #[inline(never)]
    fn route(&self, destination: A) -> Option<(A, u8)> {
        let configured = self.configured_route(destination);
        match self.mixed.as_ref().and_then(|mixed| mixed.learned.find(destination.into())) {
            Some((via, length)) if configured.is_none_or(|(_, other)| length > other) => {
                Some((A::from_ip(via)?, length))
            }
            _ => configured,
        }
    }

    /// False only if no route leads to `destination`.
    #[inline(always)]
    pub fn may_reach(&self, destination: A) -> bool {
        self.mixed.is_some() || self.routes.iter().any(|route| route.contains(destination))
    }

    /// The neighbour through which `destination` is reached.
    #[inline(always)]
    pub fn next_hop(&self, destination: A) -> Option<A> {
        match self.routes.iter().find(|route| route.contains(destination)) {
            Some(route) => Some(route.via.unwrap_or(destination)),
            None => Some(self.route(destination)?.0),
        }
    }
}

impl Network {
    pub fn new(
        id: NetworkId,
        config: &config::Network,
        port: usize,
        mac: Mac,
        any_mac: bool,
    ) -> Self {
        Self {
            id,
            config: config.clone(),
            port,
            mac: mac.into(),
            mac_filter: if any_mac { 0 } else { MacWord::BITS },
            mtu: config.mtu().into(),
            v4: Addressing::new(config, None),
            v6: Addressing::new(config, None),
            learned: Learned::default(),
        }
    }

    #[inline(always)]
    pub fn of<A: Address>(&self) -> &Addressing<A> {
        of_family(&self.v4, &self.v6)
    }

    /// Whether a frame to this MAC is for us.
    #[inline(always)]
    pub fn accepts(&self, destination: MacWord) -> bool {
        (destination.0 ^ self.mac.0) & self.mac_filter == 0
    }

    pub fn next_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        with_family!(destination, |destination| self.of().next_hop(destination).map(Into::into))
    }

    /// The same without the learned routes.
    pub fn configured_next_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        with_family!(destination, |it| Some(self.of().configured_route(it)?.0.into()))
    }

    /// A backend that has no route is taken to be on the link, as one under `dsr` must be.
    pub fn backend_hop(&self, backend: IpAddr, mode: Mode) -> IpAddr {
        let next_hop = if mode == Mode::Dsr { Self::configured_next_hop } else { Self::next_hop };
        next_hop(self, backend).unwrap_or(backend)
    }

    pub fn learned(&self) -> &Learned {
        &self.learned
    }

    /// Replaces the learned routes, if the network takes any.
    pub fn learn(&mut self, learned: Option<&Learned>) {
        self.learned = learned.filter(|_| self.config.learns_routes()).cloned().unwrap_or_default();
        self.v4.learn(&self.learned.routes);
        self.v6.learn(&self.learned.routes);
    }

    /// Whether it is to learn routes, and has yet to hear those of this family.
    pub fn awaits_routes(&self, family: usize) -> bool {
        self.config.learns_routes() && !self.learned.is_complete[family]
    }

    /// The length of the longest prefix that leads to `destination`.
    pub fn route_length(&self, destination: IpAddr) -> Option<u8> {
        with_family!(destination, |destination| self
            .of()
            .route(destination)
            .map(|(_, length)| length))
    }

    /// How many NAT sources there are for flows to `destination`.
    pub fn nat_sources(&self, destination: IpAddr) -> usize {
        with_family!(destination, |destination| self.of().nat_sources(destination).len())
    }

    /// The NAT source that `choice` picks for flows to `destination`.
    pub fn nat_source(&self, destination: IpAddr, choice: usize) -> Option<IpAddr> {
        let at = choice.checked_rem(self.nat_sources(destination))?;
        Some(with_family!(destination, |destination| self.of().nat_sources(destination)[at].into()))
    }

    /// Uses only the NAT addresses that this replica has `owned`, or with `None` all of them.
    pub fn limit_nat_sources(&mut self, owned: Option<&BTreeSet<IpAddr>>) {
        (self.v4, self.v6) =
            (Addressing::new(&self.config, owned), Addressing::new(&self.config, owned));
        self.learn(Some(&self.learned.clone()));
    }

    /// Whether the address is this replica's alone.
    pub fn has_address(&self, address: IpAddr) -> bool {
        address == self.link_local()
            || self.config.addresses.iter().any(|own| own.addr() == address)
    }

    pub fn bgp_peers(&self) -> impl Iterator<Item = IpAddr> {
        self.config.bgp.iter().flat_map(|bgp| &bgp.peers).map(|peer| peer.address)
    }

    /// Whether neighbours would have to find its addresses anew.
    pub fn link_differs(&self, other: &Self) -> bool {
        (self.port, self.config.vlan, self.mac) != (other.port, other.config.vlan, other.mac)
    }

    pub fn link_local(&self) -> Ipv6Addr {
        ndp::link_local(self.mac.mac())
    }

    /// The own address from which to ask for a neighbour: one in its subnet if there is any.
    pub fn asker<A: Address>(&self, neighbor: A) -> Option<A> {
        let neighbor: IpAddr = neighbor.into();
        let beside = self.config.addresses.iter().find(|own| own.contains(&neighbor));
        beside.and_then(|own| A::from_ip(own.addr())).or(self.of().source)
    }

    /// The header of a frame that the balancer starts.
    pub fn link_to(&self, destination: Mac) -> ethernet::Header {
        ethernet::Header {
            destination,
            source: self.mac.mac(),
            tag: self.config.vlan,
            ethertype: 0,
        }
    }
}

/// The networks of one port.
#[derive(Clone, Default)]
pub struct PortNetworks {
    /// By VLAN id, with the untagged network at 0.
    by_vlan: Vec<NetworkId>,
}

impl PortNetworks {
    #[inline(always)]
    pub fn id(&self, vlan: u16) -> NetworkId {
        self.by_vlan.get(usize::from(vlan)).copied().unwrap_or_default()
    }

    /// The port's network, if it has exactly one.
    pub fn only(&self) -> NetworkId {
        let mut ids = self.by_vlan.iter().copied().filter(|&id| id != NetworkId::NONE);
        ids.next().filter(|&first| ids.all(|id| id == first)).unwrap_or_default()
    }
}

#[derive(Clone, Default)]
pub struct Networks {
    by_id: Vec<Option<Network>>,
    ports: Vec<PortNetworks>,
}

impl Networks {
    /// Adds a network that receives the frames of these VLANs, where 0 means untagged.
    pub fn add(&mut self, network: Network, vlans: impl Iterator<Item = u16>) {
        self.ports.resize_with(self.ports.len().max(network.port + 1), PortNetworks::default);
        for vlan in vlans {
            set_by_id(&mut self.ports[network.port].by_vlan, vlan.into(), network.id);
        }
        set_by_id(&mut self.by_id, network.id.0.into(), Some(network));
    }

    #[inline(always)]
    pub fn get(&self, id: NetworkId) -> Option<&Network> {
        self.by_id.get(id.index())?.as_ref()
    }

    #[inline(always)]
    pub fn port(&self, port: usize) -> &PortNetworks {
        static UNUSED: PortNetworks = PortNetworks { by_vlan: Vec::new() };
        self.ports.get(port).unwrap_or(&UNUSED)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Network> {
        self.by_id.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Network> {
        self.by_id.iter_mut().flatten()
    }

    pub fn named(&self, name: &str) -> Option<&Network> {
        self.iter().find(|network| network.config.name == name)
    }
}

impl std::ops::Index<NetworkId> for Networks {
    type Output = Network;

    #[inline(always)]
    fn index(&self, id: NetworkId) -> &Network {
        self.get(id).expect("a snapshot refers only to its own networks")
    }
}
