//! IPv4 (RFC 791) and IPv6 (RFC 8200).

use std::marker::PhantomData;

use super::address::Address;
use super::checksum::Sum;
use super::{Frame, append, array, be16, be32, ethernet, put};
use crate::DropReason::{self, Malformed, Truncated};

pub const ICMP: u8 = 1;
pub const IPIP: u8 = 4;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const IPV6: u8 = 41;
pub const GRE: u8 = 47;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;
/// More extension headers than any real packet has.
const MOST_EXTENSIONS: usize = 12;

pub const V4_ID: usize = 4;
pub const V4_FLAGS: usize = 6;
pub const V4_CHECKSUM: usize = 10;
pub const DONT_FRAGMENT: u16 = 0x4000;
pub const MORE_FRAGMENTS: u16 = 0x2000;
pub const FRAGMENT_OFFSET: u16 = 0x1fff;
/// The bits of which a fragment has some.
pub const FRAGMENTED: u16 = MORE_FRAGMENTS | FRAGMENT_OFFSET;
const SOURCE_ROUTES: [u8; 2] = [131, 137];

pub const DEFAULT_HOPS: u8 = 64;
/// The MTU that every IPv6 link has.
pub const V6_MINIMUM_MTU: usize = 1280;

/// The fixed header of one family. Offsets count from its start.
pub struct Layout<A>(PhantomData<A>);

impl<A: Address> Layout<A> {
    pub const LEN: usize = if A::V4 { 20 } else { 40 };
    pub const PROTOCOL: usize = if A::V4 { 9 } else { 6 };
    pub const HOPS: usize = if A::V4 { 8 } else { 7 };
    pub const SOURCE: usize = if A::V4 { 12 } else { 8 };
    pub const DESTINATION: usize = Self::SOURCE + A::LEN;
    pub const ETHERTYPE: u16 = if A::V4 { ethernet::IPV4 } else { ethernet::IPV6 };
    pub const ICMP: u8 = if A::V4 { ICMP } else { ICMPV6 };
    /// The protocol number of this family inside a tunnel.
    pub const ENCAPSULATED: u8 = if A::V4 { IPIP } else { IPV6 };

    /// The length of the datagram, headers included.
    #[inline(always)]
    pub fn total_length(header: &[u8]) -> usize {
        if A::V4 { be16(header, 2).into() } else { Self::LEN + usize::from(be16(header, 4)) }
    }

    /// The length of the header, with IPv4's options.
    #[inline(always)]
    pub fn header_length(header: &[u8]) -> usize {
        if A::V4 { usize::from(header[0] & 0xf) * 4 } else { Self::LEN }
    }

    /// The source and the destination.
    #[inline(always)]
    pub fn addresses(header: &[u8]) -> [A; 2] {
        [A::read(&header[Self::SOURCE..]), A::read(&header[Self::DESTINATION..])]
    }

    /// Whether this is IPv4, and has any of these bits among its flags and fragment offset.
    #[inline(always)]
    pub fn has_flags(header: &[u8], bits: u16) -> bool {
        A::V4 && be16(header, V4_FLAGS) & bits != 0
    }

    pub fn set_total_length(header: &mut [u8], length: usize) {
        if A::V4 {
            rewrite_v4(header, 2, length as u16);
        } else {
            put(header, 4, ((length - Self::LEN) as u16).to_be_bytes());
        }
    }

    /// DSCP and ECN.
    #[inline(always)]
    pub fn traffic_class(header: &[u8]) -> u8 {
        if A::V4 { header[1] } else { (be16(header, 0) >> 4) as u8 }
    }
}

/// Changes a 16-bit field of an IPv4 header, and its checksum with it.
pub fn rewrite_v4(header: &mut [u8], at: usize, value: u16) {
    let ([a, b], [c, d]) = (array(header, at), value.to_be_bytes());
    put(header, at, [c, d]);
    Sum::default().replace([a, b, 0, 0], [c, d, 0, 0]).patch(header, V4_CHECKSUM);
}

#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    pub id: u32,
    /// Where the id is in the frame.
    id_at: usize,
    /// The part of the whole datagram's payload that this carries, in bytes.
    pub offset: usize,
    pub length: usize,
    pub more: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Datagram<A> {
    pub start: usize,
    /// Past all options and extension headers.
    pub payload: usize,
    /// Where the header says that it ends, which may be beyond the bytes at hand.
    pub end: usize,
    pub source: A,
    pub destination: A,
    pub protocol: u8,
    pub hops: u8,
    pub fragment: Option<Fragment>,
    /// It has an unfinished source route or AH, so its addresses can't be changed.
    pub sealed: bool,
}

impl<A: Address> Datagram<A> {
    pub fn parse(frame: &[u8], start: usize) -> Result<Self, DropReason> {
        let header = frame.get(start..start + Layout::<A>::LEN).ok_or(Truncated)?;
        if header[0] >> 4 != if A::V4 { 4 } else { 6 } {
            return Err(Malformed);
        }
        let [source, destination] = Layout::addresses(header);
        let mut datagram = Self {
            start,
            payload: start + Layout::<A>::LEN,
            end: start + Layout::<A>::total_length(header),
            source,
            destination,
            protocol: header[Layout::<A>::PROTOCOL],
            hops: header[Layout::<A>::HOPS],
            fragment: None,
            sealed: false,
        };
        if A::V4 {
            datagram.read_v4(frame)?;
        }
        datagram.read_extensions(frame)?;
        Ok(datagram)
    }

