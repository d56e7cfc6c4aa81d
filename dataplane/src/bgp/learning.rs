//! `learn_routes`: which of BIRD's routes a network uses, and when it has heard them all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use sidelane_api::config::{Bgp, Network};
use sidelane_api::messages::BgpState;
use sidelane_engine::{Learned, LearnedRoute, LearnedRoutes};

use super::bird::Bird;
use super::bird_reports::{BirdRoute, BirdSessions};
use super::{bird_config, tap};

/// BIRD doesn't tell when a router has sent its last route, so a pause of this length must.
const QUIET: Duration = Duration::from_millis(500);
/// A router may have no route to send, or never pause.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// One network's.
#[derive(Default)]
pub struct Learner {
    /// What BIRD's routes were last read under. They are read again when either differs.
    network: Network,
    activity: Option<Vec<String>>,
    /// IPv4's and IPv6's.
    families: [Family; 2],
    learned: Learned,
}

#[derive(Default)]
struct Family {
    /// What BIRD has, and since when.
    heard: Arc<[LearnedRoute]>,
    changed: Option<Instant>,
    up_since: Option<Instant>,
    used: Arc<[LearnedRoute]>,
    /// Until when `used` stands in for the routes of a BIRD that has gone.
    kept_until: Option<Instant>,
    is_complete: bool,
}

impl Learner {
    /// Gives what the engine must know, if that has changed. Without `sessions`, BIRD has gone.
    pub fn update(
        &mut self,
        network: &Network,
        bird: &mut Bird,
        sessions: Option<&BirdSessions>,
        now: Instant,
    ) -> Option<Learned> {
        let bgp = network.bgp.as_ref()?;
        let has_heard = sessions.is_some_and(|it| self.listen(network, bgp, bird, it, now).is_ok());
        if !has_heard && self.activity.take().is_some() {
            let is_graceful = bgp.graceful_restart != Some(false);
            let until = if is_graceful { now + bgp.restart_time() } else { now };
            self.families.iter_mut().for_each(|family| family.lose_bird(until));
        }
        let has_new_routes = self.families.each_mut().map(|it| it.advance(now)).contains(&true);
        if has_new_routes {
            let routes = self.families.iter().flat_map(|family| &*family.used).copied();
            self.learned.routes = Arc::new(LearnedRoutes::new(routes.collect()));
        }
        let is_complete = self.families.each_ref().map(|family| family.is_complete);
        let was_complete = std::mem::replace(&mut self.learned.is_complete, is_complete);
        (has_new_routes || was_complete != is_complete).then(|| self.learned.clone())
    }

    /// Whether a router may still be sending its first routes.
    pub fn is_busy(&self) -> bool {
        self.families.iter().any(|family| family.up_since.is_some() && !family.is_complete)
    }

    fn listen(
        &mut self,
        network: &Network,
        bgp: &Bgp,
        bird: &mut Bird,
        sessions: &BirdSessions,
        now: Instant,
    ) -> Result<()> {
        let tap = tap::name(network);
        let addresses = bgp.peers.iter().map(|peer| peer.address);
        let peers: HashMap<_, _> =
            addresses.clone().map(|peer| (bird_config::session_name(&tap, peer), peer)).collect();
        let session = |peer| sessions.get(&bird_config::session_name(&tap, peer));
        let activity = addresses.clone().filter_map(session).map(|it| it.activity.clone());
        let activity = Some(activity.collect());
        let is_outdated = self.activity != activity || self.network != *network;
        for (family, ipv4) in self.families.iter_mut().zip([true, false]) {
            let carriers = addresses.clone().filter(|&it| bird_config::carries(network, it, ipv4));
            let is_up = carriers.filter_map(session).any(|it| it.state == BgpState::Established);
            family.note_sessions(is_up, now);
            if is_outdated {
                let routes = bird.routes(&bird_config::table(&tap, ipv4))?;
                let usable =
                    |route: BirdRoute| usable(network, &route, *peers.get(&route.session)?);
                family.hear(routes.into_iter().filter_map(usable).collect(), now);
            }
        }
        if is_outdated {
            (self.network, self.activity) = (network.clone(), activity);
        }
        Ok(())
    }
}

impl Family {
    fn note_sessions(&mut self, is_up: bool, now: Instant) {
        if is_up {
            self.up_since.get_or_insert(now);
        } else if self.up_since.take().is_some() {
            self.kept_until = None;
        }
    }

    fn hear(&mut self, mut routes: Vec<LearnedRoute>, now: Instant) {
        routes.sort_by_key(|route| route.to);
        if *self.heard != *routes {
            (self.heard, self.changed) = (routes.into(), Some(now));
        }
    }

    fn lose_bird(&mut self, until: Instant) {
        (self.heard, self.up_since) = (Arc::default(), None);
        self.kept_until.get_or_insert(until);
    }

    /// Returns whether `used` has changed.
    fn advance(&mut self, now: Instant) -> bool {
        let is_quiet = !self.heard.is_empty() && self.changed.is_some_and(|it| now - it >= QUIET);
        let has_all = self.up_since.is_some_and(|since| is_quiet || now - since >= LONGEST_WAIT);
        self.kept_until.take_if(|until| has_all || *until <= now);
        if self.kept_until.is_some() {
            return false;
        }
        // BIRD keeps the routes of a router that restarts gracefully.
        let has_source = self.up_since.is_some() || !self.heard.is_empty();
        self.is_complete = has_all || self.is_complete && has_source;
        let before = std::mem::replace(&mut self.used, self.heard.clone());
        !Arc::ptr_eq(&before, &self.used) && before != self.used
    }
}

