//! TCP, UDP and SCTP packets, built and read with libraries that share no code with the engine.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, IpNumber, IpSlice, Ipv4Header, Ipv6Header, SlicedPacket, TcpHeader,
    UdpHeader,
};
use sidelane_api::config::{Mac, Protocol};

use super::{BALANCER_MAC, ROUTER_MAC};

/// What a packet does to its connection. UDP has only data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Open,
    Data,
    /// FIN or ABORT.
    Close,
    /// TCP's RST.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub to: Mac,
    pub from: Mac,
    pub vlan: Option<u16>,
}

impl Link {
    pub const INBOUND: Self = Self { to: BALANCER_MAC, from: ROUTER_MAC, vlan: None };

    /// A frame's header, and what follows it.
    pub fn parse(frame: &[u8]) -> (Self, &[u8]) {
        let (header, rest) = Ethernet2Header::from_slice(frame).unwrap();
        let vlan = (header.ether_type == EtherType::VLAN_TAGGED_FRAME)
            .then(|| u16::from_be_bytes([rest[0], rest[1]]));
        let link = Self { to: Mac(header.destination), from: Mac(header.source), vlan };
        (link, &rest[if vlan.is_some() { 4 } else { 0 }..])
    }

    pub fn frame(self, ethertype: EtherType, payload: &[u8]) -> Vec<u8> {
        let tag = self.vlan.map_or(vec![], |vlan| [[0x81, 0], vlan.to_be_bytes()].concat());
        [&self.to.0[..], &self.from.0, &tag, &ethertype.0.to_be_bytes(), payload].concat()
    }

    pub fn carry(self, datagram: &[u8]) -> Vec<u8> {
        self.frame(if datagram[0] >> 4 == 4 { EtherType::IPV4 } else { EtherType::IPV6 }, datagram)
    }
}

pub fn datagram(from: IpAddr, to: IpAddr, hops: u8, protocol: IpNumber, payload: &[u8]) -> Vec<u8> {
    let length = payload.len() as u16;
    let header = match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut header =
                Ipv4Header::new(length, hops, protocol, from.octets(), to.octets()).unwrap();
            header.header_checksum = header.calc_header_checksum();
            header.to_bytes().to_vec()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header = Ipv6Header {
                payload_length: length,
                next_header: protocol,
                hop_limit: hops,
                source: from.octets(),
                destination: to.octets(),
                ..Ipv6Header::default()
            };
            header.to_bytes().to_vec()
        }
        _ => panic!("{from} and {to} are of two families"),
    };
    [&header, payload].concat()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub link: Link,
    pub protocol: Protocol,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub hops: u8,
    pub step: Step,
    /// TCP's sequence number or SCTP's tag. 0 for UDP.
    pub tag: u32,
    /// An INIT has none.
    pub payload: Vec<u8>,
}

const SCTP_DATA: u8 = 0;
const SCTP_INIT: u8 = 1;
const SCTP_ABORT: u8 = 6;

