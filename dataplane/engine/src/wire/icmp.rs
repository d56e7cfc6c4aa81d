//! ICMP (RFC 792) and ICMPv6 (RFC 4443).

use super::checksum::Sum;
use super::ip::{self, Datagram, Layout};
use super::translate::{self, Passage};
use super::transport::Flow;
use super::{Frame, array, be16, be32, ethernet, put};
use crate::address::Address;

pub const HEADER: usize = 8;
const CHECKSUM: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ping,
    /// An error that quotes a packet, with the MTU if it says that the packet was too big.
    Error {
        mtu: Option<usize>,
    },
    Neighbor,
    Other,
}

impl Kind {
    pub fn of<A: Address>(message: &[u8]) -> Self {
        match (A::V4, message[0], message[1]) {
            (true, 8, _) | (false, 128, _) => Self::Ping,
            (true, 3, 4) => Self::Error { mtu: Some(be16(message, 6).into()) },
            (false, 2, _) => Self::Error { mtu: Some(be32(message, 4) as usize) },
            (true, 3 | 11 | 12, _) | (false, 1 | 3 | 4, _) => Self::Error { mtu: None },
            (false, super::ndp::SOLICITATION | super::ndp::ADVERTISEMENT, _) => Self::Neighbor,
            _ => Self::Other,
        }
    }
}

/// An error that the balancer sends.
#[derive(Clone, Copy, Debug)]
pub enum Error {
    PortUnreachable,
    TimeExceeded,
    TooBig { mtu: usize },
}

/// A frame with one ICMP message, whose checksum this fills in.
pub fn frame<A: Address>(
    link: ethernet::Header,
    header: ip::Header<A>,
    message: &[&[u8]],
) -> Frame {
    let (mut frame, start) = header.frame(link, message);
    let message = &mut frame[start..];
    let sum = pseudo_header(header.source, header.destination, message.len()).plus(&*message);
    put(message, CHECKSUM, sum.finish());
    frame
}

pub fn pseudo_header<A: Address>(source: A, destination: A, length: usize) -> Sum {
    if A::V4 { Sum::default() } else { Sum::pseudo_header(source, destination, ip::ICMPV6, length) }
}

/// The error about a datagram, from its destination to its source.
pub fn error<A: Address>(
    link: ethernet::Header,
    error: Error,
    offender: &Datagram<A>,
    bytes: &[u8],
) -> Frame {
    let (kind, mtu) = match (A::V4, error) {
        (true, Error::PortUnreachable) => ([3, 3], 0),
        (true, Error::TimeExceeded) => ([11, 0], 0),
        (true, Error::TooBig { mtu }) => ([3, 4], mtu),
        (false, Error::PortUnreachable) => ([1, 4], 0),
        (false, Error::TimeExceeded) => ([3, 0], 0),
        (false, Error::TooBig { mtu }) => ([2, 0], mtu),
    };
    // RFC 1812 and RFC 4443 ask for as much of the offender as fits these sizes.
    let room = if A::V4 { 576 } else { ip::V6_MINIMUM_MTU } - Layout::<A>::LEN - HEADER;
    let quote = &bytes[offender.start..offender.end.min(bytes.len()).min(offender.start + room)];
    let header = ip::Header::new(offender.destination, offender.source, Layout::<A>::ICMP);
    frame(link, header, &[&kind, &[0, 0], &(mtu as u32).to_be_bytes(), quote])
}

/// Turns a ping into its answer, in place.
pub fn answer_ping<A: Address>(frame: &mut [u8], ping: &Datagram<A>) {
    let header = &mut frame[ping.start..];
    translate::addresses(header, ping.destination, ping.source, Passage::Quoted);
    if A::V4 {
        ip::rewrite_v4(header, Layout::<A>::HOPS, u16::from_be_bytes([ip::DEFAULT_HOPS, ip::ICMP]));
    } else {
        header[Layout::<A>::HOPS] = ip::DEFAULT_HOPS;
    }
    let message = &mut frame[ping.payload..];
    let (request, reply) = (message[0], if A::V4 { 0 } else { 129 });
    message[0] = reply;
    Sum::default().replace([request, 0, 0, 0], [reply, 0, 0, 0]).patch(message, CHECKSUM);
    // The update gives 0 where a message of nothing but zeros needs all ones. Both mean the same.
    let field = super::checksum::for_udp(array(message, CHECKSUM));
    put(message, CHECKSUM, field);
}

/// Rewrites an error so that it quotes `flow`, goes to that flow's source and comes from `sender`.
pub fn translate_error<A: Address>(
    frame: &mut [u8],
    error: &Datagram<A>,
    quoted: &Datagram<A>,
    flow: &Flow<A>,
    sender: A,
) {
    let end = error.end.min(frame.len()).min(quoted.end);
    let quote = &mut frame[quoted.start..end];
    let before = Sum::default().plus(&*quote);
    translate::flow(
        quote,
        quoted.payload - quoted.start,
        flow,
        Passage::Quoted,
        quoted.end - quoted.payload,
    );
    let after = Sum::default().plus(&*quote);
    let pseudo_header =
        translate::addresses(&mut frame[error.start..], sender, flow.source, Passage::Routed);
    let change = if A::V4 { Sum::default() } else { pseudo_header };
    change.replace_sum(before, after).patch(frame, error.payload + CHECKSUM);
}
