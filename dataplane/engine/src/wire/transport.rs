//! What TCP, UDP and SCTP have in common.

use std::net::SocketAddr;

use sidelane_api::config::Protocol;

use super::address::Address;
use super::{array, ip};

pub const UDP_HEADER: usize = 8;
pub const UDP_CHECKSUM: usize = 6;

#[inline(always)]
pub fn protocol(number: u8) -> Option<Protocol> {
    match number {
        ip::TCP => Some(Protocol::Tcp),
        ip::UDP => Some(Protocol::Udp),
        ip::SCTP => Some(Protocol::Sctp),
        _ => None,
    }
}

pub fn number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => ip::TCP,
        Protocol::Udp => ip::UDP,
        Protocol::Sctp => ip::SCTP,
    }
}

/// The shortest packet: for SCTP, the common header and one chunk's.
#[inline(always)]
pub fn least_length(protocol: Protocol) -> usize {
    match protocol {
        Protocol::Tcp => super::tcp::HEADER,
        Protocol::Udp => UDP_HEADER,
        Protocol::Sctp => super::sctp::HEADER + 4,
    }
}

/// What a packet says about its flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Any of UDP.
    Datagram,
    /// SYN, INIT or INIT ACK.
    Open,
    /// It comes after a handshake.
    Progress,
    /// FIN or SHUTDOWN: its sender has no more to say.
    Finish,
    /// RST or ABORT.
    Reset,
    /// SHUTDOWN ACK or SHUTDOWN COMPLETE.
    Close,
}

/// What a TCP or UDP header says about its flow.
#[inline(always)]
pub fn signal(protocol: Protocol, header: &[u8]) -> Signal {
    if protocol == Protocol::Tcp { super::tcp::signal(header) } else { Signal::Datagram }
}

/// The first four bytes of the header, as a little-endian word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports(pub u32);

impl Ports {
    #[inline(always)]
    pub fn new(source: u16, destination: u16) -> Self {
        Self((u32::from(source) << 16 | u32::from(destination)).swap_bytes())
    }

    #[inline(always)]
    pub fn read(header: &[u8]) -> Self {
        Self(u32::from_le_bytes(array(header, 0)))
    }

    #[inline(always)]
    pub fn bytes(self) -> [u8; 4] {
        self.0.to_le_bytes()
    }

    #[inline(always)]
    pub fn source(self) -> u16 {
        (self.0 as u16).swap_bytes()
    }

    #[inline(always)]
    pub fn destination(self) -> u16 {
        ((self.0 >> 16) as u16).swap_bytes()
    }

    #[inline(always)]
    pub fn reversed(self) -> Self {
        Self(self.0.rotate_left(16))
    }
}

/// One direction of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow<A> {
    pub source: A,
    pub destination: A,
    pub ports: Ports,
    pub protocol: Protocol,
}

impl<A: Address> Flow<A> {
    /// The flow of a datagram, or of the start of one that an ICMP error quotes.
    pub fn of(datagram: &ip::Datagram<A>, frame: &[u8]) -> Option<Self> {
        let header =
            datagram.payload_in(frame).get(..4).filter(|_| !datagram.is_later_fragment())?;
        let (source, destination) = (datagram.source, datagram.destination);
        Some(Self {
            source,
            destination,
            ports: Ports::read(header),
            protocol: protocol(datagram.protocol)?,
        })
    }

    /// The flow of a datagram that has at least its protocol's shortest packet.
    #[inline]
    pub fn of_packet(datagram: &ip::Datagram<A>, frame: &[u8]) -> Option<Self> {
        let length = datagram.payload_in(frame).len();
        Self::of(datagram, frame).filter(|flow| length >= least_length(flow.protocol))
    }

    pub fn sender(&self) -> SocketAddr {
        SocketAddr::new(self.source.into(), self.ports.source())
    }

    #[inline(always)]
    pub fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            ports: self.ports.reversed(),
            ..self
        }
    }
}
