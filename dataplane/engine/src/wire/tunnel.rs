//! IP in IP (RFC 2003, 2473, 4213), GRE (RFC 2784) and GUE (draft-ietf-intarea-gue, variant 0).

use std::net::Ipv6Addr;

use sidelane_api::config::{Mode, Protocol};

use super::address::Address;
use super::checksum::{Sum, for_udp};
use super::ip::{self, Datagram, Layout};
use super::transport::{Flow, Ports, UDP_CHECKSUM, UDP_HEADER};
use super::{array, be16, ethernet, put};
use crate::DropReason;
use crate::packet::{Packet, pieces_from};

const V6: usize = Layout::<Ipv6Addr>::LEN;
const GRE_HEADER: usize = 4;
const GUE_HEADERS: usize = UDP_HEADER + 4;
/// GUE's source ports are the dynamic ones.
const GUE_SOURCE_PORTS: u16 = 0xc000;

/// A tunnel whose outer header is of family `O`.
#[derive(Clone, Copy)]
pub struct Tunnel<O> {
    pub mode: Mode,
    pub source: O,
    pub destination: O,
    pub gue_port: u16,
}

impl<O: Address> Tunnel<O> {
    /// The bytes that the tunnel adds.
    #[inline(always)]
    pub fn overhead(&self) -> usize {
        Layout::<O>::LEN
            + match self.mode {
                Mode::Gre => GRE_HEADER,
                Mode::Gue => GUE_HEADERS,
                _ => 0,
            }
    }

    /// Whether the outer headers have room for a flow's [`entropy`].
    #[inline(always)]
    pub fn uses_entropy(&self) -> bool {
        !O::V4 || self.mode == Mode::Gue
    }

    /// Whether a checksum covers the inner datagram. IPv6 receivers drop UDP without one.
    #[inline(always)]
    pub fn has_checksum(&self) -> bool {
        !O::V4 && self.mode == Mode::Gue
    }

    /// Wraps the datagram of family `I` that is `length` bytes long and follows `link` bytes of
    /// Ethernet header. It returns the new headers, whose MACs are left to the caller. `entropy`
    /// must be the same for all of a flow, and `next_id` is asked if an outer IPv4 header may be
    /// fragmented. `inner_sum` spares GUE over IPv6 reading the whole datagram.
    #[inline(always)]
    pub fn wrap<'p, I: Address>(
        &self,
        packet: &'p mut impl Packet,
        link: usize,
        length: usize,
        entropy: u32,
        inner_sum: Option<Sum>,
        next_id: impl FnOnce() -> u32,
    ) -> Result<&'p mut [u8], DropReason> {
        let frame = &packet.head()[..link + Layout::<I>::LEN];
        let tag: [u8; 4] = array(frame, 12);
        let traffic_class = Layout::<I>::traffic_class(&frame[link..]);
        let label = match O::V4 {
            true if Layout::<I>::has_flags(&frame[link..], ip::DONT_FRAGMENT) => {
                ip::DONT_FRAGMENT.into()
            }
            true => next_id() << 16,
            false => entropy,
        };
        let overhead = self.overhead();
        if packet.length() > link + length {
            packet.truncate(link + length);
        }
        // Reading back the headers that are written below would stall, so their share is added
        // from registers.
        let inner_sum = match inner_sum {
            None if self.has_checksum() => Some(sum_of(packet, link)),
            known => known.filter(|_| self.has_checksum()),
        };
        if !packet.prepend(overhead) {
            return Err(DropReason::NoBuffer);
        }

        let frame = &mut packet.head_mut()[..link + overhead];
        if link == ethernet::TAGGED {
            put(frame, 12, tag);
        }
        put(frame, link - 2, Layout::<O>::ETHERTYPE.to_be_bytes());
        let (outer, shim) = frame[link..].split_at_mut(Layout::<O>::LEN);
        let payload_length = shim.len() + length;
        let protocol = match self.mode {
            Mode::Gre => {
                put(shim, 0, u32::from(Layout::<I>::ETHERTYPE).to_be_bytes());
                ip::GRE
            }
            Mode::Gue => {
                let ports = Ports::new(entropy as u16 | GUE_SOURCE_PORTS, self.gue_port).bytes();
                let [high, low] = (payload_length as u16).to_be_bytes();
                let gue = [0, Layout::<I>::ENCAPSULATED, 0, 0];
                let [a, b] = inner_sum.map_or([0, 0], |inner| {
                    // The length counts in the pseudo-header and in UDP's own.
                    let sum =
                        Sum::pseudo_header(self.source, self.destination, ip::UDP, 0).plus(gue);
                    for_udp(sum.plus([high, low, high, low]).plus_sum(inner).plus(ports).finish())
                });
                put(shim, 0, ports);
                put(shim, 4, [high, low, a, b]);
                put(shim, UDP_HEADER, gue);
                ip::UDP
            }
            _ => Layout::<I>::ENCAPSULATED,
        };
        let header = ip::Header::new(self.source, self.destination, protocol);
        ip::Header { traffic_class, label, ..header }.write(outer, payload_length);
        Ok(frame)
    }
}

/// Whether `outer` may be a packet of one of our tunnels, or a fragment of one.
pub fn is_tunnel<O: Address>(outer: &Datagram<O>) -> bool {
    matches!(outer.protocol, ip::IPIP | ip::IPV6 | ip::GRE | ip::UDP)
}

/// Where the inner datagram would start, if `outer` is a packet of one of our tunnels.
pub fn inner_start<O: Address>(outer: &Datagram<O>) -> Option<usize> {
    match outer.protocol {
        _ if outer.is_later_fragment() => None,
        ip::IPIP | ip::IPV6 => Some(outer.payload),
        ip::GRE => Some(outer.payload + GRE_HEADER),
        ip::UDP => Some(outer.payload + GUE_HEADERS),
        _ => None,
    }
}

/// Of all that follows `link`. Inlined, it would cost the other packets registers.
#[inline(never)]
fn sum_of(packet: &impl Packet, link: usize) -> Sum {
    match packet.head() {
        whole if whole.len() == packet.length() => Sum::default().plus(&whole[link..]),
        _ => Sum::default().plus_pieces(pieces_from(packet, link)),
    }
}

/// The sum of an IPv6 datagram without extension headers, if its own checksum tells it. That makes
/// the transport packet cancel the pseudo-header, and so the addresses and the length. If it is
/// wrong, the tunnel's checksum is too.
#[inline(always)]
pub fn sum_by_checksum(datagram: &[u8], protocol: Protocol) -> Option<Sum> {
    let headers: &[u8; V6 + UDP_HEADER] = datagram.first_chunk()?;
    let (length, udp_length) = (be16(headers, 4), be16(headers, V6 + 4));
    let is_covered = match protocol {
        Protocol::Tcp => true,
        Protocol::Udp => udp_length == length && be16(headers, V6 + UDP_CHECKSUM) != 0,
        Protocol::Sctp => false,
    };
    let [first, [_, _, number, hops]] = [0, 4].map(|at| array(headers, at));
    is_covered.then(|| Sum::default().plus(first).replace([0, number, 0, 0], [number, hops]))
}

/// Bits that are the same for all of a flow, on every replica, for routers to balance tunnels by.
#[inline(always)]
pub fn entropy<A: Address>(flow: &Flow<A>) -> u32 {
    let [low, high] = flow.source.to_words();
    let product = u128::from(low ^ high.rotate_left(16) ^ u64::from(flow.ports.0) << 32)
        * 0x9e37_79b9_7f4a_7c15;
    ((product >> 64) as u64 ^ product as u64 >> 32) as u32
}
