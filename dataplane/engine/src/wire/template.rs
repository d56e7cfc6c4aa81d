//! The headers that many frames have in common, as a pattern to compare a frame with. The parser
//! finds a frame that matches to be plain and whole, so its fields are at fixed offsets.

use std::marker::PhantomData;

use sidelane_api::config::Protocol;

use super::address::Address;
use super::ethernet::{self, MacWord, TAGGED, UNTAGGED};
use super::ip::{self, Layout};
use super::transport::{self, Flow, Ports};
use super::{array, put};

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
pub enum EthernetLength {
    Untagged = UNTAGGED,
    Tagged = TAGGED,
}

#[derive(Clone, Copy)]
pub struct HeaderTemplate<A> {
    pub protocol: Protocol,
    pub link: EthernetLength,
    /// The MAC, the VLAN, the family and the protocol, without options or fragments.
    pub pattern: Pattern,
    /// Of the IP datagram.
    pub least_length: u16,
    family: PhantomData<A>,
}

impl<A: Address> HeaderTemplate<A> {
    /// For frames with this one's VLAN and protocol, to a MAC that has the bits of `mac` under
    /// `mac_mask`. The frame itself may not match.
    #[inline(always)]
    pub fn of(frame: &[u8], link: &ethernet::Header, mac: MacWord, mac_mask: u64) -> Option<Self> {
        let number = *frame.get(link.length() + Layout::<A>::PROTOCOL)?;
        let protocol = transport::protocol(number)?;
        let (start, all) = (link.length(), [0xff; 2]);
        let mut pattern = Pattern { bits: [0; START], mask: [0; START] };
        pattern.require(0, mac.0.to_le_bytes(), mac_mask.to_le_bytes());
        if let Some(tag) = link.tag {
            pattern.require(UNTAGGED - 2, ethernet::VLAN.to_be_bytes(), all);
            pattern.require(UNTAGGED, tag.to_be_bytes(), ethernet::vlan_of(!0).to_be_bytes());
        }
        pattern.require(start - 2, Layout::<A>::ETHERTYPE.to_be_bytes(), all);
        pattern.require(start + Layout::<A>::PROTOCOL, [number], [0xff]);
        if A::V4 {
            pattern.require(start, [0x45], [0xff]);
            pattern.require(start + ip::V4_FLAGS, [0, 0], ip::FRAGMENTED.to_be_bytes());
        } else {
            pattern.require(start, [0x60], [0xf0]);
        }
        Some(Self {
            protocol,
            link: if link.tag.is_some() {
                EthernetLength::Tagged
            } else {
                EthernetLength::Untagged
            },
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

    /// The flow and the datagram's length, if the frame matches and is all in one segment.
    #[inline(always)]
    pub fn parse(&self, frame: &[u8]) -> Option<(Flow<A>, usize)> {
        let link = self.link();
        let headers = frame.get(..link + Layout::<A>::LEN + transport::UDP_HEADER)?;
        let length = Layout::<A>::total_length(&headers[link..]);
        let is_whole = length >= self.least_length.into() && link + length <= frame.len();
        (self.pattern.matches(headers) && is_whole).then(|| (self.flow(headers), length))
    }

    /// The flow of a frame that matches.
    #[inline(always)]
    pub fn flow(&self, frame: &[u8]) -> Flow<A> {
        let headers = &frame[self.link()..][..Layout::<A>::LEN + 4];
        let [source, destination] = Layout::addresses(headers);
        let ports = Ports::read(&headers[Layout::<A>::LEN..]);
        Flow { source, destination, ports, protocol: self.protocol }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use etherparse::{PacketBuilder, VlanId};

    use super::*;
    use crate::wire::ip::Datagram;

    /// Changes each bit of the frame's headers in turn, and cuts it at each length.
    fn agrees_with_the_parser<A: Address>(frame: &[u8], protocol: Protocol) {
        let first = ethernet::Header::parse(frame).unwrap();
        let template =
            HeaderTemplate::<A>::of(frame, &first, first.destination.into(), MacWord::BITS)
                .unwrap();
        let parse = |frame: &[u8]| {
            let like =
                |it: &ethernet::Header| (it.destination, it.length(), it.vlan(), it.ethertype);
            let link = ethernet::Header::parse(frame).ok().filter(|it| like(it) == like(&first))?;
            let datagram = Datagram::<A>::parse(frame, link.length()).ok()?;
            let flow = Flow::of_packet(&datagram, frame).filter(|it| it.protocol == protocol)?;
            let is_plain = datagram.payload == datagram.start + Layout::<A>::LEN
                && datagram.fragment.is_none();
            (is_plain && datagram.end <= frame.len())
                .then_some((flow, datagram.end - datagram.start))
        };
        assert!(template.parse(frame).is_some());
        for bit in 0..8 * frame.len() {
            let mut changed = frame.to_vec();
            changed[bit / 8] ^= 1 << (bit % 8);
            for frame in [&changed, &frame[..bit / 8]] {
                assert_eq!(template.parse(frame), parse(frame), "{frame:02x?}");
            }
        }
    }

    #[test]
    fn a_template_reads_what_the_parser_does() {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        let link = || PacketBuilder::ethernet2([2; 6], [4; 6]);
        link().ipv4([1; 4], [2; 4], 64).tcp(1, 2, 3, 4).write(&mut v4, &[0; 8]).unwrap();
        let tagged = link().single_vlan(VlanId::try_new(7).unwrap());
        tagged.ipv6([1; 16], [2; 16], 64).udp(1, 2).write(&mut v6, &[0; 8]).unwrap();
        agrees_with_the_parser::<Ipv4Addr>(&v4, Protocol::Tcp);
        agrees_with_the_parser::<Ipv6Addr>(&v6, Protocol::Udp);
    }
}
