//! How a ServiceNetwork's VIPs are announced.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use sidelane_api::config::{Announce, Bgp, BgpPeer, Community, Span};

use super::objects;

/// As in a Secret of the type `kubernetes.io/basic-auth`.
const PASSWORD_ENTRY: &str = "password";

/// `left_out` takes each part that can't be used, and its remedy. A peer's `password_file` is
/// relative to the directory in which a balancer has its Secrets mounted.
pub fn announcement(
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
    let mut peers = Vec::new();
    for each in &written.peers {
        match peer(each, &peers) {
            Ok(peer) => peers.push(peer),
            Err(remedy) => left_out(format!("the BGP peer {}", each.address), remedy),
        }
    }
    if peers.is_empty() {
        let remedy = "give `bgp` with localASN and peers; until then no VIP is announced";
        left_out("`announce: bgp`".into(), remedy);
        return (Announce::None, None);
    }
    // Without one such as no-export, the routes could spread further than they were meant to.
    let communities = match written.communities.iter().map(|it| it.parse::<Community>()).collect() {
        Ok(communities) => communities,
        Err(mistake) => {
            left_out(
                "`announce: bgp`".into(),
                &format!("{mistake}; until then no VIP is announced"),
            );
            return (Announce::None, None);
        }
    };
    let seconds = |count: Option<u64>| count.map(Duration::from_secs).map(Span);
    let mut bgp = Bgp {
        local_asn: written.local_asn,
        router_id: None,
        hold_time: seconds(written.hold_time_seconds),
        bfd_interval: written.bfd_interval_milliseconds.map(Duration::from_millis).map(Span),
        graceful_restart: written.graceful_restart,
        restart_time: seconds(written.restart_time_seconds),
        communities,
        med: written.med,
        prepend: written.prepend,
        learn_routes: written.learn_routes,
        peers,
    };
    if bgp.prepend() > 0 && !bgp.has_external_peer() {
        bgp.prepend = None;
        left_out("`bgp.prepend`".into(), "all peers are in the balancer's own AS, so use `med`");
    }
    if bgp.graceful_restart == Some(false) && bgp.restart_time.take().is_some() {
        left_out("`bgp.restartTimeSeconds`".into(), "remove it, or `gracefulRestart: false`");
    }
    (Announce::Bgp, Some(bgp))
}

fn peer(written: &objects::BgpPeer, earlier: &[BgpPeer]) -> Result<BgpPeer, &'static str> {
    let is_usable = |address: &IpAddr| {
        !(address.is_unspecified() || address.is_multicast() || address.is_loopback())
            && earlier.iter().all(|peer| peer.address != *address)
    };
    let address = written.address.parse::<IpAddr>().ok().map(|address| address.to_canonical());
    let address = address.filter(is_usable).ok_or("list each router's address once")?;
    let secret = written.password_secret.as_deref();
    if secret.is_some_and(|name| name.contains('/') || !name.starts_with(char::is_alphanumeric)) {
        return Err("make its passwordSecret the name of a Secret in the balancer's namespace");
    }
    let password_file = secret.map(|name| Path::new(name).join(PASSWORD_ENTRY));
    Ok(BgpPeer { address, asn: written.asn, bfd: written.bfd, password_file })
}
