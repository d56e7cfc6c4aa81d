//! Neighbour solicitations and advertisements (RFC 4861).

use std::net::Ipv6Addr;

use sidelane_api::config::Mac;

use super::address::Address;
use super::ip::{self, Datagram};
use super::{Frame, array, ethernet, icmp, put};
use crate::DropReason::{self, Malformed};

pub const SOLICITATION: u8 = 135;
pub const ADVERTISEMENT: u8 = 136;
const FLAGS: usize = 4;
const TARGET: usize = 8;
const OPTIONS: usize = 24;
/// Proves that no router has forwarded the message.
const HOPS: u8 = 255;

const ROUTER: u8 = 0x80;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The prefix of the groups to which solicitations go.
const SOLICITED_NODES: [u8; 13] = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff];

pub struct Message {
    pub is_solicitation: bool,
    pub target: Ipv6Addr,
    /// The source's MAC in a solicitation, the target's in an advertisement.
    pub mac: Option<Mac>,
    /// The flags of an advertisement.
    pub is_solicited: bool,
    pub overrides: bool,
}

impl Message {
    pub fn parse(datagram: &Datagram<Ipv6Addr>, frame: &[u8]) -> Result<Self, DropReason> {
        let message = datagram.payload_in(frame);
        let mut options = message.get(OPTIONS..).ok_or(DropReason::Truncated)?;
        let sum =
            icmp::pseudo_header(datagram.source, datagram.destination, message.len()).plus(message);
        if datagram.hops != HOPS || message[1] != 0 || !sum.is_valid() {
            return Err(Malformed);
        }
        let is_solicitation = message[0] == SOLICITATION;
        let wanted = if is_solicitation { SOURCE_MAC_OPTION } else { TARGET_MAC_OPTION };
        let mut mac = None;
        while let [kind, units, ..] = *options {
            let option = options
                .split_off(..usize::from(units) * 8)
                .filter(|_| units > 0)
                .ok_or(Malformed)?;
            if kind == wanted {
                mac = Some(Mac(array(option, 2)));
            }
        }
        let (target, flags) = (Ipv6Addr::read(&message[TARGET..]), message[FLAGS]);
        let (is_solicited, overrides) = (flags & SOLICITED != 0, flags & OVERRIDE != 0);
        // Sections 7.1.1 and 7.1.2.
        let is_valid = match is_solicitation {
            true if datagram.source.is_unspecified() => {
                mac.is_none() && datagram.destination.octets().starts_with(&SOLICITED_NODES)
            }
            true => true,
            false => !(is_solicited && datagram.destination.is_multicast()),
        };
        if !is_valid || target.is_multicast() {
            return Err(Malformed);
        }
        Ok(Self { is_solicitation, target, mac, is_solicited, overrides })
    }
}

/// The link-local address that follows from a MAC (RFC 4291, appendix A).
pub fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Ipv6Addr {
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

/// Asks for `target`: by multicast if the link's destination is the broadcast address.
pub fn solicitation(link: ethernet::Header, source: Ipv6Addr, target: Ipv6Addr) -> Frame {
    let mut group = target.octets();
    put(&mut group, 0, SOLICITED_NODES);
    let destination = if link.destination == Mac::BROADCAST { group.into() } else { target };
    frame(link, source, destination, [SOLICITATION, 0, SOURCE_MAC_OPTION], target)
}

/// Tells `asker`, or else all nodes, that `target` is here. A host stops using a gateway that
/// advertises itself without `is_router`.
pub fn advertisement(
    link: ethernet::Header,
    target: Ipv6Addr,
    asker: Option<Ipv6Addr>,
    is_router: bool,
) -> Frame {
    let flags =
        OVERRIDE | if asker.is_some() { SOLICITED } else { 0 } | if is_router { ROUTER } else { 0 };
    frame(
        link,
        target,
        asker.unwrap_or(ALL_NODES),
        [ADVERTISEMENT, flags, TARGET_MAC_OPTION],
        target,
    )
}

fn frame(
    mut link: ethernet::Header,
    source: Ipv6Addr,
    destination: Ipv6Addr,
    [kind, flags, option]: [u8; 3],
    target: Ipv6Addr,
) -> Frame {
    if let [0xff, .., a, b, c, d] = destination.octets() {
        link.destination = Mac([0x33, 0x33, a, b, c, d]);
    }
    let header = ip::Header { hops: HOPS, ..ip::Header::new(source, destination, ip::ICMPV6) };
    let start = [kind, 0, 0, 0, flags, 0, 0, 0];
    icmp::frame(link, header, &[&start, &target.octets(), &[option, 1], &link.source.0])
}
