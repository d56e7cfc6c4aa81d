//! Says why a session is down, from BIRD's last error and the handshakes that have passed the tap.

use std::net::IpAddr;

use sidelane_api::config::{Bgp, BgpPeer};
use sidelane_engine::election::{HandshakeSegment, HandshakeStep};

/// The first call is lost while the neighbour is resolved, and the latest may be on its way.
const IGNORED_CALLS: u32 = 3;

/// What has passed between the kernel and one router since their session was last up.
#[derive(Clone, Copy, Default)]
pub struct Handshakes {
    /// Each side's calls since the other last answered one.
    own_calls: u32,
    routers_calls: u32,
    router_signs: Option<bool>,
    router_refuses: bool,
}

impl Handshakes {
    pub fn note_sent(&mut self, segment: &HandshakeSegment) {
        match segment.step {
            HandshakeStep::Call => self.own_calls = self.own_calls.saturating_add(1),
            HandshakeStep::Accept => self.routers_calls = 0,
            HandshakeStep::Refuse => {}
        }
    }

    pub fn note_received(&mut self, segment: &HandshakeSegment) {
        match segment.step {
            HandshakeStep::Call => self.routers_calls = self.routers_calls.saturating_add(1),
            HandshakeStep::Accept => (self.own_calls, self.router_refuses) = (0, false),
            HandshakeStep::Refuse => (self.own_calls, self.router_refuses) = (0, true),
        }
        if segment.step != HandshakeStep::Refuse {
            self.router_signs = Some(segment.is_signed);
        }
    }
}

/// `silent_neighbor` gives the next hop to the router, if that doesn't answer ARP or NDP.
pub fn why_down(
    bgp: &Bgp,
    peer: &BgpPeer,
    handshakes: Handshakes,
    error: Option<&str>,
    silent_neighbor: impl FnOnce() -> Option<IpAddr>,
) -> Option<String> {
    let Handshakes { own_calls, routers_calls, router_signs, router_refuses } = handshakes;
    let (is_ignored, signs) = (own_calls >= IGNORED_CALLS, peer.password_file.is_some());
    let unresolved = is_ignored.then(silent_neighbor).flatten().map(|neighbor| {
        let protocol = if neighbor.is_ipv4() { "ARP" } else { "NDP" };
        format!("{neighbor} does not answer {protocol}; check the address, the link and the VLAN")
    });
    let of_handshakes = match (signs, router_signs) {
        (false, Some(true)) => Some("the router uses a password; give the peer the same one"),
        (true, Some(false)) => Some("the router uses no password; give it this peer's"),
        (true, Some(true)) if routers_calls >= IGNORED_CALLS => {
            Some("the router uses another password; give both sides the same")
        }
        (true, _) if is_ignored => Some(
            "the router does not answer; check that it has this replica as a neighbour with the \
             same password, and that no filter blocks port 179",
        ),
        (false, _) if is_ignored => Some(
            "the router does not answer; check whether it wants a password, or a filter blocks \
             port 179",
        ),
        _ => router_refuses
            .then_some("the router refuses the connection; check that it runs BGP on this address"),
    };
    let meaning = unresolved.or(of_handshakes.map(Into::into));
    match (meaning.or_else(|| meaning_of(error?, bgp, peer)), error) {
        (Some(meaning), Some(error)) => Some(format!("{meaning} (last error: {error})")),
        (meaning, error) => meaning.or(error.map(Into::into)),
    }
}

fn meaning_of(error: &str, bgp: &Bgp, peer: &BgpPeer) -> Option<String> {
    let (is_routers, says) = (error.starts_with("Received"), |words| error.contains(words));
    Some(if says("Bad peer AS") && is_routers {
        let own = bgp.local_asn;
        format!("the router expects another AS than {own}; correct `local_asn`, or the router")
    } else if says("Bad peer AS") {
        format!("the router is not in AS {}; correct the peer's `asn`", peer.asn)
    } else if says("Bad BGP identifier") {
        "the router id is taken; set another `router_id`".into()
    } else if says("Unacceptable hold time") {
        "the router wants a longer hold time; raise `hold_time`".into()
    } else if says("Hold timer expired") {
        "one side heard nothing for the hold time; check the link and the router's load".into()
    } else if says("BFD") {
        "BFD lost the router; check the link, or raise `bfd_interval` if a side is busy".into()
    } else if says("Required capability missing") {
        "the sides share no address family; activate this one on the router".into()
    } else if says("Maximum number of prefixes") && is_routers {
        "the router takes fewer routes than there are VIPs; raise its prefix limit".into()
    } else if says("Administrative shutdown") && is_routers {
        "the session is shut down on the router; enable it there".into()
    } else if ["Connection closed", "Connection reset", "Connection rejected"].into_iter().any(says)
    {
        "the router hangs up; check that it has this replica's address as a neighbour".into()
    } else {
        return None;
    })
}
