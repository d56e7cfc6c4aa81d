//! One balancer among its replicas: an election for each network, kept in step with the snapshots.
//!
//! It reads snapshots as a worker does, and not through the balancer, which a
//! large change can keep busy for longer than peers wait for a heartbeat.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use sidelane_api::config::{Announce, Mac};
use sidelane_api::messages::OwnerRow;

use super::arms::{Arms, Reach};
use super::bgp_relay::{self, Resets};
use super::heartbeat::{Heartbeat, HeartbeatSender, Unreadable};
use super::interface::{Effect, Fitness, Identity, NatSources, Speaker};
use super::membership::Membership;
use super::offers::{Situation, offers};
use super::report;
use super::rules::{Action, Election};
use crate::Time;
use crate::neighbor::Announcer;
use crate::peers::{Diverted, ELECTION_BITS, LONGEST_FRAME, PAUSE, Progress, Rivals};
use crate::snapshot::rcu::Reader;
use crate::snapshot::{Claims, Network, NetworkId, Networks, Tables};
use crate::steer::Shared;
use crate::wire::ethernet;

/// Reading a snapshot takes a moment for each service, so changes to many are read less often.
const SERVICES_A_MILLISECOND: usize = 20;

pub struct Candidate {
    reader: Reader<Tables>,
    state: CandidateState,
}

/// All but the reader, whose snapshot is borrowed meanwhile.
struct CandidateState {
    shared: Arc<Shared>,
    identity: Identity,
    /// Those of the snapshot that was read last.
    networks: Arc<Networks>,
    claims: Arc<Claims>,
    generation: Option<u64>,
    unhealthy: Arc<BTreeSet<String>>,
    next_reading: Time,
    members: BTreeMap<NetworkId, Membership>,
    arms: Arms,
    /// How many elections it has begun. Each has an incarnation of its own.
    elections: u64,
    announcer: Announcer,
    /// A new snapshot's claims are copied from older ones or guessed, so all must be set again.
    has_new_claims: bool,
    /// What [`Candidate::tick`] is going to return.
    has_news: bool,
}

impl Candidate {
    pub(crate) fn new(reader: Reader<Tables>, shared: Arc<Shared>, identity: Identity) -> Self {
        shared.neighbors.exchange.is_alone.store(identity.key.is_none(), Relaxed);
        *shared.sync_state.rivals() = Rivals::Unknown;
        let state = CandidateState {
            shared,
            identity,
            networks: Arc::default(),
            claims: Arc::default(),
            generation: None,
            unhealthy: Arc::default(),
            next_reading: Time::default(),
            members: BTreeMap::new(),
            arms: Arms::default(),
            elections: 0,
            announcer: Announcer::default(),
            has_new_claims: false,
            has_news: false,
        };
        Self { reader, state }
    }

    /// Call it every few milliseconds. It tells whether [`Self::nat_sources`] or
    /// [`Self::speakers`] may have changed.
    pub fn tick(&mut self, now: Time, fitness: &Fitness, effect: &mut dyn FnMut(Effect)) -> bool {
        let (tables, state) = (self.reader.enter().get(), &mut self.state);
        let shared = state.shared.clone();
        let exchange = &shared.neighbors.exchange;
        let effect = &mut |each: Effect| {
            if matches!(each, Effect::Send { .. } | Effect::Announce { .. }) {
                exchange.generated.fetch_add(1, Relaxed);
            }
            effect(each);
        };
        state.follow(tables, now, effect);
        for (&id, member) in &mut state.members {
            state.has_news |= member.assess(&state.networks[id], fitness, &shared.sync_state, now);
        }
        for diverted in drain(&exchange.heartbeats) {
            state.hear(&diverted, now, effect);
        }
        for Diverted { network, frame } in drain(&exchange.routing) {
            if let Some((network, frame)) =
                state.networks.get(network).zip(bgp_relay::inward(&frame))
            {
                effect(Effect::ToKernel { network: &network.config.name, frame: &frame });
            }
        }
        let ask = &mut |port, frame: &[u8]| effect(Effect::Send { port, frame });
        if state.arms.assess(&state.networks, &state.members, &shared, now, ask) {
            (state.generation, state.next_reading) = (None, now);
            state.follow(tables, now, effect);
        }
        state.elect(now, effect);
        state
            .announcer
            .tick(tables, now, &mut |port, frame| effect(Effect::Announce { port, frame }));
        let has_peers = state.members.values().any(|member| member.election.has_peers());
        let progress = state.report_rivals(now);
        let is_welcome = fitness.obstacle.is_none() && progress == Progress::Current;
        exchange.is_alone.store(!has_peers && is_welcome, Relaxed);
        let has_sync = state.identity.key.is_some();
        let expiry = if has_sync && has_peers { (now + PAUSE).as_millis() } else { u64::MAX };
        exchange.claims_expire.store(expiry, Release);
        self.reader.park();
        std::mem::take(&mut state.has_news)
    }

