//! The routing netlink messages that stand for items. Pure.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope, CacheInfo,
};
use netlink_packet_route::link::{
    InfoData, InfoGre, InfoGre6, InfoIpTunnel, InfoKind, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::rule::{
    RuleAction, RuleAttribute, RuleFlags, RuleMessage, RulePortRange,
};
use netlink_packet_route::{AddressFamily, IpProtocol};
use sidelane_api::config::{PortRange, Protocol};

use super::LAST_ROUTED_PORT;
use super::filter::DIRECT;
use super::item::{Source, TunnelKind};

/// Marks our routes and rules, as `proto 83`.
pub const OURS: RouteProtocol = RouteProtocol::Other(83);
/// Before the main table's rule, and those that CNI plugins put just ahead of it.
const RULE_PRIORITY: u32 = 20_000;
/// After the rules of the main and the default table.
const LAST_PRIORITY: u32 = 40_000;
/// Lets an IPv6 rule match by the source that its table would lead to.
const FIB_RULE_FIND_SADDR: u32 = 0x1_0000;
/// As in `ip route ... mtu lock`, which clears the don't-fragment flag.
const LOCK_MTU: u32 = 1 << 2;
const IPV6_MINIMUM_MTU: u32 = 1280;

pub fn family(ipv6: bool) -> AddressFamily {
    if ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet }
}

pub fn link(name: &str) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.into()));
    message
}

pub fn link_infos(link: &LinkMessage) -> impl Iterator<Item = &LinkInfo> {
    link.attributes.iter().flat_map(|attribute| match attribute {
        LinkAttribute::LinkInfo(infos) => infos.as_slice(),
        _ => &[],
    })
}

pub fn tunnel(name: &str, kind: TunnelKind, local: IpAddr) -> LinkMessage {
    let plain = InfoData::IpTunnel(vec![InfoIpTunnel::Local(local)]);
    let (kind, data) = match (kind, local) {
        (TunnelKind::Ipip, _) => (InfoKind::IpIp, plain),
        (TunnelKind::Sit, _) => (InfoKind::SitTun, plain),
        (TunnelKind::Ip6tnl, _) => (InfoKind::Ip6Tnl, plain),
        (TunnelKind::Gre, IpAddr::V4(local)) => {
            (InfoKind::GreTun, InfoData::GreTun(vec![InfoGre::Local(local)]))
        }
        (TunnelKind::Gre, IpAddr::V6(local)) => {
            (InfoKind::GreTun6, InfoData::GreTun6(vec![InfoGre6::Local(local)]))
        }
    };
    let mut message = link(name);
    message.header.flags = LinkFlags::Up;
    message.header.change_mask = LinkFlags::Up;
    message
        .attributes
        .push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)]));
    message
}

/// An address that the kernel accepts packets for, but never picks as a source by itself.
pub fn address(index: u32, address: IpAddr) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(address.is_ipv6());
    message.header.prefix_len = IpNet::from(address).prefix_len();
    message.header.index = index;
    message.attributes = vec![AddressAttribute::Local(address), AddressAttribute::Address(address)];
    if address.is_ipv4() {
        message.header.scope = AddressScope::Host;
    } else {
        let mut deprecated = CacheInfo::default();
        deprecated.ifa_valid = u32::MAX;
        message.header.flags = AddressHeaderFlags::Nodad;
        message.attributes.push(AddressAttribute::CacheInfo(deprecated));
    }
    message
}

pub fn route(
    table: u32,
    to: IpNet,
    via: Option<IpAddr>,
    fragments: bool,
    index: u32,
) -> RouteMessage {
    let mut message = bare_route(table, to, RouteType::Unicast);
    message.attributes.push(RouteAttribute::Oif(index));
    if fragments {
        let metric = match to {
            IpNet::V4(_) => RouteMetric::Lock(LOCK_MTU),
            IpNet::V6(_) => RouteMetric::Mtu(IPV6_MINIMUM_MTU),
        };
        message.attributes.push(RouteAttribute::Metrics(vec![metric]));
    }
    match via {
        Some(via) => {
            message.header.flags = RouteFlags::Onlink;
            message.attributes.push(RouteAttribute::Gateway(via.into()));
        }
        None => message.header.scope = RouteScope::Link,
    }
    message
}

