//! The items that one VIP's set-up needs. Pure.

pub mod egress;
mod routes;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use sidelane_api::config::{self, Mode, PortRange, Protocol, Route};

use self::routes::{gateway, link_routes, own_prefixes, reply_routes};
use super::filter::Filter;
use super::interface::{Interface, Ipvlan};
use super::item::{Item, MAIN_TABLE, Source, TunnelKind};
use super::{Failure, LAST_ROUTED_PORT, VipRole, VipSetup};
use crate::model::access::merged;
use crate::model::{digest, family, has_family, primary};

/// Our routing tables are numbered 0x53000000 and up, far from those that people choose.
const FIRST_TABLE: u32 = 0x5300_0000;

/// As long as the balancer keeps a UDP flow, so that a server may speak first on it.
const UDP_TIMEOUT_SECONDS: u16 = 300;

/// `backends` are all of the namespace's set-ups as a backend.
pub fn items(
    setup: &VipSetup,
    interface: &Interface,
    backends: &[(&VipSetup, &Interface)],
) -> Result<Vec<Item>, Failure> {
    let (mode, addresses, ports) = match &setup.role {
        VipRole::Client { announced } => return Ok(client_routes(setup, interface, *announced)),
        VipRole::Backend { mode, addresses, ports } => (*mode, addresses, ports),
    };
    let has_two_arms = setup.transit.far_side.is_some();
    if has_two_arms && mode != Mode::FullNat && gateway(setup, interface).is_none() {
        return Err(Failure::NoGateway(setup.interface.clone(), family(setup.vip)));
    }
    let mut own = addresses.clone();
    if own.is_empty() {
        own.extend(interface.addresses.iter().map(IpNet::addr));
    }
    own.retain(|&address| mode.is_tunnel() || has_family([address], setup.vip));
    let direct_return = || direct_return(setup, interface, backends, ports);
    match mode {
        Mode::FullNat => Ok(Vec::new()),
        Mode::Dsr if interface.ipvlan.is_some() => Err(Failure::Ipvlan(setup.interface.clone())),
        Mode::Dnat if interface.ipvlan == Some(Ipvlan::Routed) => {
            Err(Failure::RoutedIpvlan(setup.interface.clone()))
        }
        Mode::Dsr => Ok(direct_return()),
        _ if own.is_empty() => Err(Failure::NoAddress(setup.interface.clone())),
        Mode::Dnat => {
            let mut items = return_through_balancer(setup, interface, &own, ports);
            items.extend(answer_directly(setup, interface, backends, &own, ports));
            Ok(items)
        }
        Mode::Ipip | Mode::Gre | Mode::Gue => {
            let far_ends = own.iter().flat_map(|&local| far_end(mode, local, setup.vip));
            Ok(far_ends.chain(direct_return()).collect())
        }
    }
}

fn client_routes(setup: &VipSetup, interface: &Interface, announced: bool) -> Vec<Item> {
    let routes = match (&setup.transit.far_side, gateway(setup, interface)) {
        (Some(_), None) => return Vec::new(),
        (Some(_), via) => vec![Route { to: setup.vip.into(), via }],
        (None, _) if announced => Vec::new(),
        (None, _) => link_routes(setup, interface),
    };
    let towards = routes.iter().filter(|route| route.to.contains(&setup.vip));
    let via = towards.max_by_key(|route| route.to.prefix_len()).and_then(|route| route.via);
    let route = |&table| Item::Route {
        table,
        to: setup.vip.into(),
        via,
        interface: setup.interface.clone(),
        fragments: false,
    };
    // The main table gives a socket its source, by which it may then be routed again.
    let by_source = interface.source_tables.iter().filter(|it| it.ipv6 == setup.vip.is_ipv6());
    [&MAIN_TABLE].into_iter().chain(by_source.map(|it| &it.table)).map(route).collect()
}

fn direct_return(
    setup: &VipSetup,
    interface: &Interface,
    backends: &[(&VipSetup, &Interface)],
    ports: &[(Protocol, PortRange)],
) -> Vec<Item> {
    let mut routes = reply_routes(setup, interface, backends);
    // Without this, replies to other clients would leave by the primary interface.
    if routes.iter().all(|route| route.to.prefix_len() > 0) {
        routes.push(Route { to: everywhere(setup.vip), via: None });
    }
    let from = Source::Address(setup.vip);
    let (usual, mut items) = table(setup, &routes, false);
    items.push(Item::Rule { from, protocol: None, port: None, table: usual });
    items.push(Item::Address { interface: "lo".into(), address: setup.vip });
    items.extend(redirect_udp(setup, interface, ports, usual));
    if setup.vip.is_ipv4() || setup.transit.far_side.is_some() || !setup.transit.egress.is_empty() {
        items.extend(keep_paths_apart(setup, interface, backends));
    }
    if setup.vip.is_ipv4() {
        // SCTP stores a path's MTU by a lookup without a source, which misses our table.
        let (table, routes) = table(setup, &routes, true);
        items.extend(routes);
        items.push(Item::Rule { from, protocol: Some(Protocol::Sctp), port: None, table });
        // Only the balancer may answer ARP for the VIP, or name it as the sender of a request.
        items.push(Item::Sysctl { path: "ipv4/conf/all/arp_ignore".into(), value: 1 });
        items.push(Item::Sysctl { path: "ipv4/conf/all/arp_announce".into(), value: 2 });
    }
    items
}

