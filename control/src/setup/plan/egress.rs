//! Routes the connections that a backend opens through the balancer. Pure.
//!
//! Each kind of socket has a table: one bound to a VIP has that of the VIP's replies, one bound to
//! an interface's address has that interface's, and unbound ones have a part for each source that
//! they may be given. Any other socket, like that which answers a probe on the primary network,
//! meets none of them.
//!
//! Linux stores a path's MTU in the table that the packet's source leads to, and an unbound socket
//! would never look there. So each source leads to its part of the unbound sockets' routes first.
//!
//! SCTP first asks for the route of an unbound socket, for each of the peer's addresses, and takes
//! it if its source is among those that it has bound. So the unbound sockets' routes also give each
//! path its own interface and source.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use sidelane_api::config::{Protocol, Route};

use super::routes::{self, own_prefixes, subnets};
use super::table_number;
use crate::model::access::merged;
use crate::model::{has_family, primary};
use crate::setup::interface::Interface;
use crate::setup::item::{Item, MAIN_TABLE, Source};
use crate::setup::{LAST_ROUTED_PORT, VipRole, VipSetup};

/// Link-local and multicast addresses, which no router passes on.
const UNROUTED: [&str; 4] = ["169.254.0.0/16", "224.0.0.0/3", "fe80::/10", "ff00::/8"];

type Placed<'a> = (&'a VipSetup, &'a Interface);
/// `None` leaves a prefix to the namespace's own routes.
type Table<'a> = BTreeMap<IpNet, Option<Way<'a>>>;

#[derive(Clone, Copy)]
struct Way<'a> {
    interface: &'a str,
    via: IpAddr,
    source: IpAddr,
}

/// A VIP that has egress.
struct Exit<'a> {
    setup: &'a VipSetup,
    interface: &'a Interface,
    /// The interface's addresses of the VIP's family.
    own: Vec<IpAddr>,
    peers: Vec<(IpNet, Way<'a>)>,
}

/// `all` are the namespace's set-ups, as a backend and as a client.
pub fn items(all: &[Placed]) -> Vec<Item> {
    let mut items = Vec::new();
    for ipv6 in [false, true] {
        let alike: Vec<_> = all.iter().copied().filter(|it| it.0.vip.is_ipv6() == ipv6).collect();
        let mut exits: Vec<_> = alike.iter().copied().filter_map(Exit::of).collect();
        if exits.is_empty() {
            continue;
        }
        exits.sort_by_key(|exit| exit.setup.precedence);
        let links = alike.iter().flat_map(|(_, interface)| subnets(interface));
        let vips = alike.iter().map(|(setup, _)| setup.vip.into());
        let near: Vec<_> = links
            .chain(vips)
            .chain(UNROUTED.map(|it| it.parse().expect("it is a constant")))
            .collect();

        let mut shared = for_unbound_sockets(&exits);
        leave_out(&mut shared, near.iter().copied());
        let own: BTreeSet<_> = exits.iter().flat_map(|exit| &exit.own).copied().collect();
        let sockets = unbound(exits[0].setup.vip, own.iter().copied());
        for source in shared.values().flatten().map(|way| way.source).collect::<BTreeSet<_>>() {
            let (table, routes) = render(&part(&shared, source));
            items.extend(routes);
            items.extend(sockets.iter().map(|&from| rule(from, table)));
            let from = Source::Address(source);
            items.push(match source {
                _ if own.contains(&source) => rule(from, table),
                // Over IPv4 the others look again with their source, and SCTP has its own table.
                IpAddr::V4(_) => {
                    Item::Rule { from, protocol: Some(Protocol::Udp), port: None, table }
                }
                IpAddr::V6(_) => Item::EgressRule { from: source, table },
            });
        }

        let mut done = BTreeSet::new();
        for exit in exits.iter().filter(|exit| done.insert(&exit.setup.interface)) {
            let beside = exits.iter().filter(|it| it.setup.interface == exit.setup.interface);
            let mut table = Table::new();
            for &(to, way) in beside.flat_map(|it| &it.peers) {
                table.entry(to).or_insert(Some(way));
            }
            leave_out(&mut table, near.iter().copied());
            for &address in &exit.own {
                // Its rule has the same priority as that of the part, so the two must not overlap.
                let rest = without(&table, &part(&shared, address));
                if !rest.is_empty() {
                    let (table, routes) = render(&rest);
                    items.extend(routes);
                    items.push(rule(Source::Address(address), table));
                }
            }
        }
        items.extend(spare_udp_servers(&alike, &exits));
    }
    items
}

