//! How a ServiceNetwork's VIPs are announced.

use std::net::IpAddr;
use std::time::Duration;

use sidelane_api::config::{Announce, Bgp, BgpPeer, Span};

use super::objects;

/// `left_out` takes each part that can't be used, and its remedy.
pub fn read(
    announce: Announce,
    written: Option<objects::Bgp>,
    left_out: &mut impl FnMut(String, &str),
) -> (Announce, Option<Bgp>) {
    if announce != Announce::Bgp {
        if written.is_some() {
            left_out("`bgp`".into(), "set `announce: bgp`, or remove it");
        }
        return (announce, None);
    }
    let written = written.unwrap_or_default();
    let mut peers = Vec::<BgpPeer>::new();
    for objects::BgpPeer { address: text, asn, bfd } in written.peers {
        let is_usable = |address: &IpAddr| {
            !(address.is_unspecified() || address.is_multicast() || address.is_loopback())
                && peers.iter().all(|peer| peer.address != *address)
        };
        match text.parse::<IpAddr>().ok().map(|address| address.to_canonical()).filter(is_usable) {
            Some(address) => peers.push(BgpPeer { address, asn, bfd }),
            None => left_out(format!("the BGP peer {text}"), "list each router's address once"),
        }
    }
    if peers.is_empty() {
        let remedy = "give `bgp` with localASN and peers; until then no VIP is announced";
        left_out("`announce: bgp`".into(), remedy);
        return (Announce::None, None);
    }
    let bgp = Bgp {
        local_asn: written.local_asn,
        router_id: None,
        hold_time: written.hold_time_seconds.map(Duration::from_secs).map(Span),
        bfd_interval: written.bfd_interval_milliseconds.map(Duration::from_millis).map(Span),
        peers,
    };
    (Announce::Bgp, Some(bgp))
}
