//! ICMP (RFC 792) and ICMPv6 (RFC 4443).

use super::address::Address;
use super::checksum::{self, Sum};
use super::ip::{self, Datagram, Layout};
use super::translate::{self, Passage};
use super::transport::Flow;
use super::{Frame, array, be16, be32, ethernet, ndp, put};

pub const HEADER: usize = 8;
const CHECKSUM: usize = 2;
/// Where a ping has its id and sequence number, and an error its MTU.
pub const REST: usize = 4;

const V4_ECHO_REPLY: u8 = 0;
const V4_UNREACHABLE: u8 = 3;
const V4_ECHO_REQUEST: u8 = 8;
const V4_TIME_EXCEEDED: u8 = 11;
const V4_PARAMETER_PROBLEM: u8 = 12;
/// Codes of [`V4_UNREACHABLE`].
const V4_NO_PORT: u8 = 3;
const V4_FRAGMENTATION_NEEDED: u8 = 4;

const V6_UNREACHABLE: u8 = 1;
const V6_TOO_BIG: u8 = 2;
const V6_TIME_EXCEEDED: u8 = 3;
const V6_PARAMETER_PROBLEM: u8 = 4;
const V6_ECHO_REQUEST: u8 = 128;
const V6_ECHO_REPLY: u8 = 129;
/// A code of [`V6_UNREACHABLE`].
const V6_NO_PORT: u8 = 4;

/// The longest datagram that every IPv4 host accepts.
const V4_LONGEST_ERROR: usize = 576;
/// As in Linux, so that a forged error can't have packets cut into crumbs.
const V4_LEAST_PATH_MTU: usize = 552;
/// Guesses for a router that names no MTU (RFC 1191, section 7).
const V4_PLATEAUS: [usize; 6] = [8166, 4352, 2002, 1492, 1006, V4_LEAST_PATH_MTU];

pub fn echo_request<A: Address>() -> u8 {
    if A::V4 { V4_ECHO_REQUEST } else { V6_ECHO_REQUEST }
}

pub fn echo_reply<A: Address>() -> u8 {
    if A::V4 { V4_ECHO_REPLY } else { V6_ECHO_REPLY }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpType {
    Ping,
    /// An error that quotes a packet, with the MTU if it says that the packet was too big.
    Error {
        mtu: Option<usize>,
    },
    Neighbor,
    Other,
}

impl IcmpType {
    /// `None` unless the datagram has a whole ICMP header, and is no fragment.
    pub fn of<A: Address>(datagram: &Datagram<A>, frame: &[u8]) -> Option<Self> {
        let message = datagram.payload_in(frame);
        let is_icmp = datagram.protocol == Layout::<A>::ICMP;
        (is_icmp && datagram.fragment.is_none() && message.len() >= HEADER)
            .then(|| Self::of_message::<A>(message))
    }

    fn of_message<A: Address>(message: &[u8]) -> Self {
        match (A::V4, message[0], message[1]) {
            (true, V4_ECHO_REQUEST, _) | (false, V6_ECHO_REQUEST, _) => Self::Ping,
            (true, V4_UNREACHABLE, V4_FRAGMENTATION_NEEDED) => {
                Self::Error { mtu: Some(be16(message, REST + 2).into()) }
            }
            (false, V6_TOO_BIG, _) => Self::Error { mtu: Some(be32(message, REST) as usize) },
            (true, V4_UNREACHABLE | V4_TIME_EXCEEDED | V4_PARAMETER_PROBLEM, _)
            | (false, V6_UNREACHABLE | V6_TIME_EXCEEDED | V6_PARAMETER_PROBLEM, _) => {
                Self::Error { mtu: None }
            }
            (false, ndp::SOLICITATION | ndp::ADVERTISEMENT, _) => Self::Neighbor,
            _ => Self::Other,
        }
    }
}

/// What to take for a path's MTU from an error that gives `mtu` and quotes `offender`, if anything.
pub fn path_mtu<A: Address>(mtu: usize, offender: &Datagram<A>) -> Option<u16> {
    let length = offender.end - offender.start;
    let mtu = match mtu {
        0 if A::V4 => V4_PLATEAUS.into_iter().find(|&plateau| plateau < length)?,
        _ if A::V4 => mtu.max(V4_LEAST_PATH_MTU),
        // RFC 8201, section 4.
        ..ip::V6_MINIMUM_MTU => return None,
        _ => mtu,
    };
    mtu.try_into().ok().filter(|_| mtu < length)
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

/// The error about a datagram, to its source.
pub fn error<A: Address>(
    link: ethernet::Header,
    sender: A,
    error: Error,
    offender: &Datagram<A>,
    bytes: &[u8],
) -> Frame {
    let (kind, mtu) = match (A::V4, error) {
        (true, Error::PortUnreachable) => ([V4_UNREACHABLE, V4_NO_PORT], 0),
        (true, Error::TimeExceeded) => ([V4_TIME_EXCEEDED, 0], 0),
        (true, Error::TooBig { mtu }) => ([V4_UNREACHABLE, V4_FRAGMENTATION_NEEDED], mtu),
        (false, Error::PortUnreachable) => ([V6_UNREACHABLE, V6_NO_PORT], 0),
        (false, Error::TimeExceeded) => ([V6_TIME_EXCEEDED, 0], 0),
        (false, Error::TooBig { mtu }) => ([V6_TOO_BIG, 0], mtu),
    };
    // RFC 1812 and RFC 4443 ask for as much of the offender as fits these sizes.
    let room =
        if A::V4 { V4_LONGEST_ERROR } else { ip::V6_MINIMUM_MTU } - Layout::<A>::LEN - HEADER;
    let quote = &bytes[offender.start..offender.end.min(bytes.len()).min(offender.start + room)];
    let header = ip::Header::new(sender, offender.source, Layout::<A>::ICMP);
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
    let (request, reply) = (message[0], echo_reply::<A>());
    message[0] = reply;
    Sum::default().replace([request, 0, 0, 0], [reply, 0, 0, 0]).patch(message, CHECKSUM);
    // The update gives 0 where a message of nothing but zeros needs all ones. Both mean the same.
    let field = checksum::for_udp(array(message, CHECKSUM));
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