/// `table` has the routes for replies from the VIP.
fn redirect_udp(
    setup: &VipSetup,
    interface: &Interface,
    ports: &[(Protocol, PortRange)],
    table: u32,
) -> Vec<Item> {
    let (vip, ipv6) = (setup.vip, setup.vip.is_ipv6());
    let udp = merged(ports).into_iter().filter(|(protocol, _)| *protocol == Protocol::Udp);
    let ports: Vec<_> = udp.map(|(_, ports)| ports).collect();
    let mut targets = interface.sources.clone();
    targets.retain(|(_, source)| source.is_ipv6() == ipv6);
    let mut items = Vec::new();
    let own = interface.addresses.iter().map(IpNet::addr).find(|own| own.is_ipv6() == ipv6);
    if let Some(own) = own.filter(|_| targets.iter().all(|(to, _)| to.prefix_len() > 0)) {
        targets.push((everywhere(vip), own));
        let routable = ports.iter().filter(|port| port.first <= LAST_ROUTED_PORT);
        items.extend(routable.map(|&port| Item::LastResort { ipv6, port, table }));
    }
    if ports.is_empty() || targets.is_empty() {
        return Vec::new();
    }
    if !ipv6 && targets.iter().any(|&(_, target)| Some(target) != own) {
        // The way back to such a client is by another interface, until the reply has the VIP.
        let path = format!("ipv4/conf/{}/rp_filter", setup.interface);
        items.push(Item::Sysctl { path, value: 2 });
    }
    for setting in ["udp_timeout", "udp_timeout_stream"] {
        let path = format!("netfilter/nf_conntrack_{setting}");
        items.push(Item::Sysctl { path, value: UDP_TIMEOUT_SECONDS });
    }
    items.push(Item::Filter { filter: Filter::Redirect { vip, ports, targets } });
    items
}

/// Over IPv4, SCTP sends from the first bound address that has any route to the peer. Unless that
/// is barred from the other networks, every path of an association leaves by one interface. Over
/// IPv6 it takes the one most like the peer's, which is a guess for a peer beyond the link.
fn keep_paths_apart(
    setup: &VipSetup,
    interface: &Interface,
    backends: &[(&VipSetup, &Interface)],
) -> Vec<Item> {
    let prefixes = |setup, interface| {
        let peers = routes::egress(setup, interface).into_iter().map(|route| route.to);
        own_prefixes(setup, interface).into_iter().chain(peers.filter(|to| to.prefix_len() > 0))
    };
    let own: Vec<_> = prefixes(setup, interface).collect();
    let others = backends.iter().filter(|(other, _)| {
        matches!(other.role, VipRole::Backend { mode, .. } if !mode.is_nat())
            && other.interface != setup.interface
            && other.vip != setup.vip
            && has_family([other.vip], setup.vip)
    });
    let theirs = others.flat_map(|(other, interface)| prefixes(other, interface));
    let apart = |to: &IpNet| !own.iter().any(|own| own.contains(to) || to.contains(own));
    theirs.filter(apart).map(|to| Item::SctpBar { from: setup.vip, to }).collect()
}

/// The next hop of replies under `dnat`. With one arm it is the VIP, which whichever balancer has
/// the flows answers for.
fn balancer(setup: &VipSetup, interface: &Interface) -> IpAddr {
    setup.transit.far_side.as_ref().and_then(|_| gateway(setup, interface)).unwrap_or(setup.vip)
}