    /// The port and the frame for what the kernel wrote on a network's tap, if that may go out.
    pub fn relay(
        &self,
        network: &str,
        frame: &[u8],
        resets: impl Fn(usize) -> Resets,
    ) -> Option<(usize, Vec<u8>)> {
        let (network, neighbors) =
            (self.state.networks.named(network)?, &self.state.shared.neighbors);
        let frame = bgp_relay::outward(network, neighbors, frame, resets(network.port))?;
        neighbors.exchange.generated.fetch_add(1, Relaxed);
        Some((network.port, frame))
    }

    /// Whether it still holds an address that another replica would take.
    pub fn has_addresses_to_hand_over(&self) -> bool {
        let mut seats = self.state.members.values().flat_map(|it| it.election.seats().values());
        seats.any(|seat| seat.tenure.holds() && seat.has_standby())
    }

    /// Why it could not take over from another replica, as far as its arms and gateways go. The
    /// caller knows of dead links.
    pub fn unready(&self, now: Time) -> impl Iterator<Item = String> {
        let CandidateState { arms, members, .. } = &self.state;
        self.state.each().filter(|(_, it)| it.has_link()).filter_map(move |(network, member)| {
            let is_listening = !network.config.gateway_addresses.is_empty()
                && member.election.current_rivals(now).is_none();
            // If all replicas' next hops are silent, the fault is theirs, and holds up no update.
            let has_ceded = || arms.partners(network.id).any(|it| !members[&it].ceded.is_empty());
            let trouble = match arms.state(network.id).reach {
                _ if arms.awaits_routes(network.id) && (member.lacks_routes || has_ceded()) => {
                    "has not learned its routes yet"
                }
                Reach::Lost => "has only just got its link back",
                Reach::Doubtful if has_ceded() => "seems to be cut off; check its switch and VLAN",
                _ if is_listening => "has not elected its gateways yet",
                _ => return None,
            };
            Some(format!("network `{}` {trouble}", network.config.name))
        })
    }

    /// A balancer that has neither flow sync nor peers keeps using its own addresses too.
    pub fn nat_sources(&self) -> NatSources {
        let sources = |(network, member): (&Network, &Membership)| {
            let seats = || member.election.nat_seats();
            let is_restricted = seats()
                .any(|(_, seat)| self.state.identity.key.is_some() || !seat.rivals.is_empty());
            let usable = seats().filter(|(_, seat)| seat.tenure.allocates()).map(|(it, _)| it);
            is_restricted.then(|| (network.config.name.clone(), usable.collect()))
        };
        self.state.each().filter_map(sources).collect()
    }

    pub fn speakers(&self) -> Vec<Speaker> {
        let speaker = |(network, member): (&Network, &Membership)| Speaker {
            network: network.config.clone(),
            mac: network.mac.mac(),
            routes: member.routes(network).collect(),
        };
        self.state.each().filter(|(network, _)| network.config.bgp.is_some()).map(speaker).collect()
    }

