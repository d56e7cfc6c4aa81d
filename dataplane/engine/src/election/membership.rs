//! This replica on one network: its election, its routes, and whether it is fit for traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::absence::AbsenceWatch;
use super::interface::Fitness;
use super::offers::LACKS_ROUTES;
use super::rules::{Election, Eligibility};
use super::seat::Seat;
use crate::Time;
use crate::peers::{Progress, SyncState};
use crate::snapshot::Network;

pub const LACKS_FLOWS: &str = "it has not loaded its peers' flows yet";

pub struct Membership {
    pub election: Election,
    /// The VIPs for BGP, each with the reason, if any, not to announce it.
    pub routed: BTreeMap<IpAddr, Option<&'static str>>,
    /// The addresses whose traffic needs an arm that is in trouble, and what the trouble is.
    pub impaired: BTreeMap<IpAddr, &'static str>,
    /// Those of them that a replica with better arms holds.
    pub ceded: BTreeSet<IpAddr>,
    /// Whether to send no heartbeats.
    pub is_quiet: bool,
    /// Why it wants no traffic here.
    pub obstacle: Option<&'static str>,
    /// Why it announces no VIP by BGP.
    pub routing_obstacle: Option<&'static str>,
    pub is_behind: bool,
    /// Whether it has yet to learn the routes by which it would send anything here.
    pub lacks_routes: bool,
    pub absence: AbsenceWatch,
    /// What [`Fitness::links`] last said of its port.
    link: Option<u64>,
}

impl Membership {
    pub fn new(election: Election) -> Self {
        Self {
            election,
            routed: BTreeMap::new(),
            impaired: BTreeMap::new(),
            ceded: BTreeSet::new(),
            is_quiet: false,
            obstacle: None,
            routing_obstacle: None,
            is_behind: false,
            lacks_routes: false,
            absence: AbsenceWatch::default(),
            link: None,
        }
    }

    /// Works out whether it can take traffic here. Returns whether that changes its routes.
    pub fn assess(
        &mut self,
        network: &Network,
        fitness: &Fitness,
        sync_state: &SyncState,
        now: Time,
    ) -> bool {
        let link = fitness.links[network.port];
        let is_fit = link.is_some() && fitness.obstacle.is_none();
        if let Some(absence) =
            self.absence.mark(is_fit, network.config.bgp.as_ref(), sync_state, now)
        {
            self.election.come_back(absence, now);
        }
        let progress = self.absence.progress(sync_state);
        let loading = (progress == Progress::Loading).then_some(LACKS_FLOWS);
        self.lacks_routes = (0..2).all(|family| network.awaits_routes(family));
        let loading = loading.or(self.lacks_routes.then_some(LACKS_ROUTES));
        let (condition, obstacle) = match (link, fitness.obstacle.or(loading)) {
            (None, _) => (Eligibility::LinkDown, Some("the link is down")),
            (_, Some(obstacle)) => (Eligibility::Yielding, Some(obstacle)),
            (_, None) => (Eligibility::Able, None),
        };
        self.election.set_condition(condition, now);
        if !is_fit && self.obstacle.is_none() {
            sync_state.hurry();
        }
        (self.obstacle, self.is_behind) = (obstacle, progress != Progress::Current);
        self.election.set_behind(self.is_behind);
        let routing = obstacle.or((!self.absence.may_announce(sync_state)).then_some(LACKS_FLOWS));
        // The link may have been down too briefly to be seen so.
        if std::mem::replace(&mut self.link, link) != link {
            self.election.announce_again();
        }
        std::mem::replace(&mut self.routing_obstacle, routing) != routing
    }

    pub fn has_link(&self) -> bool {
        self.link.is_some()
    }

    /// Brings [`Self::ceded`] up to date, and tells whether that has changed it.
    pub fn cede(&mut self, sync_state: &SyncState) -> bool {
        let is_ceded = |it: &IpAddr| self.election.seats().get(it).is_some_and(Seat::is_outranked);
        let ceded: BTreeSet<_> = self.impaired.keys().copied().filter(is_ceded).collect();
        if !ceded.is_subset(&self.ceded) {
            sync_state.hurry();
        }
        std::mem::replace(&mut self.ceded, ceded) != self.ceded
    }

    /// Why BGP doesn't announce one of [`Self::routed`].
    pub fn why_unannounced(&self, vip: IpAddr) -> Option<&'static str> {
        let impairment = self.ceded.get(&vip).and_then(|vip| self.impaired.get(vip)).copied();
        self.routing_obstacle.or(self.routed[&vip]).or(impairment)
    }

    /// What BGP announces. NAT addresses on the link are found by ARP.
    pub fn routes(&self, network: &Network) -> impl Iterator<Item = IpAddr> {
        let vips = self.routed.keys().copied().filter(|&vip| self.why_unannounced(vip).is_none());
        let is_on_link =
            |address| network.config.addresses.iter().any(|own| own.contains(&address));
        let sources = self
            .election
            .nat_seats()
            .filter(move |&(address, seat)| seat.tenure.holds() && !is_on_link(address));
        vips.chain(sources.map(|(address, _)| address))
    }
}