impl Message {
    /// Data on its way to the balancer.
    pub fn new(protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Self {
        let tag = if protocol == Protocol::Udp { 0 } else { 0x1_0000 + u32::from(from.port()) };
        let (link, payload) = (Link::INBOUND, b"some bytes of data".to_vec());
        Self { link, protocol, from, to, hops: 64, step: Step::Data, tag, payload }
    }

    pub fn with(&self, step: Step) -> Self {
        match (self.protocol, step) {
            (Protocol::Udp, _) => self.clone(),
            (Protocol::Sctp, Step::Open) => Self { step, payload: Vec::new(), ..self.clone() },
            _ => Self { step, ..self.clone() },
        }
    }

    /// The data that whoever gets this message sends back.
    pub fn reply(&self) -> Self {
        let link = Link { to: BALANCER_MAC, from: self.link.to, ..self.link };
        Self { link, tag: self.tag, ..Self::new(self.protocol, self.to, self.from) }
    }

    pub fn frame(&self) -> Vec<u8> {
        self.link.carry(&self.datagram())
    }

    /// With all checksums computed in full.
    pub fn datagram(&self) -> Vec<u8> {
        let (protocol, header) = match self.protocol {
            Protocol::Tcp => (IpNumber::TCP, self.tcp_header()),
            Protocol::Udp => (IpNumber::UDP, self.udp_header()),
            Protocol::Sctp => (IpNumber::SCTP, self.sctp_headers()),
        };
        let mut packet = [&header[..], &self.payload].concat();
        if self.protocol == Protocol::Sctp {
            packet.resize(packet.len().next_multiple_of(4), 0);
            let crc = crc32c::crc32c(&packet);
            packet[8..12].copy_from_slice(&crc.to_le_bytes());
        }
        datagram(self.from.ip(), self.to.ip(), self.hops, protocol, &packet)
    }

    fn tcp_header(&self) -> Vec<u8> {
        let mut header = TcpHeader::new(self.from.port(), self.to.port(), self.tag, 4096);
        (header.syn, header.fin) = (self.step == Step::Open, self.step == Step::Close);
        (header.ack, header.rst) = (!header.syn, self.step == Step::Reset);
        header.checksum = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                header.calc_checksum_ipv4_raw(from.octets(), to.octets(), &self.payload)
            }
            (from, to) => header.calc_checksum_ipv6_raw(octets(from), octets(to), &self.payload),
        }
        .unwrap();
        header.to_bytes().to_vec()
    }

    fn udp_header(&self) -> Vec<u8> {
        let (ports, length) = ((self.from.port(), self.to.port()), self.payload.len());
        let mut header = UdpHeader::without_ipv4_checksum(ports.0, ports.1, length).unwrap();
        header.checksum = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                header.calc_checksum_ipv4_raw(from.octets(), to.octets(), &self.payload)
            }
            (from, to) => header.calc_checksum_ipv6_raw(octets(from), octets(to), &self.payload),
        }
        .unwrap();
        header.to_bytes().to_vec()
    }

    fn sctp_headers(&self) -> Vec<u8> {
        let (tag, length) = (self.tag.to_be_bytes(), 4 + self.payload.len() as u16);
        let chunk = |kind| [[kind, 0], length.to_be_bytes()].concat();
        let (tag, chunk) = match self.step {
            Step::Open => ([0; 4], [&[SCTP_INIT, 0, 0, 20][..], &tag, &[1; 12]].concat()),
            Step::Data => (tag, chunk(SCTP_DATA)),
            Step::Close | Step::Reset => (tag, chunk(SCTP_ABORT)),
        };
        let ports = [self.from.port(), self.to.port()].map(u16::to_be_bytes);
        [ports.as_flattened(), &tag, &[0; 4], &chunk].concat()
    }

    /// Reads a frame, and panics unless it is the one that this message builds. That checks every
    /// length and checksum, and every field that a message doesn't name.
    pub fn parse(frame: &[u8]) -> Self {
        let (link, datagram) = Link::parse(frame);
        SlicedPacket::from_ethernet(frame).expect("the frame is well-formed");
        let ip = IpSlice::from_slice(datagram).unwrap();
        let packet = ip.payload().payload;
        let be16 = |at: usize| u16::from_be_bytes([packet[at], packet[at + 1]]);
        let be32 = |at: usize| u32::from(be16(at)) << 16 | u32::from(be16(at + 2));
        let (protocol, step, tag, payload) = match ip.payload().ip_number {
            IpNumber::UDP => (Protocol::Udp, Step::Data, 0, &packet[8..]),
            IpNumber::TCP => {
                let (header, payload) = TcpHeader::from_slice(packet).unwrap();
                let step = match (header.syn, header.fin) {
                    (true, _) => Step::Open,
                    (_, true) => Step::Close,
                    _ if header.rst => Step::Reset,
                    _ => Step::Data,
                };
                (Protocol::Tcp, step, header.sequence_number, payload)
            }
            IpNumber::SCTP if packet[12] == SCTP_INIT => {
                (Protocol::Sctp, Step::Open, be32(16), &[][..])
            }
            IpNumber::SCTP => {
                let step = if packet[12] == SCTP_ABORT { Step::Close } else { Step::Data };
                (Protocol::Sctp, step, be32(4), &packet[16..12 + usize::from(be16(14))])
            }
            other => panic!("{other:?} is not TCP, UDP or SCTP"),
        };
        let message = Self {
            link,
            protocol,
            from: SocketAddr::new(ip.source_addr(), be16(0)),
            to: SocketAddr::new(ip.destination_addr(), be16(2)),
            hops: datagram[if ip.source_addr().is_ipv4() { 8 } else { 7 }],
            step,
            tag,
            payload: payload.to_vec(),
        };
        assert_eq!(frame, message.frame(), "{message:?}");
        message
    }
}

pub fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}
