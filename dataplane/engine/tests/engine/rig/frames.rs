//! ICMP, ARP, NDP and fragments.

use std::net::IpAddr;

use etherparse::{EtherType, IpNumber, Ipv4Header, Ipv6Header, checksum};
use sidelane_api::config::Mac;

use super::{BALANCER_MAC, Link, Message, datagram, octets};

/// A datagram with an ICMP or ICMPv6 message, whose checksum this fills in.
pub fn icmp(from: IpAddr, to: IpAddr, hops: u8, mut message: Vec<u8>) -> Vec<u8> {
    let mut sum = checksum::Sum16BitWords::new();
    let protocol = if from.is_ipv4() { IpNumber::ICMP } else { IpNumber::IPV6_ICMP };
    if from.is_ipv6() {
        sum = sum.add_16bytes(octets(from)).add_16bytes(octets(to));
        sum = sum.add_2bytes([0, protocol.0]).add_2bytes((message.len() as u16).to_be_bytes());
    }
    let field = sum.add_slice(&message).ones_complement().to_ne_bytes();
    message[2..4].copy_from_slice(&field);
    datagram(from, to, hops, protocol, &message)
}

pub fn ping(from: IpAddr, to: IpAddr) -> Vec<u8> {
    let kind = if from.is_ipv4() { 8 } else { 128 };
    icmp(from, to, 64, vec![kind, 0, 0, 0, 0, 1, 0, 1, 0xaa, 0xbb])
}

/// Says that the datagram that starts with `quote` was too big.
pub fn too_big(from: IpAddr, to: IpAddr, hops: u8, quote: &[u8]) -> Vec<u8> {
    let kind = if from.is_ipv4() { [3, 4] } else { [2, 0] };
    icmp(from, to, hops, [&kind[..], &[0, 0], &1300_u32.to_be_bytes(), quote].concat())
}

/// The message in two fragments, of which the first has 32 bytes of it.
pub fn fragments(message: &Message, id: u16) -> [Vec<u8>; 2] {
    let whole = message.datagram();
    [false, true].map(|is_last| {
        let part = |payload: &[u8]| if is_last { &payload[32..] } else { &payload[..32] }.to_vec();
        let offset: u16 = if is_last { 4 } else { 0 };
        let pieces = if let Ok((mut header, payload)) = Ipv4Header::from_slice(&whole) {
            header.set_payload_len(part(payload).len()).unwrap();
            (header.identification, header.fragment_offset) = (id, offset.try_into().unwrap());
            (header.dont_fragment, header.more_fragments) = (false, !is_last);
            header.header_checksum = header.calc_header_checksum();
            [header.to_bytes().to_vec(), part(payload)]
        } else {
            let (header, payload) = Ipv6Header::from_slice(&whole).unwrap();
            let words =
                [u16::from(header.next_header.0) << 8, offset << 3 | u16::from(!is_last), 0, id];
            let payload = [words.map(u16::to_be_bytes).as_flattened(), &part(payload)].concat();
            let (from, to) = (message.from.ip(), message.to.ip());
            [
                datagram(from, to, message.hops, IpNumber::IPV6_FRAGMENTATION_HEADER, &payload),
                vec![],
            ]
        };
        message.link.carry(&pieces.concat())
    })
}

/// An ARP or NDP message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discovery {
    Question {
        about: IpAddr,
        from: IpAddr,
    },
    /// An answer or an announcement.
    Claim {
        address: IpAddr,
    },
}

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

impl Discovery {
    /// As the host with this MAC sends it to the balancer's address `own`.
    pub fn frame(self, mac: Mac, own: IpAddr) -> Vec<u8> {
        let link = Link { to: BALANCER_MAC, from: mac, vlan: None };
        let (is_question, sender, target) = match self {
            Self::Question { about, from } => (true, from, about),
            Self::Claim { address } => (false, address, own),
        };
        if sender.is_ipv4() {
            let header = [0, 1, 8, 0, 6, 4, 0, if is_question { 1 } else { 2 }];
            let [sender, target] = [sender, target].map(octets);
            let message = [&header[..], &mac.0, &sender[12..], &[0; 6], &target[12..]].concat();
            return link.frame(EtherType::ARP, &message);
        }
        let (kind, flags, subject, option) = if is_question {
            (SOLICITATION, 0, target, 1)
        } else {
            (ADVERTISEMENT, 0x60, sender, 2)
        };
        let header = [kind, 0, 0, 0, flags, 0, 0, 0];
        let message = [&header[..], &octets(subject), &[option, 1], &mac.0].concat();
        link.carry(&icmp(sender, target, 255, message))
    }

    pub fn parse(frame: &[u8]) -> Option<Self> {
        let packet = etherparse::SlicedPacket::from_ethernet(frame).unwrap();
        let v4 = |bytes: &[u8]| IpAddr::from(<[u8; 4]>::try_from(bytes).unwrap());
        let (is_question, from, about) = match (packet.net?, packet.transport) {
            (etherparse::NetSlice::Arp(arp), _) => {
                let (sender, target) =
                    (v4(arp.sender_protocol_addr()), v4(arp.target_protocol_addr()));
                let is_question = arp.operation().0 == 1 && sender != target;
                (is_question, sender, if is_question { target } else { sender })
            }
            (etherparse::NetSlice::Ipv6(ip), Some(etherparse::TransportSlice::Icmpv6(message)))
                if [SOLICITATION, ADVERTISEMENT].contains(&message.type_u8()) =>
            {
                let header = ip.header();
                assert!(message.is_checksum_valid(header.source(), header.destination()));
                let about = <[u8; 16]>::try_from(&message.payload()[..16]).unwrap();
                (message.type_u8() == SOLICITATION, header.source().into(), about.into())
            }
            _ => return None,
        };
        Some(if is_question {
            Self::Question { about, from }
        } else {
            Self::Claim { address: about }
        })
    }
}
