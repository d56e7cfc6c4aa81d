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
const RESTART_TIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Bgp::LONGEST_RESTART;
/// With these, a route's attributes stay well within one message.
const MOST_COMMUNITIES: usize = 100;
const MOST_PREPENDED: u8 = 16;

/// Keys are relative to the network.
pub fn network(network: &Network, found: &mut Problems) {
    match (network.announce, &network.bgp) {
        (Announce::Bgp, Some(bgp)) => {
            session(bgp, found);
            attributes(bgp, found);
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
    if let Some(span) = bgp.restart_time {
        let key = key!(bgp.restart_time);
        if bgp.graceful_restart == Some(false) {
            found.add(key, "graceful restart is off", "remove this, or `graceful_restart: false`");
        } else if !RESTART_TIMES.contains(&span.0) {
            found.add(key, format_args!("{span} is out of range"), "use 1s to 1h");
        }
    }
}

fn attributes(bgp: &Bgp, found: &mut Problems) {
    let count = bgp.communities.len();
    if count > MOST_COMMUNITIES {
        let cause = format_args!("{count} communities are more than {MOST_COMMUNITIES}");
        found.add(key!(bgp.communities), cause, "keep those that the routers act on");
    }
    if bgp.prepend() > MOST_PREPENDED {
        let cause = format_args!("{} is out of range", bgp.prepend());
        found.add(key!(bgp.prepend), cause, format_args!("use 0 to {MOST_PREPENDED}"));
    } else if bgp.prepend() > 0 && !bgp.has_external_peer() {
        let cause = "all peers are in the balancer's own AS, and would take the path for a loop";
        found.add(key!(bgp.prepend), cause, "use `med` or a community instead");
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
        if peer.password_file.as_ref().is_some_and(|path| path.file_name().is_none()) {
            let remedy = "give the path of a file that holds the password";
            found.add(key!(bgp.peers[index].password_file), "this names no file", remedy);
        }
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

/// The kernel keeps one password for each address that may call, whatever its network.
pub fn passwords(networks: &[Network], found: &mut Problems) {
    let mut first = HashMap::new();
    for (index, network) in networks.iter().enumerate() {
        for (at, peer) in network.bgp.iter().flat_map(|bgp| &bgp.peers).enumerate() {
            let (address, is_signed) = (peer.address, peer.password_file.is_some());
            let (other, was_signed) = *first.entry(address).or_insert((index, is_signed));
            if other != index && (is_signed || was_signed) {
                found.add(
                    key!(networks[index].bgp.peers[at].address),
                    format_args!(
                        "network `{}` has a peer {address} too, and a password would hold for both",
                        networks[other].name
                    ),
                    "peer with another address of one router, or give each network its own balancer",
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
