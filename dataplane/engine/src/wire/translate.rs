//! Rewrites addresses and ports in place, with incremental checksums.

use sidelane_api::config::Protocol;

use super::address::Address;
use super::checksum::{Sum, for_udp};
use super::ip::{Layout, V4_CHECKSUM};
use super::transport::{Flow, Ports, UDP_CHECKSUM};
use super::{array, put, sctp, tcp};

/// Whether a header is of a packet that passes through, or of one that an ICMP error quotes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passage {
    /// Its TTL, which must be above 1, is decremented.
    Routed,
    Quoted,
}

/// Rewrites an IP header, and returns the change in the pseudo-header's sum.
#[inline(always)]
pub fn addresses<A: Address>(
    header: &mut [u8],
    source: A,
    destination: A,
    passage: Passage,
) -> Sum {
    let header = &mut header[..Layout::<A>::LEN];
    let old = Layout::addresses(header);
    let change = Sum::default().replace_addresses(old, [source, destination]);
    source.write(&mut header[Layout::<A>::SOURCE..]);
    destination.write(&mut header[Layout::<A>::DESTINATION..]);
    let hops = u8::from(passage == Passage::Routed);
    header[Layout::<A>::HOPS] -= hops;
    if A::V4 {
        change.replace([hops, 0, 0, 0], []).patch(header, V4_CHECKSUM);
    }
    change
}

/// Decrements the TTL, which must be above 1, of a packet whose addresses stay.
#[inline(always)]
pub fn pass_hop<A: Address>(header: &mut [u8]) {
    let header = &mut header[..Layout::<A>::LEN];
    header[Layout::<A>::HOPS] -= 1;
    if A::V4 {
        // The TTL is the low byte of a little-endian word, so the checksum grows by one. It is never
        // all ones.
        let sum = u16::from_le_bytes(array(header, V4_CHECKSUM));
        put(header, V4_CHECKSUM, sum.wrapping_add(1 + u16::from(sum >= 0xfffe)).to_le_bytes());
    }
}

/// Rewrites the ports of a transport header, and its checksum if `header` reaches that far.
/// `length` is that of the whole, unfragmented transport packet.
#[inline(always)]
pub fn ports(header: &mut [u8], protocol: Protocol, new: Ports, pseudo_header: Sum, length: usize) {
    let old = Ports::read(header);
    put(header, 0, new.bytes());
    let change = pseudo_header.replace(old.bytes(), new.bytes());
    match protocol {
        Protocol::Tcp if header.len() >= tcp::CHECKSUM + 2 => change.patch(header, tcp::CHECKSUM),
        Protocol::Udp if header.len() >= UDP_CHECKSUM + 2 => {
            let field = array(header, UDP_CHECKSUM);
            if field != [0, 0] {
                put(header, UDP_CHECKSUM, for_udp(change.applied_to(field)));
            }
        }
        Protocol::Sctp => sctp::patch_checksum(header, old, new, length),
        _ => {}
    }
}

/// Makes a datagram, whose transport header is `payload` bytes in, one of the flow `to`.
#[inline(always)]
pub fn flow<A: Address>(
    datagram: &mut [u8],
    payload: usize,
    to: &Flow<A>,
    passage: Passage,
    length: usize,
) {
    let pseudo_header = addresses(datagram, to.source, to.destination, passage);
    ports(&mut datagram[payload..], to.protocol, to.ports, pseudo_header, length);
}
