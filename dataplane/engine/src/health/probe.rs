//! Builds a probe, to go the way by which a service's traffic reaches the backend.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use sidelane_api::config::{HealthCheck, Mac, Mode, ProbeProtocol};

use crate::neighbor::solicitation;
use crate::snapshot::{Backend, Network, Service};
use crate::wire::address::{Address, family, with_family};
use crate::wire::transport::Ports;
use crate::wire::tunnel::Tunnel;
use crate::wire::{Frame, ethernet, ip, probe, sctp, tcp};
use crate::{HeapPacket, Packet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProbePath {
    pub protocol: ProbeProtocol,
    /// Of the flows that go this way.
    pub family: usize,
    pub destination: IpAddr,
    /// 0 for ARP and pings.
    pub port: u16,
    mode: Mode,
    /// The far end of a tunnel, and GUE's port.
    tunnel: Option<(IpAddr, u16)>,
}

/// What one probe sends.
pub struct ProbeFrames {
    pub probe: Vec<u8>,
    /// Clears what the probe may have left at the backend.
    pub reset: Option<Vec<u8>>,
}

impl ProbePath {
    /// The list is equally long for every backend of a service, and the same position means the
    /// same VIP or family. A position is empty if the check can't reach the backend there.
    pub fn all(
        service: &Service,
        check: &HealthCheck,
        backend: &Backend,
        network: &Network,
    ) -> Vec<Option<Self>> {
        let (config, protocol) = (&service.config, check.protocol);
        let port = check.port.or_else(|| {
            let port = check.default_port(&config.ports)?;
            Some(service.target_port(backend, check.transport()?, port))
        });
        let (port, mode) = (port.unwrap_or(0), config.mode);
        let address = |family: usize| backend.targets[family]?.address;
        if protocol != ProbeProtocol::Arp && !mode.is_nat() {
            let to_vip = |&destination: &IpAddr| {
                let family = family(destination);
                let tunnel = address(family).filter(|_| mode.is_tunnel());
                let tunnel = tunnel.map(|far_end| (far_end, config.gue_port()));
                Some(Self { protocol, family, destination, port, mode, tunnel })
            };
            return config.vips.iter().map(to_vip).collect();
        }
        let is_reached = |&address: &IpAddr| {
            protocol != ProbeProtocol::Arp || network.backend_hop(address, mode) == address
        };
        let to_itself = |family| {
            let destination = address(family).filter(is_reached)?;
            Some(Self { protocol, family, destination, port, mode, tunnel: None })
        };
        (0..2).map(to_itself).collect()
    }

    /// `None` if the network has no address to send from, which validation rules out.
    pub fn frames(
        &self,
        network: &Network,
        hop: Mac,
        port: u16,
        token: u32,
    ) -> Option<ProbeFrames> {
        if self.protocol == ProbeProtocol::Arp {
            let probe = solicitation(network, self.destination, hop).to_vec();
            return Some(ProbeFrames { probe, reset: None });
        }
        let (link, ports) = (network.link_to(hop), Ports::new(port, self.port));
        with_family!(self.destination, |to| self.datagrams(network, link, to, ports, token))
    }

    fn datagrams<A: Address>(
        &self,
        network: &Network,
        link: ethernet::Header,
        destination: A,
        ports: Ports,
        token: u32,
    ) -> Option<ProbeFrames> {
        let source = network.asker(destination)?;
        // A backend that lacks the VIP may route the probe back to us, and another would answer.
        let hops = if self.mode.is_nat() { ip::DEFAULT_HOPS } else { 1 };
        let header =
            |protocol| ip::Header { hops, ..ip::Header::new(source, destination, protocol) };
        let (probe, reset) = match self.protocol {
            ProbeProtocol::Tcp => (
                tcp::syn(link, header(ip::TCP), ports, token),
                Some(tcp::reset_after_syn(link, header(ip::TCP), ports, token)),
            ),
            // Until the cookie comes back, a server keeps nothing (RFC 9260, section 5.1).
            ProbeProtocol::Sctp => (sctp::init(link, header(ip::SCTP), ports, token), None),
            _ => (probe::ping(link, header(ip::Layout::<A>::ICMP), token), None),
        };
        let carry = |frame: Frame| self.carry::<A>(network, link.length(), &frame, token);
        Some(ProbeFrames { probe: carry(probe)?, reset: reset.and_then(carry) })
    }

    fn carry<A: Address>(
        &self,
        network: &Network,
        link: usize,
        frame: &[u8],
        token: u32,
    ) -> Option<Vec<u8>> {
        let Some((far_end, gue_port)) = self.tunnel else { return Some(frame.to_vec()) };
        let mut packet = HeapPacket::new(frame);
        with_family!(far_end, |destination| {
            let tunnel =
                Tunnel { mode: self.mode, source: network.of().source?, destination, gue_port };
            tunnel.wrap::<A>(&mut packet, link, frame.len() - link, token, None, || token).ok()?;
        });
        // Wrapping leaves the two MACs to its caller.
        packet.head_mut()[..12].copy_from_slice(&frame[..12]);
        Some(packet.to_vec())
    }
}

impl fmt::Display for ProbePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, destination, port, .. } = *self;
        match protocol {
            ProbeProtocol::Arp if destination.is_ipv6() => write!(f, "ndp {destination}"),
            ProbeProtocol::Arp | ProbeProtocol::Ping => write!(f, "{protocol} {destination}"),
            _ => write!(f, "{protocol} {}", SocketAddr::new(destination, port)),
        }
    }
}
