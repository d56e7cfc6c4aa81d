//! Finds backends and gateways that packets can't reach.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};

use super::{Problem, Problems, has_source};
use crate::config::{Backend, Config, IpNet, Mode, Network, Route, Service};
use crate::key;

/// These faults are refused where a person can put them right. The socket and the state directory
/// take them, since one bad endpoint must not hold up all other services.
pub fn reach(config: &Config) -> Vec<Problem> {
    let mut found = Problems::default();
    let subnets = subnets_of(&config.networks);
    let routes: HashMap<_, _> =
        config.networks.iter().map(|it| (&it.name, routes_of(it))).collect();
    let placed = || {
        let services = config.services.iter().enumerate();
        services.filter_map(|(at, it)| Some((at, it, it.backend_network_in(&config.networks)?)))
    };
    // By network: the balancer's addresses, and the service of each that is a VIP.
    let mut taken = HashMap::new();
    let mut fixed = HashSet::new();
    for network in &config.networks {
        let own = network.addresses.iter().map(IpNet::addr);
        let own =
            own.chain(network.nat_addresses.iter().chain(&network.gateway_addresses).copied());
        taken.extend(own.map(|address| ((&network.name, address), None)));
        fixed.extend(network.neighbors.iter().map(|it| (&network.name, it.address)));
    }
    for (_, service, network) in placed() {
        for network in service.network_in(&config.networks).into_iter().chain([network]) {
            let vips = service.vips.iter();
            taken.extend(vips.map(|&vip| ((&network.name, vip), Some(&service.name))));
        }
    }
    let ours = |network: &Network, address: IpAddr| {
        Some(match taken.get(&(&network.name, address))? {
            Some(name) => format!("{address} is a VIP of service `{name}`"),
            None => format!("{address} is the balancer's own address"),
        })
    };
    for (index, network) in config.networks.iter().enumerate() {
        for (at, route) in network.routes.iter().enumerate() {
            // With an entry in `neighbors`, the address only stands for a MAC.
            if let Some(via) = route.via.filter(|&via| !fixed.contains(&(&network.name, via)))
                && let Some(cause) =
                    ours(network, via).or_else(|| oddity(via, &routes[&network.name]))
            {
                let remedy =
                    "give the router's address, or leave `via` out if the prefix is on the link";
                found.add(key!(networks[index].routes[at].via), cause, remedy);
            }
        }
    }
    for (index, service, network) in placed() {
        let (routes, is_dsr) = (&routes[&network.name], service.mode == Mode::Dsr);
        let families = [false, true].map(|v4| service.vips.iter().any(|it| it.is_ipv4() == v4));
        found.under(key!(services[index]), |found| peers(service, &config.networks, found));
        for (number, backend) in service.backends.iter().enumerate() {
            for (at, &address) in backend.addresses.iter().enumerate() {
                let key = key!(services[index].backends[number].addresses[at]);
                let is_fixed = fixed.contains(&(&network.name, address));
                let goes_by_mac = is_dsr && (is_fixed || backend.mac.is_some());
                let odd = || oddity(address, routes).filter(|_| !goes_by_mac);
                if let Some(cause) = ours(network, address).or_else(odd) {
                    found.add(key, cause, "give the address that the backend alone has");
                } else if let Some((prefix, other)) = subnets.find(address)
                    && !is_fixed
                    && !reaches(service, network, address)
                {
                    let own = &network.name;
                    found.add(
                        key,
                        format_args!(
                            "{address} is in {prefix} of network `{other}`, but the backends of \
                             service `{}` are on network `{own}`",
                            service.name
                        ),
                        format_args!(
                            "set `backend_network: {other}`, or add a route to `{own}` if the \
                             backend can be reached there"
                        ),
                    );
                } else if is_dsr
                    && backend.mac.is_none()
                    && let Some((_, Way::Via(router))) = routes.find(address)
                    && router != address
                    && !found.is_full()
                    && is_target(families, backend, address)
                {
                    found.add(
                        key,
                        format_args!(
                            "{address} is behind the router {router}, and mode dsr reaches only \
                             backends on the link"
                        ),
                        "use a tunnel mode or full-nat, or if the backend is on the link, give \
                         its `mac` or a route to it without `via`",
                    );
                }
            }
        }
    }
    found.0
}