pub fn egress_route(
    table: u32,
    to: IpNet,
    via: IpAddr,
    source: IpAddr,
    index: u32,
) -> RouteMessage {
    let mut message = route(table, to, Some(via), false, index);
    message.attributes.push(RouteAttribute::PrefSource(source.into()));
    message
}

pub fn throw(table: u32, to: IpNet) -> RouteMessage {
    bare_route(table, to, RouteType::Throw)
}

fn bare_route(table: u32, to: IpNet, kind: RouteType) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(to.addr().is_ipv6());
    message.header.destination_prefix_length = to.prefix_len();
    message.header.protocol = OURS;
    message.header.kind = kind;
    message.attributes =
        vec![RouteAttribute::Table(table), RouteAttribute::Destination(to.addr().into())];
    message
}

pub fn rule(
    from: Source,
    protocol: Option<Protocol>,
    port: Option<PortRange>,
    table: u32,
) -> RuleMessage {
    let mut message = RuleMessage::default();
    let source = match from {
        Source::Address(address) => address,
        Source::Unbound(IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
        Source::Unbound(address) => {
            message.header.flags = RuleFlags::from_bits_retain(FIB_RULE_FIND_SADDR);
            address
        }
    };
    message.header.family = family(source.is_ipv6());
    message.header.src_len = IpNet::from(source).prefix_len();
    message.header.action = RuleAction::ToTable;
    // The narrower rule goes first. Over IPv6, one for unbound sockets takes bound ones too.
    let priority = match (protocol, from) {
        (Some(_), _) => RULE_PRIORITY - 1,
        (None, Source::Address(_)) => RULE_PRIORITY,
        (None, Source::Unbound(_)) => RULE_PRIORITY + 1,
    };
    message.attributes = vec![
        RuleAttribute::Priority(priority),
        RuleAttribute::Source(source),
        RuleAttribute::Table(table),
        RuleAttribute::Protocol(OURS),
    ];
    if let Some(protocol) = protocol {
        message.attributes.push(RuleAttribute::IpProtocol(match protocol {
            Protocol::Tcp => IpProtocol::Tcp,
            Protocol::Udp => IpProtocol::Udp,
            Protocol::Sctp => IpProtocol::Sctp,
        }));
    }
    message.attributes.extend(port.map(source_ports));
    message
}

pub fn egress_rule(from: IpAddr, table: u32) -> RuleMessage {
    let mut message = rule(Source::Address(from), None, None, table);
    message.attributes[0] = RuleAttribute::Priority(RULE_PRIORITY - 1);
    message
}

pub fn sctp_bar(from: IpAddr, to: IpNet) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family(from.is_ipv6());
    message.header.src_len = IpNet::from(from).prefix_len();
    message.header.dst_len = to.prefix_len();
    message.header.action = RuleAction::Unreachable;
    message.attributes = vec![
        // Ahead of both kinds of rule that lead to a table.
        RuleAttribute::Priority(RULE_PRIORITY - 2),
        RuleAttribute::Source(from),
        RuleAttribute::Destination(to.addr()),
        RuleAttribute::IpProtocol(IpProtocol::Sctp),
        RuleAttribute::Protocol(OURS),
    ];
    message
}

pub fn direct_rule(from: IpAddr, table: u32) -> RuleMessage {
    let mut message = rule(Source::Address(from), None, None, table);
    message.attributes[0] = RuleAttribute::Priority(RULE_PRIORITY - 2);
    message.attributes.extend([RuleAttribute::FwMark(DIRECT), RuleAttribute::FwMask(DIRECT)]);
    message
}

pub fn last_resort(ipv6: bool, port: PortRange, table: u32) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family(ipv6);
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Priority(LAST_PRIORITY),
        RuleAttribute::Table(table),
        RuleAttribute::Protocol(OURS),
        RuleAttribute::IpProtocol(IpProtocol::Udp),
        source_ports(port),
    ];
    message
}

fn source_ports(ports: PortRange) -> RuleAttribute {
    let (start, end) = (ports.first, ports.last.min(LAST_ROUTED_PORT));
    RuleAttribute::SourcePortRange(RulePortRange { start, end })
}

pub fn neighbor(index: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family(address.is_ipv6());
    message.header.ifindex = index;
    message.attributes.push(NeighbourAttribute::Destination(address.into()));
    message
}
