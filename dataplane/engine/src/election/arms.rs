//! The networks between which services cross, and how well this replica reaches each of them.
//!
//! A dead link is certain. A cut beyond the link is only suspected, since a replica that misses
//! its peer on one arm can't tell which of the two is cut off. So it asks its next hops there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use sidelane_api::config::Mac;

use super::membership::Membership;
use super::rules::LISTENING;
use crate::Time;
use crate::neighbor::solicitation;
use crate::neighbor_table::Neighbor;
use crate::snapshot::{Network, NetworkId, Networks, Tables};
use crate::steer::Shared;
use crate::wire::address::family;

/// Next hops are asked this often while an answer is awaited, and after this many rounds without
/// one the arm is silent.
const ROUND: Duration = Duration::from_millis(200);
const ROUNDS: u32 = 4;
/// The pause between rounds once the outcome is known.
const REST: Duration = Duration::from_secs(2);
const MOST_NEXT_HOPS: usize = 16;

/// How well a replica reaches an arm, from worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// The link is down or has only just come back, or its routes are not learned yet.
    Lost,
    /// Nobody answers there, one family's routes are not learned yet, or the flows that it missed
    /// while the link was down are overdue.
    Doubtful,
    #[default]
    Whole,
}

impl Reach {
    /// Why traffic that needs the arm is better off elsewhere.
    pub fn complaint(self) -> Option<&'static str> {
        match self {
            Self::Lost => Some("it has lost an arm"),
            Self::Doubtful => Some("one of its arms is in doubt"),
            Self::Whole => None,
        }
    }
}

/// What the addresses on other networks depend on.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ArmState {
    pub reach: Reach,
    /// By family: whether the network has NAT addresses, and this replica none of them.
    pub lacks_nat_source: [bool; 2],
}

#[derive(Default)]
struct Arm {
    state: ArmState,
    /// The networks to and from which services cross.
    partners: BTreeSet<NetworkId>,
    next_hops: BTreeSet<IpAddr>,
    /// Whether it has yet to learn the routes of a family that crosses.
    awaits_routes: bool,
    /// From the loss of the link until the replica has caught up: when it was last seen down.
    link_lost: Option<Time>,
    /// The rounds of asking since the last answer, and when the next is due.
    unanswered: u32,
    next_round: Time,
}

#[derive(Default)]
pub struct Arms(BTreeMap<NetworkId, Arm>);

impl Arms {
    pub fn contains(&self, network: NetworkId) -> bool {
        self.0.contains_key(&network)
    }

    pub fn state(&self, network: NetworkId) -> ArmState {
        self.0.get(&network).map(|arm| arm.state).unwrap_or_default()
    }

    pub fn awaits_routes(&self, network: NetworkId) -> bool {
        self.0.get(&network).is_some_and(|arm| arm.awaits_routes)
    }

    pub fn partners(&self, network: NetworkId) -> impl Iterator<Item = NetworkId> {
        self.0.get(&network).into_iter().flat_map(|arm| arm.partners.iter().copied())
    }

    /// Takes in a new snapshot.
    pub fn follow(&mut self, tables: &Tables) {
        for arm in self.0.values_mut() {
            arm.partners.clear();
            arm.next_hops.clear();
            arm.awaits_routes = false;
        }
        for service in tables.services.iter().flatten() {
            let (front, back) = (service.network, service.backend_network);
            if front == back {
                continue;
            }
            for (id, partner) in [(front, back), (back, front)] {
                let (arm, network) = (self.0.entry(id).or_default(), &tables.networks[id]);
                arm.partners.insert(partner);
                arm.awaits_routes |=
                    service.config.vips.iter().any(|&vip| network.awaits_routes(family(vip)));
            }
            let arm = self.0.entry(back).or_default();
            let backends = service.config.backends.iter().flat_map(|backend| &backend.addresses);
            let next_hops = backends.filter_map(|&it| tables.networks[back].next_hop(it));
            arm.next_hops.extend(next_hops.take(MOST_NEXT_HOPS - arm.next_hops.len()));
        }
        self.0.retain(|_, arm| !arm.partners.is_empty());
        for (&id, arm) in &mut self.0 {
            let network = &tables.networks[id];
            let routers = network.config.routes.iter().filter_map(|route| route.via);
            let speakers = network.bgp_peers().filter_map(|peer| network.next_hop(peer));
            arm.next_hops.extend(routers.chain(speakers).take(MOST_NEXT_HOPS));
        }
    }

    /// Looks at each arm, and tells whether the state of any has changed. `send` takes a port and
    /// a frame.
    pub fn assess(
        &mut self,
        networks: &Networks,
        members: &BTreeMap<NetworkId, Membership>,
        shared: &Shared,
        now: Time,
        send: &mut dyn FnMut(usize, &[u8]),
    ) -> bool {
        let mut has_changed = false;
        for (&id, arm) in &mut self.0 {
            let member = &members[&id];
            let mut elsewhere = arm.partners.iter().flat_map(|it| members[it].election.peers());
            let misses_peer = elsewhere.any(|peer| member.election.peers().all(|it| it != peer));
            if misses_peer && member.has_link() {
                arm.ask(&networks[id], shared, now, send);
            } else {
                (arm.unanswered, arm.next_round) = (0, now);
            }
            let state = ArmState {
                reach: arm.reach(member, shared, now),
                lacks_nat_source: member.election.lacks_nat_source(),
            };
            has_changed |= std::mem::replace(&mut arm.state, state) != state;
        }
        has_changed
    }
}

impl Arm {
    /// An arm that is back counts once its own addresses can be taken, so that all move together.
    fn reach(&mut self, member: &Membership, shared: &Shared, now: Time) -> Reach {
        if !member.has_link() {
            self.link_lost = Some(now);
        }
        match self.link_lost {
            _ if member.lacks_routes => Reach::Lost,
            Some(lost) if now <= lost + LISTENING => Reach::Lost,
            Some(_) if !member.absence.may_announce(&shared.sync_state) => Reach::Lost,
            Some(_) if member.is_behind => Reach::Doubtful,
            _ => {
                self.link_lost = None;
                if self.awaits_routes || self.unanswered > ROUNDS {
                    Reach::Doubtful
                } else {
                    Reach::Whole
                }
            }
        }
    }

    fn ask(
        &mut self,
        network: &Network,
        shared: &Shared,
        now: Time,
        send: &mut dyn FnMut(usize, &[u8]),
    ) {
        if shared.neighbors.take_answer(network.id) && self.unanswered > 0 {
            (self.unanswered, self.next_round) = (0, now + REST);
        }
        if now < self.next_round || self.next_hops.is_empty() {
            return;
        }
        for &address in &self.next_hops {
            let known = shared.neighbors.mac(Neighbor { network: network.id, address });
            let to = known.filter(|_| self.unanswered == 0).map_or(Mac::BROADCAST, |it| it.mac());
            send(network.port, &solicitation(network, address, to));
        }
        self.unanswered = self.unanswered.saturating_add(1);
        self.next_round = now + if self.unanswered > ROUNDS { REST } else { ROUND };
    }
}
