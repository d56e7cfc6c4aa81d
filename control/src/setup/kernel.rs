//! Adds and removes items, and reads interfaces.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fs, io};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope, CacheInfo,
};
use netlink_packet_route::link::{
    InfoData, InfoGre, InfoGre6, InfoIpTunnel, InfoKind, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteProtocol, RouteScope,
    RouteType,
};
use netlink_packet_route::rule::{
    RuleAction, RuleAttribute, RuleFlags, RuleMessage, RulePortRange,
};
use netlink_packet_route::{AddressFamily, IpProtocol, RouteNetlinkMessage as Message};
use rustix::io::Errno;
use sidelane_api::config::{Protocol, Route};

use super::item::{Item, MAIN_TABLE, Source, TunnelKind};
use super::netlink::{self, FOU_CMD_ADD, FOU_CMD_DEL, Netlink};
use super::plan::Interface;
use crate::model::is_routable;

/// Marks our routes and rules, as `proto 83`.
const OURS: RouteProtocol = RouteProtocol::Other(83);
/// Before the main table's rule, and those that CNI plugins put just ahead of it.
const RULE_PRIORITY: u32 = 20_000;
/// Lets an IPv6 rule match by the source that its table would lead to.
const FIB_RULE_FIND_SADDR: u32 = 0x1_0000;

/// As in `ip route ... mtu lock`, which clears the don't-fragment flag.
const LOCK_MTU: u32 = 1 << 2;

pub struct Kernel {
    netlink: Netlink,
    indexes: HashMap<String, u32>,
}

impl Kernel {
    pub fn open() -> io::Result<Self> {
        let netlink = Netlink::open(netlink_sys::protocols::NETLINK_ROUTE)?;
        Ok(Self { netlink, indexes: HashMap::new() })
    }

    pub fn describe(&mut self, name: &str) -> io::Result<Option<Interface>> {
        let index = match self.index(name) {
            Err(error) if is_any(&error, &[Errno::NODEV]) => return Ok(None),
            index => index?,
        };
        let addresses =
            self.netlink.request(Message::GetAddress(Default::default()), NLM_F_DUMP)?;
        let routes = self.netlink.request(Message::GetRoute(Default::default()), NLM_F_DUMP)?;
        Ok(Some(Interface {
            addresses: addresses.iter().filter_map(|it| read_address(it, index)).collect(),
            routes: routes.iter().filter_map(|it| read_route(it, index)).collect(),
        }))
    }

    /// Returns whether it was missing.
    pub fn add(&mut self, item: &Item) -> io::Result<bool> {
        let added = match item {
            Item::Sysctl { value, .. } if former_value(item) >= Some(*value) => return Ok(false),
            Item::Sysctl { path, value } => write_sysctl(path, *value),
            Item::GuePort { port, ipv6 } => {
                netlink::gue_port(FOU_CMD_ADD, *port, family(*ipv6).into())
            }
            Item::Tunnel { name, kind, local } => {
                self.create(Message::NewLink(tunnel(name, *kind, *local)))
            }
            Item::Address { interface, address: ip } => {
                let index = self.index(interface)?;
                self.create(Message::NewAddress(address(index, *ip)))
            }
            Item::Route { table, to, via, interface, fragments } => {
                let index = self.index(interface)?;
                self.create(Message::NewRoute(route(*table, *to, *via, *fragments, index)))
            }
            Item::Rule { from, protocol, port, table } => {
                self.create(Message::NewRule(rule(*from, *protocol, *port, *table)))
            }
            Item::SctpBar { from, to } => self.create(Message::NewRule(sctp_bar(*from, *to))),
        };
        match added {
            Err(error) if is_any(&error, &[Errno::EXIST, Errno::ALREADY, Errno::ADDRINUSE]) => {
                Ok(false)
            }
            added => added.map(|()| true),
        }
    }

    pub fn remove(&mut self, item: &Item, former: Option<u8>) -> io::Result<()> {
        const GONE: [Errno; 4] = [Errno::NODEV, Errno::NOENT, Errno::SRCH, Errno::ADDRNOTAVAIL];
        match self.remove_existing(item, former) {
            Err(error) if is_any(&error, &GONE) => Ok(()),
            // This is how the kernel says that a GUE port is not open.
            Err(error)
                if is_any(&error, &[Errno::INVAL]) && matches!(item, Item::GuePort { .. }) =>
            {
                Ok(())
            }
            removed => removed,
        }
    }

    /// Removes an address that somebody else has added.
    pub fn remove_address(&mut self, interface: &str, own: IpNet) -> io::Result<()> {
        let mut message = address(self.index(interface)?, own.addr());
        message.header.prefix_len = own.prefix_len();
        match self.netlink.request(Message::DelAddress(message), 0) {
            // It has gone with the first address of its subnet.
            Err(error) if is_any(&error, &[Errno::ADDRNOTAVAIL]) => Ok(()),
            removed => removed.map(drop),
        }
    }