    pub fn rows(&self) -> Vec<OwnerRow> {
        let name = &self.state.identity.name;
        self.state.each().flat_map(|(network, member)| report::of(network, member, name)).collect()
    }
}

impl CandidateState {
    fn each(&self) -> impl Iterator<Item = (&Network, &Membership)> {
        self.members.iter().map(|(&id, member)| (&self.networks[id], member))
    }

    /// Takes in a new snapshot.
    fn follow(&mut self, tables: &Tables, now: Time, effect: &mut dyn FnMut(Effect)) {
        let has_same_addresses = Arc::ptr_eq(&self.claims, &tables.claims);
        let unhealthy = self.shared.neighbors.exchange.unhealthy();
        let is_same =
            self.generation == Some(tables.generation) && Arc::ptr_eq(&self.unhealthy, &unhealthy);
        if has_same_addresses && (is_same || now < self.next_reading) {
            return;
        }
        self.unhealthy = unhealthy;
        let pause = tables.services.len() / SERVICES_A_MILLISECOND;
        self.next_reading = now + Duration::from_millis(pause as u64);
        (self.generation, self.has_news) = (Some(tables.generation), true);
        self.claims = tables.claims.clone();
        let before = std::mem::replace(&mut self.networks, tables.networks.clone());
        let has_gone = |&id: &NetworkId, _: &mut Membership| {
            let old = &before[id];
            tables.networks.get(id).is_none_or(|new| new.link_differs(old) || new.mtu != old.mtu)
        };
        for (id, mut member) in self.members.extract_if(.., has_gone) {
            // A last heartbeat without bids spares the peers the wait for its silence.
            member.election.offer(&BTreeMap::new(), now);
            member.election.tick(now, &mut |action| {
                if let (Action::Send(heartbeat), false) = (action, member.is_quiet) {
                    send(&before[id], &heartbeat, &self.identity, effect);
                }
            });
        }
        self.arms.follow(tables);
        let has_sync = self.identity.key.is_some();
        let situation =
            Situation { tables, unhealthy: &self.unhealthy, arms: &self.arms, has_sync };
        for (id, offers) in offers(&situation) {
            let member = self.members.entry(id).or_insert_with(|| {
                self.elections += 1;
                let network = &tables.networks[id];
                let incarnation = self.shared.sync_state.id().unwrap_or(self.identity.incarnation)
                    ^ self.elections & ELECTION_BITS;
                let own = HeartbeatSender { mac: network.mac.mac(), incarnation };
                let page =
                    Heartbeat::bids_within(network.mtu.min(LONGEST_FRAME - ethernet::TAGGED));
                Membership::new(Election::new(own, self.identity.name.clone(), page))
            });
            let was_announced = |vip| member.routed.get(vip) == Some(&None);
            if offers.routed.iter().any(|(vip, why_not)| why_not.is_some() && was_announced(vip)) {
                self.shared.sync_state.hurry();
            }
            (member.routed, member.impaired) = (offers.routed, offers.impaired);
            member.election.offer(&offers.elected, now);
            member.is_quiet =
                !has_sync && !self.arms.contains(id) && is_passive(&tables.networks[id]);
            if !member.is_quiet {
                member.election.start_refreshing(now);
            }
            self.has_new_claims = true;
        }
    }

    /// While flow sync is catching up, tells it which peers it must hear from.
    fn report_rivals(&self, now: Time) -> Progress {
        let sync_state = &self.shared.sync_state;
        let each = self.members.values().map(|member| member.absence.progress(sync_state));
        let progress = each.fold(sync_state.progress(sync_state.latest()), Progress::min);
        if progress != Progress::Current && self.generation > Some(0) {
            let heard = self.members.values().map(|member| member.election.current_rivals(now));
            let rivals = heard
                .collect::<Option<Vec<_>>>()
                .map(|heard| heard.into_iter().flatten().map(HeartbeatSender::replica).collect());
            *sync_state.rivals() = rivals.map_or(Rivals::Unknown, Rivals::Heard);
        }
        progress
    }