/// The route with a neighbour as its gateway, unless the configuration overrides it.
fn usable(network: &Network, route: &BirdRoute, peer: IpAddr) -> Option<LearnedRoute> {
    let to = route.to;
    // A router that has a host route for a backend must not draw it off the link.
    if network.addresses.iter().any(|own| own.contains(&to))
        || network.routes.iter().any(|configured| configured.to.trunc() == to)
    {
        return None;
    }
    let is_neighbor = |hop: &IpAddr| match hop {
        IpAddr::V6(hop) if hop.is_unicast_link_local() => true,
        _ => network.addresses.iter().any(|own| own.contains(hop)),
    };
    let routed = |hop: IpAddr| {
        let fitting = network.routes.iter().filter(|configured| configured.to.contains(&hop));
        Some(fitting.max_by_key(|configured| configured.to.prefix_len())?.via.unwrap_or(hop))
    };
    let is_own = |hop: &IpAddr| network.addresses.iter().any(|own| own.addr() == *hop);
    let is_sound = |hop: &IpAddr| {
        hop.is_ipv4() == to.addr().is_ipv4() && !hop.is_unspecified() && !is_own(hop)
    };
    // Within an AS the next hop may be far away. The peer knows the way there.
    let mut hops = route.next_hops.iter().copied().chain([peer]).filter(is_sound);
    let via = hops.clone().find(is_neighbor).or_else(|| hops.find_map(routed))?;
    Some(LearnedRoute { to, via, peer })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(to: &str) -> LearnedRoute {
        let via = [10, 1, 0, 1].into();
        LearnedRoute { to: to.parse().unwrap(), via, peer: via }
    }

    #[test]
    fn a_family_is_complete_after_a_pause_and_outlasts_bird_for_a_while() {
        let (start, mut family) = (Instant::now(), Family::default());
        let at = |seconds| start + Duration::from_secs_f64(seconds);
        let look = |family: &mut Family, seconds| {
            family.advance(at(seconds));
            (family.used.len(), family.is_complete)
        };
        assert_eq!(look(&mut family, 60.0), (0, false));
        family.note_sessions(true, at(60.0));
        assert_eq!(look(&mut family, 62.0), (0, false));
        family.hear(vec![route("10.2.0.0/24"), route("10.3.0.0/24")], at(62.0));
        assert_eq!(look(&mut family, 62.1), (2, false));
        assert_eq!(look(&mut family, 62.6), (2, true));

        family.lose_bird(at(80.0));
        family.note_sessions(true, at(72.0));
        family.hear(vec![route("10.2.0.0/24")], at(72.0));
        assert_eq!(look(&mut family, 72.1), (2, true));
        assert_eq!(look(&mut family, 72.6), (1, true));

        family.lose_bird(at(90.0));
        assert_eq!(look(&mut family, 89.0), (1, true));
        assert_eq!(look(&mut family, 90.0), (0, false));
        family.note_sessions(true, at(91.0));
        assert_eq!(look(&mut family, 96.0), (0, true));

        family.hear(vec![route("10.2.0.0/24")], at(97.0));
        assert_eq!(look(&mut family, 97.0), (1, true));
        family.lose_bird(at(200.0));
        family.note_sessions(true, at(98.0));
        family.note_sessions(false, at(98.2));
        assert_eq!(look(&mut family, 98.2), (0, false));
    }

    #[test]
    fn a_gateway_is_always_a_neighbour() {
        let network = serde_json::json!({
            "name": "lan",
            "addresses": ["10.1.0.2/24", "fd00:1::2/64"],
            "routes": [{"to": "10.9.0.0/16", "via": "10.1.0.9"}],
        });
        let network = serde_json::from_value(network).unwrap();
        for (to, next_hops, peer, via) in [
            ("0.0.0.0/0", "10.1.0.7", "10.1.0.1", Some("10.1.0.7")),
            ("0.0.0.0/0", "10.9.0.1", "10.1.0.1", Some("10.1.0.1")),
            ("0.0.0.0/0", "10.1.0.2", "10.1.0.1", Some("10.1.0.1")),
            ("0.0.0.0/0", "10.8.0.1", "10.9.0.1", Some("10.1.0.9")),
            ("::/0", ":: fe80::1", "10.1.0.1", Some("fe80::1")),
            ("::/0", "::ffff:10.1.0.1", "10.1.0.1", None),
            ("10.1.0.101/32", "10.1.0.1", "10.1.0.1", None),
            ("10.9.0.0/16", "10.1.0.1", "10.1.0.1", None),
        ] {
            let next_hops = next_hops.split(' ').map(|hop| hop.parse().unwrap()).collect();
            let route = BirdRoute { to: to.parse().unwrap(), session: String::new(), next_hops };
            let found = usable(&network, &route, peer.parse().unwrap());
            assert_eq!(found.map(|it| it.via.to_string()).as_deref(), via, "{route:?}");
        }
    }
}