/// A prefix that none of the VIPs can reach.
pub fn stranded(all: &[Placed]) -> Option<IpNet> {
    let exits = all.iter().copied().filter_map(Exit::of);
    let reached: BTreeSet<_> = exits.flat_map(|exit| exit.peers).map(|(to, _)| to).collect();
    let wanted = all.iter().flat_map(|(setup, _)| &setup.transit.egress);
    wanted.map(|route| route.to).find(|to| !reached.contains(to))
}

impl<'a> Exit<'a> {
    fn of((setup, interface): Placed<'a>) -> Option<Self> {
        let VipRole::Backend { mode, addresses, .. } = &setup.role else { return None };
        let own = interface.addresses.iter().map(IpNet::addr);
        let mut own: Vec<_> = own.filter(|&own| has_family([own], setup.vip)).collect();
        own.sort_by_key(|own| !addresses.contains(own));
        let source = if mode.is_nat() { *own.first()? } else { setup.vip };
        let peer =
            |Route { to, via }| Some((to, Way { interface: &setup.interface, via: via?, source }));
        let peers: Vec<_> = routes::egress(setup, interface).into_iter().filter_map(peer).collect();
        (!peers.is_empty()).then_some(Self { setup, interface, own, peers })
    }

    /// Whether both would lead to the same peers, and are not the paths of one association.
    fn is_rival_of(&self, other: &Self) -> bool {
        let is_nat = |it: &Self| it.peers.iter().any(|(_, way)| it.own.contains(&way.source));
        let routed = |it: &Self| own_prefixes(it.setup, it.interface);
        self.setup.interface == other.setup.interface
            && (is_nat(self) != is_nat(other) || routed(self) == routed(other))
    }
}

fn for_unbound_sockets<'a>(exits: &[Exit<'a>]) -> Table<'a> {
    let is_elsewhere = |source: &IpAddr| !exits.iter().any(|exit| exit.own.contains(source));
    let others = || exits[0].interface.sources.iter().filter(|(_, source)| is_elsewhere(source));
    let own = others().filter(|(to, _)| to.prefix_len() == 0).map(|(_, source)| source);
    let cluster_ips = exits.iter().flat_map(|exit| &exit.setup.transit.cluster_ips);
    let cluster: Vec<IpAddr> = own.chain(cluster_ips).copied().collect();

    // Where several VIPs may reach a peer, it goes to one whose network has a route to it.
    let (mut routed, mut rest) = (Vec::new(), Vec::new());
    for (at, exit) in exits.iter().enumerate() {
        let known = own_prefixes(exit.setup, exit.interface);
        // A narrower prefix of a later Service must not change an older one's source.
        let rivals = exits[..at].iter().filter(|older| older.is_rival_of(exit));
        let taken: BTreeSet<_> = rivals.flat_map(|it| &it.peers).map(|&(to, _)| to).collect();
        let is_free = |to| !enclosing(to).any(|it| taken.contains(&it));
        for &(to, way) in exit.peers.iter().filter(|&&(to, _)| is_free(to)) {
            if known.iter().any(|it| it.contains(&to)) {
                routed.push((to, way));
            } else {
                routed.extend(known.iter().filter(|it| to.contains(*it)).map(|&it| (it, way)));
                rest.push((to, way));
            }
        }
    }
    let mut table = Table::new();
    for (to, way) in routed.into_iter().chain(rest) {
        table.entry(to).or_insert(Some(way));
    }

    // A prefix that holds a part of the cluster may hold any other, like its DNS.
    let holds_cluster = |to: &IpNet| cluster.iter().any(|it| to.contains(it));
    table.retain(|&to, _| !primary::swallows(to, &cluster));
    let wide: Vec<_> = table.keys().copied().filter(holds_cluster).collect();
    let mut kept: Vec<_> = primary::ranges(&cluster)
        .filter(|range| wide.iter().any(|it| it.contains(range)))
        .collect();
    kept.extend(others().map(|(to, _)| *to).filter(|to| to.prefix_len() > 0));
    kept.retain(|to| !table.contains_key(to));
    let subnets = others().filter(|(to, source)| to.prefix_len() > 0 && to.contains(source));
    leave_out(&mut table, kept.into_iter().chain(subnets.map(|(to, _)| *to)));
    table
}

