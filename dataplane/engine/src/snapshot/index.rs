//! What a packet's destination means. It is rebuilt only when more than backends change.

use std::net::IpAddr;

use rustc_hash::FxHashMap;
use sidelane_api::config::{Announce, IpNet, Mode, Protocol};

use super::{Frontend, Listener, Listeners, Listening, NetworkId, Networks, Service, set_by_id};
use crate::DropReason;
use crate::conntrack::Sharers;
use crate::wire::address::{Address, is_unicast, with_family};
use crate::wire::transport::Flow;

/// What one of the balancer's addresses is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressRole {
    pub is_vip: bool,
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

/// The NAT modes that services on a network use.
#[derive(Clone, Default)]
pub struct NatUse {
    pub any: bool,
    /// Replies are addressed to clients, not to us.
    pub dnat: bool,
    /// One of the NAT sources is a VIP too.
    pub has_vip_as_source: bool,
    /// The services that translate SCTP.
    pub sctp: Vec<u32>,
}

pub struct Index {
    frontends: Vec<Option<Frontend>>,
    listeners: Listeners,
    pub roles: FxHashMap<(NetworkId, IpAddr), AddressRole>,
    pub sharers: Sharers,
    nat: Vec<NatUse>,
    /// The SCTP services of each scope.
    scopes: FxHashMap<u32, Vec<u32>>,
}

impl Default for Index {
    fn default() -> Self {
        Self::new(&Networks::default(), std::iter::empty())
    }
}

impl Index {
    pub fn new<'a>(networks: &Networks, services: impl Iterator<Item = &'a Service>) -> Self {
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

        let (mut frontends, mut listeners) = (Vec::new(), Vec::new());
        let mut scopes = FxHashMap::<_, Vec<_>>::default();
        let mut sharers = Sharers::default();
        for service in services {
            listeners.extend(Protocol::ALL.iter().filter_map(|&it| listening(service, it)));
            if service.config.tracking() {
                sharers.add(&service.frontends);
            }
            for frontend in &service.frontends {
                set_by_id(&mut frontends, frontend.id, Some(*frontend));
                let role = roles.entry((service.network, frontend.vip)).or_default();
                role.is_vip = true;
                role.is_shunned |= !frontend.attracts;
                nat[service.network.index()].has_vip_as_source |= role.is_own;
                role.is_claimed |= networks[service.network].config.announce == Announce::Arp
                    && is_unicast(frontend.vip);
            }
            let has_sctp =
                service.frontends.iter().any(|frontend| frontend.protocol == Protocol::Sctp);
            if has_sctp {
                scopes.entry(service.scope).or_default().push(service.id);
            }
            if service.config.mode.is_nat() {
                let nat = &mut nat[service.network.index()];
                nat.any = true;
                nat.dnat |= service.config.mode == Mode::Dnat;
                nat.sctp.extend(has_sctp.then_some(service.id));
            }
        }
        Self { frontends, listeners: Listeners::new(&listeners), roles, sharers, nat, scopes }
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

    pub fn scope(&self, scope: u32) -> &[u32] {
        self.scopes.get(&scope).map_or(&[], Vec::as_slice)
    }

    pub fn bytes(&self) -> usize {
        let roles = self.roles.capacity() * size_of::<((NetworkId, IpAddr), AddressRole)>();
        size_of_val(&*self.frontends) + self.listeners.bytes() + roles
    }
}

fn listening(service: &Service, protocol: Protocol) -> Option<Listening<'_>> {
    let ports = service.config.ports.iter().filter(|port| port.protocol == protocol);
    let ports: Vec<_> = ports.map(|port| port.port).collect();
    let frontends = service.frontends.iter().filter(|frontend| frontend.protocol == protocol);
    (!ports.is_empty()).then(|| Listening { frontends: frontends.collect(), ports })
}
