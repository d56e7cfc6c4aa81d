//! The headers that all packets of a pass have, as a pattern to compare a frame with.

use std::marker::PhantomData;

use sidelane_api::config::Protocol;

use crate::snapshot::Network;
use crate::wire::address::Address;
use crate::wire::ethernet::{self, TAGGED, UNTAGGED};
use crate::wire::ip::{self, Layout};
use crate::wire::transport::{self, Flow, Ports};
use crate::wire::{array, put};

/// The first bytes of a frame, which reach past the IP protocol.
const START: usize = 32;

/// Some bits of a frame's start, and what they must be. The compiler makes the comparison two
/// vector operations wide, which leaves the general registers to the rest of the loop.
#[derive(Clone, Copy)]
#[repr(align(16))]
pub struct Pattern {
    pub bits: [u8; START],
    pub mask: [u8; START],
}

impl Pattern {
    fn require<const N: usize>(&mut self, at: usize, bits: [u8; N], mask: [u8; N]) {
        put(&mut self.bits, at, bits);
        put(&mut self.mask, at, mask);
    }

    #[inline(always)]
    fn matches(&self, frame: &[u8]) -> bool {
        let start: [u8; START] = array(frame, 0);
        let mut wrong = 0;
        for ((byte, bits), mask) in start.into_iter().zip(self.bits).zip(self.mask) {
            wrong |= (byte ^ bits) & mask;
        }
        wrong == 0
    }
}

/// The length of an Ethernet header. The compiler knows an enum's range, and so checks fewer bounds.
#[derive(Clone, Copy)]
#[repr(usize)]
pub enum Link {
    Untagged = UNTAGGED,
    Tagged = TAGGED,
}

#[derive(Clone, Copy)]
pub struct Shape<'a, A> {
    pub network: &'a Network,
    pub protocol: Protocol,
    pub link: Link,
    /// Our MAC, the VLAN, the family and the protocol, without options or fragments.
    pub pattern: Pattern,
    /// Of the IP datagram.
    pub least_length: u16,
    family: PhantomData<A>,
}

impl<'a, A: Address> Shape<'a, A> {
    /// The shape of the plain packets with this frame's link and protocol.
    #[inline(always)]
    pub fn of(frame: &[u8], network: &'a Network, link: ethernet::Header) -> Option<Self> {
        let number = *frame.get(link.length() + Layout::<A>::PROTOCOL)?;
        let protocol = transport::protocol(number)?;
        let (start, all) = (link.length(), [0xff; 2]);
        let mut pattern = Pattern { bits: [0; START], mask: [0; START] };
        pattern.require(0, network.mac.0.to_le_bytes(), network.mac_filter.to_le_bytes());
        if let Some(tag) = link.tag {
            pattern.require(UNTAGGED - 2, ethernet::VLAN.to_be_bytes(), all);
            pattern.require(UNTAGGED, tag.to_be_bytes(), ethernet::vlan_of(!0).to_be_bytes());
        }
        pattern.require(start - 2, Layout::<A>::ETHERTYPE.to_be_bytes(), all);
        pattern.require(start + Layout::<A>::PROTOCOL, [number], [0xff]);
        if A::V4 {
            pattern.require(start, [0x45], [0xff]);
            pattern.require(
                start + ip::V4_FLAGS,
                [0, 0],
                (ip::MORE_FRAGMENTS | ip::FRAGMENT_OFFSET).to_be_bytes(),
            );
        } else {
            pattern.require(start, [0x60], [0xf0]);
        }
        Some(Self {
            network,
            protocol,
            link: if link.tag.is_some() { Link::Tagged } else { Link::Untagged },
            pattern,
            least_length: (Layout::<A>::LEN + transport::least_length(protocol)) as u16,
            family: PhantomData,
        })
    }

    /// The length of the Ethernet header.
    #[inline(always)]
    pub fn link(&self) -> usize {
        self.link as usize
    }

    /// Whether the headers reach into a frame's second cache line.
    #[inline(always)]
    pub fn spans_two_lines(&self) -> bool {
        !A::V4 && self.link() + usize::from(self.least_length) > 64
    }

    /// The flow and the datagram's length, if the frame has this shape and is all in one segment.
    #[inline(always)]
    pub fn parse(&self, frame: &[u8]) -> Option<(Flow<A>, usize)> {
        let link = self.link();
        let headers = frame.get(..link + Layout::<A>::LEN + transport::UDP_HEADER)?;
        let length = Layout::<A>::total_length(&headers[link..]);
        let is_whole = length >= self.least_length.into() && link + length <= frame.len();
        (self.pattern.matches(headers) && is_whole).then(|| (self.flow(headers), length))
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
