//! The addresses and configurations that the tests share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use sidelane_api::config::{
    Backend, Egress, IpNet, Mac, Mode, Neighbor, Network, PortRange, Prefix, Protocol, Route,
    Service, ServicePort,
};

use super::{Link, Message};

pub const BALANCER_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub const ROUTER_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);
pub const PORT: u16 = 80;
pub const TARGET_PORT: u16 = 8080;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    fn address(self, subnet: u8, host: u32) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from_bits(10 << 24 | u32::from(subnet) << 16 | host).into(),
            Self::V6 => {
                Ipv6Addr::from_bits(0xfd00 << 112 | u128::from(subnet) << 64 | u128::from(host))
                    .into()
            }
        }
    }

    pub fn own(self) -> IpAddr {
        self.address(0, 1)
    }

    pub fn router(self) -> IpAddr {
        self.address(0, 2)
    }

    pub fn backend(self, number: u8) -> IpAddr {
        self.address(0, 0x100 + u32::from(number))
    }

    pub fn vip(self, number: u8) -> SocketAddr {
        SocketAddr::new(self.address(1, 1 + u32::from(number)), PORT)
    }

    /// One beyond the router.
    pub fn client(self, number: u32) -> SocketAddr {
        SocketAddr::new(self.address(2, 1 + number / 50_000), 10_000 + (number % 50_000) as u16)
    }
}

/// Both families, with a default route through a router whose MAC is given.
pub fn network(vlan: Option<u16>) -> Network {
    let own = Family::ALL.map(Family::own);
    let subnet = |own: IpAddr| IpNet::new(own, if own.is_ipv4() { 16 } else { 64 }).unwrap();
    let routers = Family::ALL.map(Family::router);
    let default_route = |via| Route { to: IpNet::new(via, 0).unwrap().trunc(), via: Some(via) };
    Network {
        name: format!("vlan{}", vlan.unwrap_or(0)),
        port: Some("wire".into()),
        vlan,
        addresses: own.map(subnet).into(),
        routes: routers.map(default_route).into(),
        neighbors: routers.map(|address| Neighbor { address, mac: ROUTER_MAC }).into(),
        ..Network::default()
    }
}

pub fn backend_mac(number: u8) -> Mac {
    Mac([2, 0, 0, 0, 1, number])
}

pub fn backend(number: u8) -> Backend {
    Backend {
        name: Some(format!("backend{number}")),
        addresses: Family::ALL.map(|family| family.backend(number)).into(),
        mac: Some(backend_mac(number)),
        ..Backend::default()
    }
}

/// All three protocols on this VIP of both families, on the untagged network.
pub fn service(vip: u8, mode: Mode, backends: impl IntoIterator<Item = u8>) -> Service {
    let target_port = mode.is_nat().then_some(TARGET_PORT);
    let port = |&protocol| ServicePort { protocol, port: PortRange::single(PORT), target_port };
    Service {
        name: format!("service{vip}"),
        network: Some(network(None).name),
        vips: Family::ALL.map(|family| family.vip(vip).ip()).into(),
        ports: Protocol::ALL.iter().map(port).collect(),
        mode,
        backends: backends.into_iter().map(backend).collect(),
        ..Service::default()
    }
}

/// The service, with egress to all clients' addresses.
pub fn with_egress(service: Service) -> Service {
    let to = Family::ALL.map(|family| Prefix(family.client(0).ip().into())).into();
    Service { egress: Some(Egress { to, source: Vec::new() }), ..service }
}

/// The service with backends whose MACs have to be resolved.
pub fn without_macs(mut service: Service) -> Service {
    service.backends.iter_mut().for_each(|backend| backend.mac = None);
    service
}

/// The service, if it is a tunnel, with backends that have only an address of this family.
pub fn tunnelled_over(family: Family, mut service: Service) -> Service {
    for backend in service.backends.iter_mut().filter(|_| service.mode.is_tunnel()) {
        backend.addresses.retain(|address| Family::of(*address) == family);
    }
    service
}

pub const VLANS: [Option<u16>; 2] = [None, Some(7)];

/// One way through the engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub vlan: Option<u16>,
    pub family: Family,
    pub protocol: Protocol,
    pub mode: Mode,
    pub vip: u8,
}

impl Kind {
    /// The way to `service(0, mode, ..)`.
    pub fn new(mode: Mode, family: Family, protocol: Protocol) -> Self {
        Self { vlan: None, family, protocol, mode, vip: 0 }
    }

    /// Data from a client that uses this way.
    pub fn message(self, client: u32) -> Message {
        let (from, to) = (self.family.client(client), self.family.vip(self.vip));
        let link = Link { vlan: self.vlan, ..Link::INBOUND };
        Message { link, ..Message::new(self.protocol, from, to) }
    }

    /// Data that a backend sends from this port to where client 0 is.
    pub fn egress(self, backend: u8, port: u16) -> Message {
        let own = if self.mode.is_nat() {
            self.family.backend(backend)
        } else {
            self.family.vip(self.vip).ip()
        };
        let link = Link { from: backend_mac(backend), vlan: self.vlan, ..Link::INBOUND };
        let message =
            Message::new(self.protocol, SocketAddr::new(own, port), self.family.client(0));
        let tag = if message.tag == 0 { 0 } else { message.tag + u32::from(backend) };
        Message { link, tag, ..message }
    }
}

/// Every protocol, with and without NAT.
pub fn modes_and_protocols() -> impl Iterator<Item = (Mode, Protocol)> {
    let in_mode = |mode| Protocol::ALL.iter().map(move |&protocol| (mode, protocol));
    [Mode::Dsr, Mode::FullNat].into_iter().flat_map(in_mode)
}

/// By VIP: each mode, and whether it tracks flows.
fn variants() -> impl Iterator<Item = (u8, (Mode, bool))> {
    let tracked = Mode::ALL.iter().map(|&mode| (mode, true));
    (0..).zip(tracked.chain([(Mode::Dsr, false), (Mode::Gue, false)]))
}

pub fn kinds() -> Vec<Kind> {
    let mut kinds = Vec::new();
    for (vip, (mode, _)) in variants() {
        for (vlan, family) in VLANS.into_iter().flat_map(|vlan| Family::ALL.map(|f| (vlan, f))) {
            let kind = |&protocol| Kind { vlan, family, protocol, mode, vip };
            kinds.extend(Protocol::ALL.iter().map(kind));
        }
    }
    kinds
}

/// The services of all [`kinds`].
pub fn every_service(backends: impl IntoIterator<Item = u8> + Clone) -> Vec<Service> {
    let on = |vlan, (vip, (mode, tracking))| Service {
        name: format!("{}-{vip}", network(vlan).name),
        network: Some(network(vlan).name),
        tracking: Some(tracking),
        ..service(vip, mode, backends.clone())
    };
    variants().flat_map(|variant| VLANS.map(|vlan| on(vlan, variant))).collect()
}
