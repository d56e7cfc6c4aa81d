//! The headers that all packets of a pass have, as words to compare a frame with.

use std::marker::PhantomData;

use sidelane_api::config::Protocol;

use crate::address::Address;
use crate::snapshot::Network;
use crate::wire::array;
use crate::wire::ethernet::{self, TAGGED, UNTAGGED};
use crate::wire::ip::Layout;
use crate::wire::transport::{self, Flow, Ports};

/// Where the ethertype or the VLAN tag starts.
const AFTER_MACS: usize = 12;
/// Where IPv4 has its fragment offset and protocol, and IPv6 its next header.
const PROTOCOL_WORD: usize = 6;

/// Some bits of a little-endian word, and what they must be.
#[derive(Clone, Copy)]
struct Pattern {
    bits: u64,
    mask: u64,
}

impl Pattern {
    fn new(bits: [u8; 8], mask: [u8; 8]) -> Self {
        Self { bits: u64::from_le_bytes(bits), mask: u64::from_le_bytes(mask) }
    }

    #[inline(always)]
    fn matches(self, bytes: &[u8], at: usize) -> bool {
        (u64::from_le_bytes(array(bytes, at)) ^ self.bits) & self.mask == 0
    }
}

pub struct Shape<'a, A> {
    pub network: &'a Network,
    pub protocol: Protocol,
    is_tagged: bool,
    destination: Pattern,
    /// The VLAN, the ethertype, the IP version and IPv4's header length.
    framing: Pattern,
    /// The protocol, and that it is no fragment.
    carrying: Pattern,
    /// Of the IP datagram.
    least_length: u16,
    family: PhantomData<A>,
}

impl<'a, A: Address> Shape<'a, A> {
    /// The shape of the plain packets with this frame's link and protocol.
    #[inline(always)]
    pub fn of(frame: &[u8], network: &'a Network, link: ethernet::Header) -> Option<Self> {
        let number = *frame.get(link.length() + Layout::<A>::PROTOCOL)?;
        let protocol = transport::protocol(number)?;
        let [high, low] = Layout::<A>::ETHERTYPE.to_be_bytes();
        let (version, fixed) = if A::V4 { (0x45, 0xff) } else { (0x60, 0xf0) };
        let framing = match link.tag.map(u16::to_be_bytes) {
            None => Pattern::new(
                [high, low, version, 0, 0, 0, 0, 0],
                [0xff, 0xff, fixed, 0, 0, 0, 0, 0],
            ),
            Some([a, b]) => Pattern::new(
                [0x81, 0, a, b, high, low, version, 0],
                [0xff, 0xff, 0x0f, 0xff, 0xff, 0xff, fixed, 0],
            ),
        };
        let carrying = match A::V4 {
            true => Pattern::new([0, 0, 0, number, 0, 0, 0, 0], [0x3f, 0xff, 0, 0xff, 0, 0, 0, 0]),
            false => Pattern { bits: number.into(), mask: 0xff },
        };
        Some(Self {
            network,
            protocol,
            is_tagged: link.tag.is_some(),
            destination: Pattern { bits: network.mac.0, mask: network.mac_filter },
            framing,
            carrying,
            least_length: (Layout::<A>::LEN + transport::least_length(protocol)) as u16,
            family: PhantomData,
        })
    }

    /// The length of the Ethernet header.
    #[inline(always)]
    pub fn link(&self) -> usize {
        if self.is_tagged { TAGGED } else { UNTAGGED }
    }

    /// The flow and the datagram's length, if the frame has this shape and is all in one segment.
    #[inline(always)]
    pub fn parse(&self, frame: &[u8]) -> Option<(Flow<A>, usize)> {
        let link = self.link();
        let headers = frame.get(..link + Layout::<A>::LEN + transport::UDP_HEADER)?;
        let length = Layout::<A>::total_length(&headers[link..]);
        let is_alike = self.destination.matches(headers, 0)
            && self.framing.matches(headers, AFTER_MACS)
            && self.carrying.matches(headers, link + PROTOCOL_WORD);
        let is_whole = length >= self.least_length.into() && link + length <= frame.len();
        (is_alike && is_whole).then(|| (self.flow(headers), length))
    }

    /// The flow of a frame that has this shape.
    #[inline(always)]
    pub fn flow(&self, frame: &[u8]) -> Flow<A> {
        let headers = &frame[self.link()..][..Layout::<A>::LEN + 4];
        Flow {
            source: A::read(&headers[Layout::<A>::SOURCE..]),
            destination: A::read(&headers[Layout::<A>::DESTINATION..]),
            ports: Ports::read(&headers[Layout::<A>::LEN..]),
            protocol: self.protocol,
        }
    }
}
