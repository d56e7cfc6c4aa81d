//! The probes of health checks, and their answers. Each carries a token that comes back.

use std::ops::RangeInclusive;

use sidelane_api::config::Protocol;

use super::address::Address;
use super::transport::Flow;
use super::{Frame, be32, ethernet, icmp, ip, sctp, tcp};

/// NAT hands out none of these, so an answer is never taken for a reply to a client.
pub const SOURCE_PORTS: RangeInclusive<u16> = 768..=1023;
const PING_DATA: &[u8; 8] = b"sidelane";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeReply {
    pub token: u32,
    /// False for a RST or an ABORT.
    pub is_open: bool,
}

/// The token takes the place of the id and the sequence number.
pub fn ping<A: Address>(link: ethernet::Header, header: ip::Header<A>, token: u32) -> Frame {
    let start = [icmp::echo_request::<A>(), 0, 0, 0];
    icmp::frame(link, header, &[&start, &token.to_be_bytes(), PING_DATA])
}

impl ProbeReply {
    pub fn to_ping<A: Address>(message: &[u8]) -> Option<Self> {
        let is_ours =
            message.get(icmp::HEADER..) == Some(PING_DATA) && message[0] == icmp::echo_reply::<A>();
        is_ours.then(|| Self { token: be32(message, icmp::REST), is_open: true })
    }

    /// Reads a packet that has its protocol's least length.
    pub fn to_opening<A>(flow: &Flow<A>, header: &[u8]) -> Option<Self> {
        if !SOURCE_PORTS.contains(&flow.ports.destination()) {
            return None;
        }
        let (token, is_open) = match flow.protocol {
            Protocol::Tcp => tcp::answer_to_syn(header)?,
            Protocol::Sctp => match sctp::Summary::of(header) {
                sctp::Summary { tag, chunk: sctp::Chunk::InitAck(_) } => (tag, true),
                sctp::Summary { tag, chunk: sctp::Chunk::Close { reflected: false, .. } } => {
                    (tag, false)
                }
                _ => return None,
            },
            Protocol::Udp => return None,
        };
        Some(Self { token, is_open })
    }
}