/// Sends what comes from the served ports to the balancer, even for a client on the link.
fn return_through_balancer(
    setup: &VipSetup,
    interface: &Interface,
    own: &[IpAddr],
    ports: &[(Protocol, PortRange)],
) -> Vec<Item> {
    let via = Some(balancer(setup, interface));
    // Linux stores a path's MTU by a lookup without ports, which misses these tables.
    // Only TCP and SCTP over IPv6 store it with their own route.
    let default = [Route { to: everywhere(setup.vip), via }];
    let (all, mut items) = table(setup, &default, setup.vip.is_ipv4());
    let (all_udp, udp_routes) = table(setup, &default, true);
    // An unbound UDP socket is routed before it has a source. Only destinations on this network
    // are taken from it, so that it can still answer on the primary one.
    let known: Vec<_> =
        reply_routes(setup, interface, &[]).iter().map(|it| Route { to: it.to, via }).collect();
    let (network, network_routes) = table(setup, &known, true);
    if ports.iter().any(|(protocol, _)| *protocol == Protocol::Udp) {
        items.extend(network_routes);
        items.extend(udp_routes.into_iter().filter(|_| all_udp != all));
    }
    // A range may have the ports from which the pod asks the cluster's DNS.
    let is_range = |&(protocol, port): &(Protocol, PortRange)| {
        protocol == Protocol::Udp && port.first < port.last
    };
    let mut for_ranges = network;
    let cluster_ip = setup.transit.cluster_ips.iter().find(|&&it| has_family([it], setup.vip));
    if let Some(cluster) =
        cluster_ip.filter(|_| ports.iter().any(is_range)).map(|&it| primary::around(it))
    {
        let outside: Vec<_> = known.iter().copied().filter(|it| it.to != cluster).collect();
        for_ranges = table_number(&[&network.to_string(), &cluster.to_string()]);
        items.extend(route_items(setup, for_ranges, &outside, true));
        items.push(Item::Throw { table: for_ranges, to: cluster });
    }
    for &address in own {
        for &(protocol, port) in ports {
            let rule = |from, table| Item::Rule {
                from,
                protocol: Some(protocol),
                port: Some(port),
                table,
            };
            if protocol == Protocol::Udp {
                items.push(rule(Source::Address(address), all_udp));
                let table = if is_range(&(protocol, port)) { for_ranges } else { network };
                items.push(rule(Source::Unbound(address), table));
            } else {
                items.push(rule(Source::Address(address), all));
            }
        }
    }
    items
}

/// Keeps the served ports of the backend's own addresses open to those who don't use the VIP.
fn answer_directly(
    setup: &VipSetup,
    interface: &Interface,
    backends: &[(&VipSetup, &Interface)],
    own: &[IpAddr],
    ports: &[(Protocol, PortRange)],
) -> Vec<Item> {
    let alike = backends.iter().filter(|(other, _)| {
        matches!(other.role, VipRole::Backend { mode: Mode::Dnat, .. })
            && other.interface == setup.interface
            && has_family([other.vip], setup.vip)
    });
    let vips: BTreeSet<_> = alike.map(|(other, _)| balancer(other, interface)).collect();
    let filter =
        Filter::MarkDirect { interface: setup.interface.clone(), vips: vips.into_iter().collect() };
    let (table, mut items) = table(setup, &link_routes(setup, interface), false);
    items.push(Item::Filter { filter });
    for &own in own {
        items.push(Item::Filter { filter: Filter::AnswerDirect { own, ports: merged(ports) } });
        items.push(Item::DirectRule { from: own, table });
    }
    items
}

fn far_end(mode: Mode, local: IpAddr, vip: IpAddr) -> Vec<Item> {
    let (kind, word) = match (mode, local, vip) {
        (Mode::Gre, IpAddr::V4(_), _) => (TunnelKind::Gre, "gre"),
        (Mode::Gre, IpAddr::V6(_), _) => (TunnelKind::Gre, "gre6"),
        (_, IpAddr::V4(_), IpAddr::V4(_)) => (TunnelKind::Ipip, "ipip"),
        (_, IpAddr::V4(_), IpAddr::V6(_)) => (TunnelKind::Sit, "sit"),
        (_, IpAddr::V6(_), _) => (TunnelKind::Ip6tnl, "ip6"),
    };
    let name = format!("sl-{word}-{:06x}", digest(&[&local.to_string()]) & 0xff_ffff);
    let mut items = vec![Item::Tunnel { name: name.clone(), kind, local }];
    if mode == Mode::Gue {
        let port = config::Service::default().gue_port();
        items.push(Item::GuePort { port, ipv6: local.is_ipv6() });
    }
    if vip.is_ipv4() {
        // Replies leave by another interface, so the reverse-path filter must be loose, and even
        // then it drops everything on an interface without an address.
        items.push(Item::Sysctl { path: format!("ipv4/conf/{name}/rp_filter"), value: 2 });
        items.push(Item::Address { interface: name, address: vip });
    }
    items
}

/// A table is numbered by its contents, so a change makes a new one beside the old.
fn table(setup: &VipSetup, routes: &[Route], fragments: bool) -> (u32, Vec<Item>) {
    let words = routes
        .iter()
        .flat_map(|it| [it.to.to_string(), it.via.map(|via| via.to_string()).unwrap_or_default()]);
    let contents = words.collect::<Vec<_>>().join(" ");
    let table = table_number(&[&setup.interface, &contents, &fragments.to_string()]);
    (table, route_items(setup, table, routes, fragments))
}

fn route_items(setup: &VipSetup, table: u32, routes: &[Route], fragments: bool) -> Vec<Item> {
    let item = |it: &Route| Item::Route {
        table,
        to: it.to,
        via: it.via,
        interface: setup.interface.clone(),
        fragments,
    };
    routes.iter().map(item).collect()
}

fn table_number(contents: &[&str]) -> u32 {
    FIRST_TABLE + (digest(contents) as u32 >> 8)
}

fn everywhere(like: IpAddr) -> IpNet {
    IpNet::new_assert(like, 0).trunc()
}

#[cfg(test)]
mod tests;
