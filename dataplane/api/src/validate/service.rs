//! Checks of one service against itself and its network.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use super::conflicts::overlaps;
use super::{
    KeyPath, KeyStep, MAX_BACKENDS, Problem, Problems, access, bgp, family, has_source, locality,
    one_of, repeats,
};
use crate::config::{Backend, Mode, Network, PortRange, Protocol, Service};
use crate::key;

const MAX_GROUPS: usize = 256;
pub(super) const TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(5 * 24 * 3600);

/// Checks one service. Keys are relative to it.
pub fn service(networks: &[Network], service: &Service) -> Vec<Problem> {
    let mut found = Problems::default();
    found.name("name", &service.name);
    vips(service, &mut found);
    ports(service, &mut found);
    options(service, &mut found);
    associations(service, &mut found);
    locality::service(service, &mut found);
    groups(service, &mut found);
    backends(service, &mut found);
    access::service(service, &mut found);
    match (service.network_in(networks), service.backend_network_in(networks)) {
        (Some(network), Some(backend_network)) => {
            room_for_ipv6(service, network, &mut found);
            if backend_network.name != network.name {
                room_for_ipv6(service, backend_network, &mut found);
                vips_across(service, backend_network, &mut found);
            }
            needs_of_network(service, backend_network, &mut found);
            bgp::service(service, network, &mut found);
        }
        (None, _) => missing_network("network", &service.network, service, networks, &mut found),
        (_, None) => {
            let name = &service.backend_network;
            missing_network("backend_network", name, service, networks, &mut found);
        }
    }
    found.0
}

fn missing_network(
    key: &'static str,
    name: &Option<String>,
    service: &Service,
    networks: &[Network],
    found: &mut Problems,
) {
    let cause = match name {
        Some(name) => format!("there is no network `{name}`"),
        None => format!("service `{}` has no network", service.name),
    };
    let remedy = match networks {
        [] => "add one under `networks`".into(),
        _ => format!("set `{key}` to {}", one_of(networks.iter().map(|each| &*each.name))),
    };
    found.add(key, cause, remedy);
}

fn vips(service: &Service, found: &mut Problems) {
    if service.vips.is_empty() {
        let cause = format_args!("service `{}` has no VIP", service.name);
        found.add("vips", cause, "give an IPv4 or IPv6 address");
    }
    for (index, &vip) in service.vips.iter().enumerate() {
        found.address(key!(vips[index]), vip);
    }
    for (index, vip) in repeats(&service.vips) {
        found.add(key!(vips[index]), format_args!("{vip} is listed twice"), "keep one");
    }
    for (index, vip) in service.unannounced.iter().enumerate() {
        if !service.vips.contains(vip) {
            let cause = format_args!("{vip} is no VIP of service `{}`", service.name);
            found.add(key!(unannounced[index]), cause, "add it to `vips`, or remove it");
        }
    }
}

fn ports(service: &Service, found: &mut Problems) {
    if service.ports.is_empty() {
        let cause = format_args!("service `{}` has no port", service.name);
        found.add("ports", cause, "give one, such as {protocol: tcp, port: 80}");
    }
    for (index, port) in service.ports.iter().enumerate() {
        if port.port.first == 0 || port.port.first > port.port.last {
            let cause = format_args!("`{}` is not a port", port.port);
            found.add(key!(ports[index].port), cause, "use 1 to 65535");
        }
        let key = key!(ports[index].target_port);
        match port.target_port {
            Some(_) if !service.mode.is_nat() => needs_nat(key, service, found),
            Some(0) => found.add(key, "0 is not a port", "use 1 to 65535"),
            _ => {}
        }
    }
    let claims = service.ports.iter().enumerate();
    for (first, second) in overlaps(claims.map(|(at, port)| (port.protocol, port.port, at))) {
        let (first, port) = (service.ports[first], service.ports[second]);
        found.add(
            key!(ports[second].port),
            format_args!("{} port {} overlaps port {}", port.protocol, port.port, first.port),
            "list each port of a service once",
        );
    }
}

fn needs_nat(key: &[KeyStep], service: &Service, found: &mut Problems) {
    let Service { name, mode, .. } = service;
    let cause = format_args!("service `{name}` is in mode {mode}, which keeps the port");
    found.add(key, cause, "remove it, or use mode dnat or full-nat");
}