/// The redirect for another VIP's UDP server counts on the source that the main table gives.
fn spare_udp_servers(all: &[Placed], exits: &[Exit]) -> Vec<Item> {
    let udp_ports = |setup: &VipSetup| match &setup.role {
        VipRole::Backend { mode, ports, .. } if !mode.is_nat() => {
            let udp = merged(ports).into_iter().filter(|(protocol, _)| *protocol == Protocol::Udp);
            udp.map(|(_, port)| port).filter(|it| it.first <= LAST_ROUTED_PORT).collect()
        }
        _ => Vec::new(),
    };
    let dialling: Vec<_> = exits.iter().flat_map(|exit| udp_ports(exit.setup)).collect();
    let mut items = Vec::new();
    for (setup, interface) in all {
        let mut ports = udp_ports(setup);
        ports.retain(|port| dialling.iter().all(|it| it.last < port.first || port.last < it.first));
        for from in unbound(setup.vip, interface.sources.iter().map(|(_, source)| *source)) {
            let protocol = Some(Protocol::Udp);
            let rule = |&port| Item::Rule { from, protocol, port: Some(port), table: MAIN_TABLE };
            items.extend(ports.iter().map(rule));
        }
    }
    items
}

/// Unbound sockets, which IPv6 knows only by the address that they would get.
fn unbound(like: IpAddr, addresses: impl Iterator<Item = IpAddr>) -> BTreeSet<Source> {
    match like {
        IpAddr::V4(_) => [Source::Unbound([0; 4].into())].into(),
        IpAddr::V6(_) => addresses.filter(IpAddr::is_ipv6).map(Source::Unbound).collect(),
    }
}

/// Narrower prefixes of the table stay.
fn leave_out(table: &mut Table, prefixes: impl IntoIterator<Item = IpNet>) {
    for prefix in prefixes {
        if table.iter().any(|(to, way)| way.is_some() && to.contains(&prefix)) {
            table.insert(prefix, None);
        }
    }
}

/// A prefix and those that contain it, narrowest first.
fn enclosing(prefix: IpNet) -> impl Iterator<Item = IpNet> {
    std::iter::successors(Some(prefix), IpNet::supernet)
}

/// The routes that give `source`.
fn part<'a>(table: &Table<'a>, source: IpAddr) -> Table<'a> {
    select(table.iter().map(|(&to, way)| (to, way.filter(|way| way.source == source))))
}

/// `table`, for the destinations to which `other` has no way.
fn without<'a>(table: &Table<'a>, other: &Table<'a>) -> Table<'a> {
    let way =
        |table: &Table<'a>, to: IpNet| enclosing(to).find_map(|it| table.get(&it).copied())?;
    let prefixes = table.keys().chain(other.keys());
    select(prefixes.map(|&to| (to, way(table, to).filter(|_| way(other, to).is_none()))))
}

/// The ways, and those of the other prefixes that make a hole in one.
fn select<'a>(routes: impl Iterator<Item = (IpNet, Option<Way<'a>>)>) -> Table<'a> {
    let (mut ways, holes): (Table, Table) = routes.partition(|(_, way)| way.is_some());
    leave_out(&mut ways, holes.into_keys());
    ways
}

/// The table's number, and its routes.
fn render(routes: &Table) -> (u32, Vec<Item>) {
    let items = |table| -> Vec<_> {
        let item = |(&to, way): (&IpNet, &Option<Way>)| match *way {
            Some(Way { interface, via, source }) => {
                Item::EgressRoute { table, to, via, interface: interface.into(), source }
            }
            None => Item::Throw { table, to },
        };
        routes.iter().map(item).collect()
    };
    let table = table_number(&[&serde_json::to_string(&items(0)).unwrap_or_default()]);
    (table, items(table))
}

fn rule(from: Source, table: u32) -> Item {
    Item::Rule { from, protocol: None, port: None, table }
}
