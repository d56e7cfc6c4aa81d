//! Checks of the networks, and of how they sit on ports.

use std::collections::HashMap;
use std::net::IpAddr;

use super::{
    MAX_NAT_ADDRESSES, MAX_NETWORKS, Problem, Problems, bgp, family, has_source, locality, one_of,
    repeats,
};
use crate::config::Network;
use crate::key;

/// Checks the networks. Keys start with `networks`.
pub fn networks(networks: &[Network]) -> Vec<Problem> {
    let mut found = Problems::default();
    if networks.len() > MAX_NETWORKS {
        found.add(
            "networks",
            format_args!("there are {} networks", networks.len()),
            format_args!("give one balancer at most {MAX_NETWORKS}"),
        );
    }
    for (index, name) in repeats(networks.iter().map(|network| &network.name)) {
        let cause = format_args!("two networks are named `{name}`");
        found.add(key!(networks[index].name), cause, "rename one");
    }
    for (index, network) in networks.iter().enumerate() {
        if found.is_full() {
            break;
        }
        found.under(key!(networks[index]), |found| {
            link(network, found);
            addresses(network, found);
            gateways(network, found);
            next_hops(network, found);
            bgp::network(network, found);
            locality::topology(&network.topology, found);
            found.0.extend(locality::clients("clients", &network.clients));
        });
    }
    bgp::sources(networks, &mut found);
    bgp::passwords(networks, &mut found);
    found.0
}

/// Checks that each network has a place of its own on the ports with these names.
pub fn attachments(ports: &[&str], networks: &[Network]) -> Vec<Problem> {
    let mut found = Problems::default();
    let mut places = HashMap::new();
    for (index, network) in networks.iter().enumerate() {
        let name = &network.name;
        let port = match (network.port.as_deref(), ports) {
            (Some(port), _) if ports.contains(&port) => port,
            (None, &[only]) => only,
            (wanted, _) => {
                let cause = match wanted {
                    Some(port) => format!("there is no port `{port}`"),
                    None => format!("network `{name}` does not say which port it is on"),
                };
                let remedy = format!("set `port` to {}", one_of(ports.iter().copied()));
                found.add(key!(networks[index].port), cause, remedy);
                continue;
            }
        };
        if let Some(other) = places.insert((port, network.vlan), name) {
            let tag = network.vlan.map_or("untagged".into(), |vlan| format!("VLAN {vlan}"));
            found.add(
                key!(networks[index].vlan),
                format_args!("networks `{other}` and `{name}` are both {tag} on port `{port}`"),
                "give one of them another `vlan` or `port`",
            );
        }
    }
    found.0
}

fn link(network: &Network, found: &mut Problems) {
    found.name("name", &network.name);
    found.mac("mac", network.mac);
    if let Some(vlan) = network.vlan.filter(|vlan| !(1..=4094).contains(vlan)) {
        let remedy = "use 1 to 4094, or leave `vlan` out for untagged frames";
        found.add("vlan", format_args!("{vlan} is not a VLAN id"), remedy);
    }
    let has_ipv6 = network.addresses.iter().any(|own| own.addr().is_ipv6())
        || network.nat_addresses.iter().chain(&network.gateway_addresses).any(|it| it.is_ipv6());
    found.mtu("mtu", network.mtu(), has_ipv6);
}

fn addresses(network: &Network, found: &mut Problems) {
    let own = network.addresses.iter().map(|own| own.addr()).collect();
    let shared = [
        ("nat_addresses", &network.nat_addresses),
        ("gateway_addresses", &network.gateway_addresses),
    ];
    for (key, list) in [("addresses", &own)].into_iter().chain(shared) {
        for (index, &address) in list.iter().enumerate() {
            found.address(key!({ key }[index]), address);
            if address.is_multicast() {
                let cause = format_args!("{address} is multicast, so it cannot be a source");
                found.add(key!({ key }[index]), cause, "give a unicast address");
            }
        }
        for (index, address) in repeats(list) {
            let cause = format_args!("{address} is listed twice");
            found.add(key!({ key }[index]), cause, "remove one");
        }
    }
    for ((key, list), name) in shared.into_iter().flat_map(|it| [(it, "IPv4"), (it, "IPv6")]) {
        let count = list.iter().filter(|&&address| family(address) == name).count();
        if count > MAX_NAT_ADDRESSES {
            found.add(
                key,
                format_args!("there are {count} {name} addresses"),
                format_args!("give at most {MAX_NAT_ADDRESSES} of each family"),
            );
        }
    }
}

fn gateways(network: &Network, found: &mut Problems) {
    let on_link = network.routes.iter().filter(|route| route.via.is_none()).map(|route| &route.to);
    let subnets = network.addresses.iter().chain(on_link);
    let gateways = network.gateway_addresses.iter().take(2 * MAX_NAT_ADDRESSES);
    for (index, &gateway) in gateways.enumerate() {
        let is_link_local = matches!(gateway, IpAddr::V6(it) if it.is_unicast_link_local());
        if network.addresses.iter().any(|own| own.addr() == gateway) {
            found.add(
                key!(gateway_addresses[index]),
                format_args!("{gateway} is this replica's own address, which can't fail over"),
                "give a free address of the subnet, the same on all replicas",
            );
        } else if has_source(network, gateway)
            && !is_link_local
            && !subnets.clone().any(|subnet| subnet.contains(&gateway))
        {
            found.add(
                key!(gateway_addresses[index]),
                format_args!("{gateway} is in no subnet of network `{}`", network.name),
                "give a free address of the backends' subnet",
            );
        }
    }
}

fn next_hops(network: &Network, found: &mut Problems) {
    for (index, route) in network.routes.iter().enumerate() {
        let Some(via) = route.via else { continue };
        let key = key!(routes[index].via);
        found.address(key, via);
        let wanted = family(route.to.addr());
        if family(via) != wanted {
            let cause = format_args!("the route to {} has the gateway {via}", route.to);
            found.add(key, cause, format_args!("give an {wanted} gateway"));
        }
    }
    for (index, prefix) in repeats(network.routes.iter().map(|route| route.to.trunc())) {
        let cause = format_args!("there are two routes to {prefix}");
        found.add(key!(routes[index].to), cause, "keep one");
    }
    for (index, neighbor) in network.neighbors.iter().enumerate() {
        found.address(key!(neighbors[index].address), neighbor.address);
        found.mac(key!(neighbors[index].mac), Some(neighbor.mac));
    }
    for (index, address) in repeats(network.neighbors.iter().map(|neighbor| neighbor.address)) {
        let cause = format_args!("{address} is listed twice");
        found.add(key!(neighbors[index].address), cause, "keep one entry");
    }
}