fn options(service: &Service, found: &mut Problems) {
    let mode = service.mode;
    if mode.is_nat() && !service.tracking() {
        found.add(
            "tracking",
            format_args!("mode {mode} needs the connection table to translate replies"),
            "remove `tracking: false`, or use dsr or a tunnel mode",
        );
    }
    if let Some(timeout) = service.idle_timeout.filter(|span| !TIMEOUTS.contains(&span.0)) {
        found.add("idle_timeout", format_args!("{timeout} is out of range"), "use 1s to 5d");
    }
    match service.gue_port {
        Some(_) if mode != Mode::Gue => {
            let cause = format_args!("mode {mode} sends no GUE");
            found.add("gue_port", cause, "remove it, or use mode gue");
        }
        Some(0) => found.add("gue_port", "0 is not a port", "use 1 to 65535"),
        _ => {}
    }
}

fn associations(service: &Service, found: &mut Problems) {
    let key = match &service.association_group {
        Some(group) => {
            found.name("association_group", group);
            "association_group"
        }
        None if service.multihoming() => "multihoming",
        None => return,
    };
    if !service.multihoming() {
        let cause = "`multihoming: false` contradicts `association_group`, which implies it";
        found.add("multihoming", cause, "remove one of the two");
    }
    if !service.ports.iter().any(|port| port.protocol == Protocol::Sctp) {
        let cause = format_args!("service `{}` has no SCTP port", service.name);
        found.add(key, cause, format_args!("add one, or remove `{key}`"));
    }
    if !service.tracking() {
        let cause = "the paths of an association are matched through the connection table";
        found.add(key, cause, format_args!("remove `tracking: false` or `{key}`"));
    }
}

fn groups(service: &Service, found: &mut Problems) {
    found.count("groups", "groups", service.groups.len(), MAX_GROUPS);
    for (index, group) in service.groups.iter().enumerate() {
        found.name(key!(groups[index].name), &group.name);
    }
    for (index, name) in repeats(service.groups.iter().map(|group| &group.name)) {
        let cause = format_args!("service `{}` has two groups called `{name}`", service.name);
        found.add(key!(groups[index].name), cause, "keep one");
    }
}

fn membership(service: &Service, backend: &Backend, found: &mut Problems) {
    if service.groups.len() > MAX_GROUPS {
        return;
    }
    let names = || service.groups.iter().map(|group| group.name.as_str());
    let cause = match &backend.group {
        Some(name) if names().any(|known| known == name) => return,
        Some(name) => format!("service `{}` has no group `{name}`", service.name),
        None if service.groups.is_empty() => return,
        None => format!("backend `{}` is in none of the service's groups", backend.identity()),
    };
    let remedy = match service.groups.is_empty() {
        true => "list it under the service's `groups`".into(),
        false => format!("set `group` to {}", one_of(names())),
    };
    found.add("group", cause, remedy);
}

fn backends(service: &Service, found: &mut Problems) {
    found.count("backends", "backends", service.backends.len(), MAX_BACKENDS);
    let vips = one_of_each_family(&service.vips);
    let ports = covered_ports(service);
    for (index, each) in service.backends.iter().enumerate() {
        if found.is_full() {
            return;
        }
        found.under(key!(backends[index]), |found| {
            backend(service, &ports, each, found);
            backend_addresses(service.mode, &vips, each, found);
        });
    }
    let identities = service.backends.iter().map(Backend::identity);
    for (index, identity) in repeats(identities).filter(|(_, identity)| !identity.is_empty()) {
        found.add(
            key!(backends[index].name),
            format_args!("service `{}` has two backends called `{identity}`", service.name),
            "give each its own `name`, or remove one",
        );
    }
}

/// The service's ports of all protocols, in order, as ranges that don't overlap.
fn covered_ports(service: &Service) -> Vec<PortRange> {
    let mut ranges: Vec<_> = service.ports.iter().map(|port| port.port).collect();
    ranges.sort_unstable();
    ranges.dedup_by(|later, earlier| {
        let overlaps = later.first <= earlier.last;
        if overlaps {
            earlier.last = earlier.last.max(later.last);
        }
        overlaps
    });
    ranges
}