    fn hear(&mut self, diverted: &Diverted, now: Time, effect: &mut dyn FnMut(Effect)) {
        let Some(Membership { election, .. }) = self.members.get_mut(&diverted.network) else {
            return;
        };
        let Ok(link) = ethernet::Header::parse(&diverted.frame) else { return };
        let (network, mac) = (&self.networks[diverted.network].config.name, link.source);
        let cause = match Heartbeat::read(
            &diverted.frame[link.length()..],
            self.identity.key.as_ref(),
        ) {
            Ok(heartbeat) => {
                if election.hear(&heartbeat, now) {
                    self.has_news = true;
                    effect(Effect::Joined { network, name: &heartbeat.name, mac });
                }
                return;
            }
            Err(Unreadable::Signature(heartbeat)) if election.concerns(&heartbeat) => {
                "it has addresses of ours but not the same sync secret, so both answer for them; \
                 give all replicas one secret"
                    .into()
            }
            Err(Unreadable::Version(version)) => format!(
                "its heartbeats are of version {version}, which this release cannot read; \
                 if it is a replica, upgrade this one"
            ),
            Err(_) => return,
        };
        if election.hear_stranger(mac, now) {
            effect(Effect::Stranger { network, mac, cause: &cause });
        }
    }

    fn elect(&mut self, now: Time, effect: &mut dyn FnMut(Effect)) {
        let has_new_claims = std::mem::take(&mut self.has_new_claims);
        for (&id, member) in &mut self.members {
            let (network, mut taken, mut given_up) = (&self.networks[id], Vec::new(), Vec::new());
            let name = &network.config.name;
            member.election.tick(now, &mut |action| match action {
                Action::Send(_) if member.is_quiet => {}
                Action::Announce(address) | Action::Changed { address, .. }
                    if member.routed.contains_key(&address) => {}
                Action::Send(heartbeat) => send(network, &heartbeat, &self.identity, effect),
                Action::Announce(address) => self.announcer.add(now, id, address),
                Action::Lost { mac, name: peer } => {
                    self.has_news = true;
                    effect(Effect::Lost { network: name, name: &peer, mac });
                }
                Action::Changed { address, from, to } => {
                    self.claims.set(id, address, to.answers());
                    self.has_news = true;
                    if from.holds() != to.holds() {
                        if to.holds() { &mut taken } else { &mut given_up }.push(address);
                    }
                }
            });
            self.has_news |= member.cede(&self.shared.sync_state);
            if has_new_claims {
                for (&address, seat) in member.election.seats() {
                    self.claims.set(id, address, seat.tenure.answers());
                }
            }
            if !given_up.is_empty() || member.election.has_peer_catching_up(now) {
                self.shared.sync_state.hurry();
            }
            if !taken.is_empty() || !given_up.is_empty() {
                effect(Effect::Moved { network: name, taken: &taken, given_up: &given_up });
            }
        }
    }
}

/// Takes no more than is there now, so that a flood can't keep a tick from ending.
fn drain(queue: &ArrayQueue<Diverted>) -> impl Iterator<Item = Diverted> {
    (0..queue.len()).map_while(|_| queue.pop())
}

/// Whether nothing in the network's own settings calls for heartbeats.
fn is_passive(network: &Network) -> bool {
    network.config.announce == Announce::None && network.config.gateway_addresses.is_empty()
}

/// Broadcast, which even a virtual function that isn't trusted receives.
fn send(
    network: &Network,
    heartbeat: &Heartbeat,
    identity: &Identity,
    effect: &mut dyn FnMut(Effect),
) {
    let link =
        ethernet::Header { ethertype: ethernet::HEARTBEAT, ..network.link_to(Mac::BROADCAST) };
    let mut frame = link.frame().to_vec();
    heartbeat.write(identity.key.as_ref(), &mut frame);
    effect(Effect::Send { port: network.port, frame: &frame });
}
