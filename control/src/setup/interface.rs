//! What others have configured on an interface, read from the kernel's messages. Pure.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{InfoData, InfoIpVlan, IpVlanMode, LinkInfo};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use sidelane_api::config::Route;

use super::item::MAIN_TABLE;
use super::messages::{OURS, link_infos};
use crate::model::{has_family, is_routable};

#[derive(Default)]
pub struct Interface {
    pub addresses: Vec<IpNet>,
    /// Those of the main table, and then those of `source_tables`.
    pub routes: Vec<Route>,
    pub source_tables: Vec<SourceTable>,
    /// For each route of the main table, on any interface, the source that it gives a socket. The
    /// narrowest come first.
    pub sources: Vec<(IpNet, IpAddr)>,
    pub ipvlan: Option<Ipvlan>,
}

/// A table for what comes from one of the interface's addresses, as the `sbr` plugin makes.
#[derive(Clone, Copy, PartialEq)]
pub struct SourceTable {
    pub table: u32,
    pub ipv6: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ipvlan {
    Bridged,
    Routed,
}

struct KernelRoute {
    table: u32,
    index: u32,
    route: Route,
    source: Option<IpAddr>,
}

impl Interface {
    /// `state` has its link, and all of the namespace's addresses, routes and rules.
    pub fn read(index: u32, state: &[Message]) -> Self {
        let addresses_of = |index| state.iter().filter_map(move |it| read_address(it, index));
        let addresses: Vec<_> = addresses_of(index).collect();
        let all: Vec<_> = state.iter().filter_map(read_route).collect();
        let own = |table| all.iter().filter(move |it| it.index == index && it.table == table);
        let mut source_tables: Vec<_> =
            state.iter().filter_map(|it| read_source_rule(it, &addresses)).collect();
        source_tables.retain(|it| it.table != MAIN_TABLE && own(it.table).next().is_some());
        let tables = [MAIN_TABLE].into_iter().chain(source_tables.iter().map(|it| it.table));
        let routes = tables.flat_map(own).map(|it| it.route).collect();

        let all_addresses: Vec<_> =
            state.iter().filter(|it| matches!(it, Message::NewAddress(_))).collect();
        let source = |it: &KernelRoute| {
            let next_hop = it.route.via.unwrap_or(it.route.to.addr());
            let candidates = all_addresses.iter().filter_map(|each| read_address(each, it.index));
            let candidates = candidates.filter(|own| has_family([own.addr()], next_hop));
            let nearest = candidates.min_by_key(|own| !own.contains(&next_hop));
            Some((it.route.to, it.source.or(nearest.map(|own| own.addr()))?))
        };
        let mut sources: Vec<_> =
            all.iter().filter(|it| it.table == MAIN_TABLE).filter_map(source).collect();
        sources.sort_by_key(|(to, _)| Reverse(to.prefix_len()));
        let ipvlan = state.iter().find_map(read_ipvlan);
        Self { addresses, routes, source_tables, sources, ipvlan }
    }

    /// A network's gateway is of no use to a pod on another of its links.
    pub fn can_use(&self, route: &Route) -> bool {
        route.via.is_none_or(|via| {
            matches!(via, IpAddr::V6(via) if via.is_unicast_link_local())
                || !has_family(self.addresses.iter().map(IpNet::addr), via)
                || self.addresses.iter().any(|own| own.contains(&via))
        })
    }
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

fn read_route(message: &Message) -> Option<KernelRoute> {
    let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else { return None };
    let wanted = header.kind == RouteType::Unicast && header.protocol != OURS;
    let ip = |address: &RouteAddress| match *address {
        RouteAddress::Inet(address) => Some(IpAddr::from(address)),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    };
    let mut to = match header.address_family {
        AddressFamily::Inet if wanted => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 if wanted => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let (mut table, mut index, mut via, mut source) = (header.table.into(), None, None, None);
    for attribute in attributes {
        match attribute {
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Oif(number) => index = Some(*number),
            RouteAttribute::Destination(address) => to = ip(address)?,
            RouteAttribute::Gateway(address) => via = ip(address),
            RouteAttribute::PrefSource(address) => source = ip(address),
            _ => {}
        }
    }
    let to = IpNet::new(to, header.destination_prefix_length).ok()?;
    let route = KernelRoute { table, index: index?, route: Route { to, via }, source };
    (to.prefix_len() == 0 || is_routable(to.addr())).then_some(route)
}

fn read_source_rule(message: &Message, own: &[IpNet]) -> Option<SourceTable> {
    let Message::NewRule(RuleMessage { header, attributes, .. }) = message else { return None };
    let (mut table, mut from) = (header.table.into(), None);
    for attribute in attributes {
        match attribute {
            RuleAttribute::Table(number) => table = *number,
            RuleAttribute::Source(address) => from = IpNet::new(*address, header.src_len).ok(),
            RuleAttribute::Protocol(OURS) | RuleAttribute::FwMark(_) => return None,
            _ => {}
        }
    }
    let from = from.filter(|from| own.iter().any(|own| from.contains(&own.addr())))?;
    (header.action == RuleAction::ToTable)
        .then_some(SourceTable { table, ipv6: from.addr().is_ipv6() })
}

fn read_ipvlan(message: &Message) -> Option<Ipvlan> {
    let Message::NewLink(link) = message else { return None };
    link_infos(link).find_map(|info| match info {
        LinkInfo::Data(InfoData::IpVlan(settings)) => {
            let bridged = settings.contains(&InfoIpVlan::Mode(IpVlanMode::L2));
            Some(if bridged { Ipvlan::Bridged } else { Ipvlan::Routed })
        }
        _ => None,
    })
}