    fn remove_existing(&mut self, item: &Item, former: Option<u8>) -> io::Result<()> {
        let message = match item {
            // A value that somebody has changed since is theirs.
            Item::Sysctl { value, .. } if former_value(item) != Some(*value) => return Ok(()),
            Item::Sysctl { path, .. } => return former.map_or(Ok(()), |it| write_sysctl(path, it)),
            Item::GuePort { port, ipv6 } => {
                return netlink::gue_port(FOU_CMD_DEL, *port, family(*ipv6).into());
            }
            Item::Tunnel { name, .. } => {
                self.indexes.remove(name);
                Message::DelLink(link(name))
            }
            Item::Address { interface, address: ip } => {
                Message::DelAddress(address(self.index(interface)?, *ip))
            }
            Item::Route { table, to, via, interface, fragments } => {
                Message::DelRoute(route(*table, *to, *via, *fragments, self.index(interface)?))
            }
            Item::Rule { from, protocol, port, table } => {
                Message::DelRule(rule(*from, *protocol, *port, *table))
            }
            Item::SctpBar { from, to } => Message::DelRule(sctp_bar(*from, *to)),
        };
        self.netlink.request(message, 0).map(drop)
    }

    fn create(&mut self, message: Message) -> io::Result<()> {
        self.netlink.request(message, NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    fn index(&mut self, name: &str) -> io::Result<u32> {
        if let Some(&index) = self.indexes.get(name) {
            return Ok(index);
        }
        let index = rustix::net::netdevice::name_to_index(self.netlink.socket(), name)?;
        self.indexes.insert(name.into(), index);
        Ok(index)
    }
}

fn is_any(error: &io::Error, numbers: &[Errno]) -> bool {
    Errno::from_io_error(error).is_some_and(|number| numbers.contains(&number))
}

/// The value that an item would replace.
pub fn former_value(item: &Item) -> Option<u8> {
    let Item::Sysctl { path, .. } = item else { return None };
    fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
}

fn write_sysctl(path: &str, value: u8) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{path}"), value.to_string())
}

fn family(ipv6: bool) -> AddressFamily {
    if ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet }
}

pub fn link(name: &str) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.into()));
    message
}

fn tunnel(name: &str, kind: TunnelKind, local: IpAddr) -> LinkMessage {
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
fn address(index: u32, address: IpAddr) -> AddressMessage {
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

fn route(table: u32, to: IpNet, via: Option<IpAddr>, fragments: bool, index: u32) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(to.addr().is_ipv6());
    message.header.destination_prefix_length = to.prefix_len();
    message.header.protocol = OURS;
    message.header.kind = RouteType::Unicast;
    message.attributes = vec![
        RouteAttribute::Table(table),
        RouteAttribute::Destination(to.addr().into()),
        RouteAttribute::Oif(index),
    ];
    if fragments {
        message.attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Lock(LOCK_MTU)]));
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

fn rule(from: Source, protocol: Option<Protocol>, port: Option<u16>, table: u32) -> RuleMessage {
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
    message.attributes = vec![
        // The narrower rule goes first.
        RuleAttribute::Priority(RULE_PRIORITY - u32::from(protocol.is_some())),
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
    if let Some(port) = port {
        message
            .attributes
            .push(RuleAttribute::SourcePortRange(RulePortRange { start: port, end: port }));
    }
    message
}

fn sctp_bar(from: IpAddr, to: IpNet) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family(from.is_ipv6());
    message.header.src_len = IpNet::from(from).prefix_len();
    message.header.dst_len = to.prefix_len();
    message.header.action = RuleAction::Unreachable;
    message.attributes = vec![
        RuleAttribute::Priority(RULE_PRIORITY - 2),
        RuleAttribute::Source(from),
        RuleAttribute::Destination(to.addr()),
        RuleAttribute::IpProtocol(IpProtocol::Sctp),
        RuleAttribute::Protocol(OURS),
    ];
    message
}

fn read_address(message: &Message, index: u32) -> Option<IpNet> {
    let Message::NewAddress(AddressMessage { header, attributes, .. }) = message else {
        return None;
    };
    // With a peer, `Address` is the peer's and comes first.
    let address = attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some(*address),
        _ => None,
    })?;
    IpNet::new(address, header.prefix_len)
        .ok()
        .filter(|_| header.index == index && is_routable(address))
}

fn read_route(message: &Message, index: u32) -> Option<Route> {
    let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else { return None };
    let wanted = u32::from(header.table) == MAIN_TABLE
        && header.kind == RouteType::Unicast
        && header.protocol != OURS
        && attributes.contains(&RouteAttribute::Oif(index));
    let ip = |address: &RouteAddress| match *address {
        RouteAddress::Inet(address) => Some(IpAddr::from(address)),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    };
    let (mut to, mut via) = match header.address_family {
        AddressFamily::Inet if wanted => (Ipv4Addr::UNSPECIFIED.into(), None),
        AddressFamily::Inet6 if wanted => (Ipv6Addr::UNSPECIFIED.into(), None),
        _ => return None,
    };
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(address) => to = ip(address)?,
            RouteAttribute::Gateway(address) => via = ip(address),
            _ => {}
        }
    }
    let to = IpNet::new(to, header.destination_prefix_length).ok()?;
    (to.prefix_len() == 0 || is_routable(to.addr())).then_some(Route { to, via })
}
