//! Recognises the packets that the burst path can take.

use sidelane_api::config::Protocol;

use crate::address::Address;
use crate::snapshot::{Listener, Listeners, Network, Networks, PortNetworks};
use crate::steer::Context;
use crate::wire::ethernet::{self, MacWord, UNTAGGED};
use crate::wire::ip::{self, Layout};
use crate::wire::transport::{self, Flow, Ports};
use crate::wire::{array, be16, sctp, tcp};

#[derive(Clone, Copy)]
pub struct Parsed<'a, A> {
    pub network: &'a Network,
    pub flow: Flow<A>,
    /// Of the IP datagram.
    pub length: usize,
    /// Whether it leaves its flow's state alone.
    pub is_ordinary: bool,
    pub listener: Option<Listener>,
}

/// For one port, one family, and `LINK` bytes of Ethernet header.
#[derive(Clone, Copy)]
pub struct Parser<'a, A, const LINK: usize> {
    networks: &'a Networks,
    port: &'a PortNetworks,
    /// Unless frames are tagged, the network of them all.
    untagged: Option<&'a Network>,
    listeners: &'a Listeners<A>,
}

impl<'a, A: Address, const LINK: usize> Parser<'a, A, LINK> {
    pub const TRANSPORT: usize = LINK + Layout::<A>::LEN;

    #[inline(always)]
    pub fn new(cx: &Context<'a>, port: usize) -> Option<Self> {
        let networks = &cx.tables.networks;
        let port = networks.port(port);
        let untagged = if LINK == UNTAGGED { Some(networks.get(port.id(0))?) } else { None };
        Some(Self { networks, port, untagged, listeners: cx.tables.index.listeners() })
    }

    /// The network of a frame that has an Ethernet header of this length.
    #[inline(always)]
    pub fn network(&self, frame: &[u8]) -> Option<&'a Network> {
        match LINK {
            UNTAGGED => self.untagged,
            _ => self.networks.get(self.port.id(ethernet::vlan_of(be16(frame, UNTAGGED)))),
        }
    }

    #[inline(always)]
    pub fn parse(&self, frame: &[u8]) -> Option<Parsed<'a, A>> {
        let headers = frame.get(..Self::TRANSPORT + transport::UDP_HEADER)?;
        let network = self.network(headers)?;
        let header = &headers[LINK..];
        let length = Layout::<A>::total_length(header);
        if be16(headers, LINK - 2) != Layout::<A>::ETHERTYPE
            || (LINK != UNTAGGED && be16(headers, UNTAGGED - 2) != ethernet::VLAN)
            || !network.accepts(MacWord(u64::from_le_bytes(array(headers, 0))))
            || !Layout::<A>::is_plain(header)
        {
            return None;
        }
        let datagram = frame.get(..LINK + length)?;
        let payload = |protocol| {
            datagram.get(Self::TRANSPORT..Self::TRANSPORT + transport::least_length(protocol))
        };
        let (protocol, is_ordinary) = match header[Layout::<A>::PROTOCOL] {
            ip::UDP => (Protocol::Udp, payload(Protocol::Udp).map(|_| true)?),
            ip::TCP => (Protocol::Tcp, tcp::is_ordinary(payload(Protocol::Tcp)?)),
            ip::SCTP if sctp::is_ordinary(payload(Protocol::Sctp)?) => (Protocol::Sctp, true),
            _ => return None,
        };
        let flow = Self::flow(headers, protocol);
        let listener =
            self.listeners.get(network.id, flow.destination, protocol, flow.ports.destination());
        Some(Parsed { network, flow, length, is_ordinary, listener })
    }

    /// The flow of a frame that has been parsed.
    #[inline(always)]
    pub fn flow(frame: &[u8], protocol: Protocol) -> Flow<A> {
        let headers = &frame[..Self::TRANSPORT + 4];
        Flow {
            source: A::read(&headers[LINK + Layout::<A>::SOURCE..]),
            destination: A::read(&headers[LINK + Layout::<A>::DESTINATION..]),
            ports: Ports::read(&headers[Self::TRANSPORT..]),
            protocol,
        }
    }
}