    /// Moves `payload` past the next `length` bytes, and returns them.
    fn skip<'a>(&mut self, frame: &'a [u8], length: usize) -> Result<&'a [u8], DropReason> {
        self.payload += length;
        if self.payload > self.end {
            return Err(Malformed);
        }
        frame.get(self.payload - length..self.payload).ok_or(Truncated)
    }

    fn read_v4(&mut self, frame: &[u8]) -> Result<(), DropReason> {
        let header = &frame[self.start..];
        let length = Layout::<A>::header_length(header).checked_sub(20).ok_or(Malformed)?;
        // The pointer of a finished source route is past the option's end.
        let is_route = |option: &[u8]| {
            SOURCE_ROUTES.contains(&option[0])
                && option.get(2).is_some_and(|next| *next <= option[1])
        };
        self.sealed = v4_options(self.skip(frame, length)?).any(is_route);
        let flags = be16(header, V4_FLAGS);
        let (offset, more) =
            (usize::from(flags & FRAGMENT_OFFSET) * 8, flags & MORE_FRAGMENTS != 0);
        self.note_fragment(be16(header, V4_ID).into(), self.start + V4_ID, offset, more);
        Ok(())
    }

    fn read_extensions(&mut self, frame: &[u8]) -> Result<(), DropReason> {
        for _ in 0..=MOST_EXTENSIONS {
            let (kind, at) = (self.protocol, self.payload);
            let units = frame.get(at + 1).map_or(0, |&units| usize::from(units));
            let length = match kind {
                _ if self.is_later_fragment() => return Ok(()),
                AUTHENTICATION => (units + 2) * 4,
                HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS if !A::V4 => (units + 1) * 8,
                FRAGMENT if !A::V4 && self.fragment.is_none() => 8,
                _ => return Ok(()),
            };
            let header = self.skip(frame, length)?;
            self.protocol = header[0];
            self.sealed |= kind == AUTHENTICATION || (kind == ROUTING && header[3] > 0);
            if kind == FRAGMENT {
                let flags = be16(header, 2);
                self.note_fragment(be32(header, 4), at + 4, (flags & !7).into(), flags & 1 == 1);
            }
        }
        Err(Malformed)
    }

    fn note_fragment(&mut self, id: u32, id_at: usize, offset: usize, more: bool) {
        if offset > 0 || more {
            self.fragment =
                Some(Fragment { id, id_at, offset, length: self.end - self.payload, more });
        }
    }

    /// Whether this is a fragment without the transport header.
    pub fn is_later_fragment(&self) -> bool {
        self.fragment.is_some_and(|fragment| fragment.offset > 0)
    }

    /// As much of the payload as `frame` has.
    pub fn payload_in<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        &frame[self.payload..self.end.min(frame.len())]
    }

    pub fn set_fragment_id(&self, frame: &mut [u8], id: u32) {
        match self.fragment {
            Some(_) if A::V4 => rewrite_v4(&mut frame[self.start..], V4_ID, id as u16),
            Some(fragment) => put(frame, fragment.id_at, id.to_be_bytes()),
            None => {}
        }
    }
}

/// Each IPv4 option that has a length, up to the end of the list or the first broken one.
pub fn v4_options(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while let [1, after @ ..] = rest {
            rest = after;
        }
        let &[2..=u8::MAX, length @ 2..=u8::MAX, ..] = rest else { return None };
        rest.split_off(..usize::from(length))
    })
}

/// A header to be written.
pub struct Header<A> {
    pub source: A,
    pub destination: A,
    pub protocol: u8,
    pub hops: u8,
    pub traffic_class: u8,
    /// IPv4's id and flags, or IPv6's flow label.
    pub label: u32,
}

impl<A: Address> Header<A> {
    pub fn new(source: A, destination: A, protocol: u8) -> Self {
        let label = if A::V4 { DONT_FRAGMENT.into() } else { 0 };
        Self { source, destination, protocol, hops: DEFAULT_HOPS, traffic_class: 0, label }
    }

    #[inline(always)]
    pub fn write(&self, header: &mut [u8], payload_length: usize) {
        let header = &mut header[..Layout::<A>::LEN];
        if A::V4 {
            let [high, low] = ((20 + payload_length) as u16).to_be_bytes();
            let (first, second) = ([0x45, self.traffic_class, high, low], self.label.to_be_bytes());
            let sum = Sum::default().plus(first).plus(second).plus([self.hops, self.protocol]);
            let [a, b] = sum.plus(self.source.bytes()).plus(self.destination.bytes()).finish();
            put(header, 0, first);
            put(header, 4, second);
            put(header, 8, [self.hops, self.protocol, a, b]);
        } else {
            let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.label & 0xf_ffff;
            let [high, low] = (payload_length as u16).to_be_bytes();
            put(header, 0, first.to_be_bytes());
            put(header, 4, [high, low, self.protocol, self.hops]);
        }
        self.source.write(&mut header[Layout::<A>::SOURCE..]);
        self.destination.write(&mut header[Layout::<A>::DESTINATION..]);
    }

    /// A whole frame, and where in it the payload starts.
    pub fn frame(&self, link: ethernet::Header, payload: &[&[u8]]) -> (Frame, usize) {
        let mut frame = ethernet::Header { ethertype: Layout::<A>::ETHERTYPE, ..link }.frame();
        let mut header = [0; 40];
        self.write(&mut header, payload.iter().map(|part| part.len()).sum());
        append(&mut frame, &[&header[..Layout::<A>::LEN]]);
        let start = frame.len();
        append(&mut frame, payload);
        (frame, start)
    }
}