/// Egress leaves by the routes of the VIPs' network, unless BGP may bring more.
fn peers(service: &Service, networks: &[Network], found: &mut Problems) {
    let Some(network) = service.network_in(networks).filter(|it| !it.learns_routes()) else {
        return;
    };
    let known = network.addresses.iter().chain(network.routes.iter().map(|route| &route.to));
    let overlaps = |one: IpNet, other: &IpNet| one.contains(other) || other.contains(&one);
    let mut peers = service.egress.iter().flat_map(|egress| &egress.to).enumerate();
    if let Some((at, peer)) = peers.find(|(_, it)| !known.clone().any(|to| overlaps(it.0, to))) {
        let cause = format_args!("network `{}` has no route to {peer}", network.name);
        found.add(key!(egress.to[at]), cause, "add one to its `routes`");
    }
}

/// Two networks may use the same addresses, so one that names no subnet may have any.
fn reaches(service: &Service, network: &Network, backend: IpAddr) -> bool {
    let crosses_routers = !matches!(service.mode, Mode::Dsr | Mode::Dnat);
    let leads_there = |route: &Route| {
        route.to.contains(&backend)
            && (crosses_routers || route.via.is_none() || route.to.prefix_len() > 0)
    };
    network.addresses.iter().any(|own| own.contains(&backend))
        || !has_source(network, backend)
        || network.routes.iter().any(leads_there)
        || crosses_routers && network.learns_routes()
}

/// Why no neighbour can have the address.
fn oddity(address: IpAddr, routes: &Prefixes<Way>) -> Option<String> {
    let is_broadcast_of = |subnet: IpNet| {
        address.is_ipv4() && subnet.prefix_len() < 31 && subnet.broadcast() == address
    };
    let kind = match routes.find(address) {
        _ if address.is_loopback() => "a loopback address".into(),
        _ if address.is_multicast() => "a multicast address".into(),
        _ if address == Ipv4Addr::BROADCAST => "the broadcast address".into(),
        Some((subnet, Way::Subnet)) if is_broadcast_of(subnet) => {
            format!("the broadcast address of {subnet}")
        }
        _ => return None,
    };
    Some(format!("{address} is {kind}"))
}

/// Whether the service sends to this one of the backend's addresses: the first of a VIP's family.
fn is_target(families: [bool; 2], backend: &Backend, address: IpAddr) -> bool {
    families[usize::from(address.is_ipv4())]
        && backend.addresses.iter().find(|it| it.is_ipv4() == address.is_ipv4()) == Some(&address)
}

#[derive(Clone, Copy)]
enum Way {
    Subnet,
    OnLink,
    Via(IpAddr),
}

/// A network's routes, among which its own subnets come first, as they do for packets.
fn routes_of(network: &Network) -> Prefixes<Way> {
    let routes = network.routes.iter().map(|it| (it.to, it.via.map_or(Way::OnLink, Way::Via)));
    Prefixes::new(routes.chain(network.addresses.iter().map(|&own| (own, Way::Subnet))))
}

/// The subnets of all networks, each with the name of one that has it.
fn subnets_of(networks: &[Network]) -> Prefixes<&str> {
    let subnets = networks
        .iter()
        .flat_map(|network| network.addresses.iter().map(|&own| (own, network.name.as_str())));
    // Every link has the link-local prefix.
    let is_link_local =
        |subnet: &IpNet| matches!(subnet.network(), IpAddr::V6(it) if it.is_unicast_link_local());
    Prefixes::new(subnets.filter(|(it, _)| !is_link_local(it)))
}

struct Prefixes<T> {
    values: HashMap<IpNet, T>,
    lengths: BTreeSet<u8>,
}

impl<T: Copy> Prefixes<T> {
    /// Of equal prefixes, the last counts.
    fn new(entries: impl Iterator<Item = (IpNet, T)>) -> Self {
        let values: HashMap<_, _> = entries.map(|(prefix, it)| (prefix.trunc(), it)).collect();
        Self { lengths: values.keys().map(IpNet::prefix_len).collect(), values }
    }

    /// The longest that has the address.
    fn find(&self, address: IpAddr) -> Option<(IpNet, T)> {
        let prefixes = self.lengths.iter().rev().filter_map(|&it| IpNet::new(address, it).ok());
        prefixes.map(|it| it.trunc()).find_map(|it| Some((it, *self.values.get(&it)?)))
    }
}
