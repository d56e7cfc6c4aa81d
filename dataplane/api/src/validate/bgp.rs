//! Checks of the networks that announce by BGP, and of the services on them.

use std::collections::HashMap;
use std::time::Duration;

use super::{KeyStep, Problems, family, has_source, repeats};
use crate::config::{Announce, Bgp, Mode, Network, Service};
use crate::key;

const HOLD_TIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(3)..=Duration::from_secs(u16::MAX as u64);
const BFD_INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(20)..=Duration::from_secs(10);

/// Keys are relative to the network.
pub fn network(network: &Network, found: &mut Problems) {
    match (network.announce, &network.bgp) {
        (Announce::Bgp, Some(bgp)) => {
            session(bgp, found);
            peers(network, bgp, found);
        }
        (Announce::Bgp, None) => found.add(
            "announce",
            "`bgp` needs routers to announce to",
            "add `bgp: {local_asn: 64512, peers: [{address: ROUTER, asn: 64513, bfd: true}]}`",
        ),
        (other, Some(_)) => found.add(
            "bgp",
            format_args!("the network has `announce: {other}`, which speaks no BGP"),
            "set `announce: bgp`, or remove `bgp`",
        ),
        (_, None) => {}
    }
}

fn session(bgp: &Bgp, found: &mut Problems) {
    asn(key!(bgp.local_asn), bgp.local_asn, found);
    if bgp.router_id.is_some_and(|id| id.is_unspecified()) {
        found.add(key!(bgp.router_id), "0.0.0.0 is no router id", "give another, or leave it out");
    }
    if let Some(span) = bgp.hold_time.filter(|span| !HOLD_TIMES.contains(&span.0)) {
        found.add(key!(bgp.hold_time), format_args!("{span} is out of range"), "use 3s to 18h");
    }
    if let Some(span) = bgp.bfd_interval.filter(|span| !BFD_INTERVALS.contains(&span.0)) {
        let cause = format_args!("{span} is out of range");
        found.add(key!(bgp.bfd_interval), cause, "use 20ms to 10s");
    }
}

fn asn(key: &[KeyStep], asn: u32, found: &mut Problems) {
    if asn == 0 {
        found.add(key, "0 is not an AS number", "use one such as the private 64512 to 65534");
    }
}

fn peers(network: &Network, bgp: &Bgp, found: &mut Problems) {
    if bgp.peers.is_empty() {
        found.add(key!(bgp.peers), "there is no peer", "give a router's `address` and `asn`");
    }
    for (index, peer) in bgp.peers.iter().enumerate() {
        asn(key!(bgp.peers[index].asn), peer.asn, found);
        let (key, address) = (key!(bgp.peers[index].address), peer.address);
        found.address(key, address);
        let own = &network.addresses;
        let mut prefixes = own.iter().chain(network.routes.iter().map(|route| &route.to));
        if address.is_multicast() || address.is_loopback() {
            found.add(key, format_args!("{address} cannot be a router's"), "give its own address");
        } else if own.iter().any(|own| own.addr() == address) {
            found.add(key, format_args!("{address} is the balancer's own"), "give the router's");
        } else if !has_source(network, address) {
            found.add(
                key,
                format_args!("the session with {address} has no source"),
                format_args!("add an {} address to the network's `addresses`", family(address)),
            );
        } else if !prefixes.any(|prefix| prefix.contains(&address)) {
            let cause = format_args!("the network has no route to {address}");
            found.add(key, cause, "add one to its `routes`");
        }
    }
    for (index, address) in repeats(bgp.peers.iter().map(|peer| peer.address)) {
        let cause = format_args!("{address} is listed twice");
        found.add(key!(bgp.peers[index].address), cause, "keep one entry");
    }
}

/// One kernel holds the sessions of all networks, and tells them apart by their addresses.
pub fn sources(networks: &[Network], found: &mut Problems) {
    let mut users = HashMap::new();
    for (index, network) in networks.iter().enumerate().filter(|(_, each)| each.bgp.is_some()) {
        for (at, own) in network.addresses.iter().map(|own| own.addr()).enumerate() {
            let other = *users.entry(own).or_insert(index);
            if other != index {
                found.add(
                    key!(networks[index].addresses[at]),
                    format_args!("network `{}` speaks BGP from {own} too", networks[other].name),
                    "give each network that announces by BGP addresses of its own",
                );
            }
        }
    }
}

/// Keys are relative to the service.
pub fn service(service: &Service, network: &Network, found: &mut Problems) {
    if network.announce != Announce::Bgp {
        return;
    }
    let name = &network.name;
    if service.mode == Mode::Dnat {
        found.add(
            "mode",
            format_args!(
                "dnat needs both directions to pass one replica, but network `{name}` has \
                 `announce: bgp`, under which ECMP spreads them"
            ),
            "use dsr, a tunnel mode or full-nat, or a network with `announce: arp`",
        );
    }
    if let Some(&vip) = service.vips.iter().find(|&&vip| !has_source(network, vip)) {
        found.add(
            "vips",
            format_args!("the BGP route to {vip} has no next hop on network `{name}`"),
            format_args!("add an {} address to the network's `addresses`", family(vip)),
        );
    }
}