fn backend(service: &Service, ports: &[PortRange], backend: &Backend, found: &mut Problems) {
    if let Some(name) = &backend.name {
        found.name("name", name);
    }
    found.mac("mac", backend.mac);
    if !backend.target_ports.is_empty() && !service.mode.is_nat() {
        needs_nat(key!(target_ports), service, found);
    }
    for (&port, &target) in &backend.target_ports {
        let key = || KeyPath::from(key!(target_ports.{port.to_string()}));
        let nearest = ports.get(ports.partition_point(|range| range.last < port));
        if !nearest.is_some_and(|range| range.contains(port)) {
            let cause = format_args!("service `{}` has no port {port}", service.name);
            found.add(key(), cause, "write the service's port first, then the backend's");
        } else if target == 0 {
            found.add(key(), "0 is not a port", "use 1 to 65535");
        }
    }
    membership(service, backend, found);
    locality::topology(&backend.topology, found);
}

fn backend_addresses(mode: Mode, vips: &[IpAddr], backend: &Backend, found: &mut Problems) {
    for (index, &address) in backend.addresses.iter().enumerate() {
        found.address(key!(addresses[index]), address);
    }
    if mode == Mode::Dsr && backend.mac.is_some() {
        return;
    }
    let or_mac = if mode == Mode::Dsr { ", or its `mac`" } else { "" };
    if backend.addresses.is_empty() {
        let cause = format_args!("the backend has no address, which mode {mode} needs");
        found.add("addresses", cause, format_args!("give its `addresses`{or_mac}"));
    } else if !mode.is_tunnel() {
        for &vip in vips.iter().filter(|&&vip| !has_family(&backend.addresses, vip)) {
            let (name, family) = (backend.identity(), family(vip));
            found.add(
                "addresses",
                format_args!("backend `{name}` has no {family} address, but the VIP is {vip}"),
                format_args!("give its {family} address{or_mac}, or use a tunnel mode"),
            );
        }
    }
}

fn room_for_ipv6(service: &Service, network: &Network, found: &mut Problems) {
    if let Some(vip) = service.vips.iter().find(|vip| vip.is_ipv6() && network.mtu() < 1280) {
        let name = &network.name;
        let cause = format_args!("network `{name}` has an MTU too small for the VIP {vip}");
        found.add("vips", cause, "raise its `mtu` to 1280 or more");
    }
}

/// The VIPs are served on the backends' network too.
fn vips_across(service: &Service, network: &Network, found: &mut Problems) {
    let own = network.addresses.iter().map(|own| own.addr());
    let shared = network.nat_addresses.iter().chain(&network.gateway_addresses).copied();
    let taken: HashSet<IpAddr> = own.chain(shared).collect();
    for (index, vip) in service.vips.iter().enumerate().filter(|(_, vip)| taken.contains(vip)) {
        found.add(
            key!(vips[index]),
            format_args!("{vip} is also the balancer's address on network `{}`", network.name),
            "give the service another VIP, or that network another address",
        );
    }
}

/// What the backends' network must have.
fn needs_of_network(service: &Service, network: &Network, found: &mut Problems) {
    let (mode, name) = (service.mode, &network.name);
    for vip in one_of_each_family(&service.vips) {
        if mode == Mode::FullNat
            && !has_source(network, vip)
            && !has_family(&network.nat_addresses, vip)
        {
            found.add(
                "mode",
                format_args!("full-nat needs an {} source on network `{name}`", family(vip)),
                "add one to the network's `addresses` or `nat_addresses`",
            );
        }
        if !mode.is_tunnel() {
            continue;
        }
        let mut far_ends = service.backends.iter().filter_map(|backend| {
            let alike = backend.addresses.iter().find(|&&address| family(address) == family(vip));
            alike.or(backend.addresses.first()).copied()
        });
        if let Some(far_end) = far_ends.find(|&far_end| !has_source(network, far_end)) {
            found.add(
                "mode",
                format_args!("the {mode} tunnel to {far_end} has no source on network `{name}`"),
                format_args!("add an {} address to the network's `addresses`", family(far_end)),
            );
        }
    }
    found.0.extend(super::health_check(service, network));
    // Both VIP families may lead to the same far end.
    found.0.dedup();
}

fn has_family(addresses: &[IpAddr], like: IpAddr) -> bool {
    addresses.iter().any(|address| address.is_ipv4() == like.is_ipv4())
}

fn one_of_each_family(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let first = |ipv4| addresses.iter().copied().find(|address| address.is_ipv4() == ipv4);
    [true, false].into_iter().filter_map(first).collect()
}
