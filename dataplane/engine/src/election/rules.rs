//! Decides which of a network's shared addresses this replica holds.
//!
//! Every replica bids for the addresses that it has, and repeats its bids in heartbeats. Three
//! rules settle the rest:
//!
//! 1. Take an address if no replica that is heard has a stronger bid.
//! 2. Let go of it only when a stronger bidder says that it holds it. So replicas that disagree
//!    may both answer for a moment, but an address is never left to one that doesn't take it.
//! 3. Announce it again whenever another's bid for it changes, since that one may have announced it.
//!
//! A replica that lacks some of its peers' flows bids nothing where a better one is heard.
//!
//! Nothing is acknowledged: whatever is lost is said again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use sidelane_api::config::Mac;

use super::heartbeat::{Bid, Heartbeat, HeartbeatSender};
use super::liveness::{Departure, Liveness, SILENCE};
use super::schedule::HeartbeatSchedule;
use super::seat::{AddressOffer, Purpose, Seat, Tenure};
use crate::Time;
use crate::wire::address::family;

/// How long others get to speak up before an address is first taken.
pub const LISTENING: Duration = Duration::from_millis(250);
/// How often all that is held is announced again. A replica that came and went unheard may have
/// left its MAC in the neighbours' caches.
pub const REFRESH: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eligibility {
    Able,
    /// It takes nothing, and keeps what it has only until another takes it.
    Yielding,
    LinkDown,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(Heartbeat),
    Announce(IpAddr),
    Changed { address: IpAddr, from: Tenure, to: Tenure },
    Lost { mac: Mac, name: String },
}

pub struct Election {
    own: HeartbeatSender,
    condition: Eligibility,
    is_behind: bool,
    /// Until when it is too early to say which replicas there are.
    listens_until: Option<Time>,
    seats: BTreeMap<IpAddr, Seat>,
    nat_sources: Vec<IpAddr>,
    /// By family: whether it has a NAT address to itself.
    translates: [bool; 2],
    /// The seats that must be thought over, now and later.
    unsettled: BTreeSet<IpAddr>,
    wakeups: BTreeSet<(Time, IpAddr)>,
    liveness: Liveness,
    schedule: HeartbeatSchedule,
    next_refresh: Option<Time>,
}

impl Election {
    /// A heartbeat will have at most `page` bids.
    pub fn new(own: HeartbeatSender, name: String, page: usize) -> Self {
        Self {
            own,
            condition: Eligibility::Able,
            is_behind: false,
            listens_until: None,
            seats: BTreeMap::new(),
            nat_sources: Vec::new(),
            translates: [false; 2],
            unsettled: BTreeSet::new(),
            wakeups: BTreeSet::new(),
            liveness: Liveness::default(),
            schedule: HeartbeatSchedule::new(own, name, page),
            next_refresh: None,
        }
    }

    pub fn seats(&self) -> &BTreeMap<IpAddr, Seat> {
        &self.seats
    }

    pub fn nat_seats(&self) -> impl Iterator<Item = (IpAddr, &Seat)> {
        self.nat_sources.iter().map(|address| (*address, &self.seats[address]))
    }

    pub fn name_of(&self, peer: HeartbeatSender) -> &str {
        self.liveness.name_of(peer)
    }

    pub fn has_peers(&self) -> bool {
        self.peers().next().is_some()
    }

    /// Such a peer takes its addresses without warning, the moment that it has the flows.
    pub fn has_peer_catching_up(&self, now: Time) -> bool {
        self.liveness.has_peer_catching_up(now)
    }

    /// The replicas that are heard, by [`HeartbeatSender::replica`].
    pub fn peers(&self) -> impl Iterator<Item = u64> {
        self.liveness.live_peers().map(HeartbeatSender::replica)
    }

    /// By family: whether there are NAT addresses, and it has none to itself.
    pub fn lacks_nat_source(&self) -> [bool; 2] {
        let has_any = |wanted| self.nat_sources.iter().any(|&source| family(source) == wanted);
        [0, 1].map(|wanted| !self.translates[wanted] && has_any(wanted))
    }

    /// Replaces all offers.
    pub fn offer(&mut self, offers: &BTreeMap<IpAddr, AddressOffer>, now: Time) {
        for (address, _) in self.seats.extract_if(.., |address, _| !offers.contains_key(address)) {
            self.schedule.changed(address);
        }
        for (&address, &offer) in offers {
            if let Some(seat) = self.seats.get_mut(&address) {
                if std::mem::replace(&mut seat.offer, offer) != offer {
                    self.unsettled.insert(address);
                }
                continue;
            }
            let seat = Seat {
                offer,
                tenure: Tenure::None,
                rivals: Vec::new(),
                // If it had the address before, it must not seem to be in the same term still.
                bid: Bid { term: self.schedule.sequence() as u8, ..Bid::default() },
                listens_until: now + LISTENING,
                is_listening: true,
                is_disturbed: false,
                is_incumbent: false,
            };
            self.listens_until.get_or_insert(seat.listens_until);
            self.wakeups.insert((seat.listens_until, address));
            self.seats.insert(address, seat);
            self.unsettled.insert(address);
            self.schedule.changed(address);
        }
        let sources = offers.iter().filter(|(_, offer)| offer.purpose == Purpose::NatSource);
        self.nat_sources = sources.map(|(&address, _)| address).collect();
        // A NAT address that has gone leaves no seat unsettled, but the ranks of others may depend
        // on it. Any unsettled seat makes the next tick look into that.
        self.unsettled.extend(offers.keys().next());
    }

    pub fn set_condition(&mut self, condition: Eligibility, now: Time) {
        if std::mem::replace(&mut self.condition, condition) == condition {
            return;
        }
        for (&address, seat) in &mut self.seats {
            self.unsettled.insert(address);
            // It may have missed heartbeats, so it listens again before it takes anything.
            if condition == Eligibility::Able {
                seat.listens_until = now + LISTENING;
                self.wakeups.insert((seat.listens_until, address));
            }
        }
    }

    /// Says whether this replica lacks some of its peers' flows.
    pub fn set_behind(&mut self, is_behind: bool) {
        if std::mem::replace(&mut self.is_behind, is_behind) != is_behind {
            self.unsettled.extend(self.seats.keys());
        }
    }

    /// After an absence, others may hold its addresses, and would let go if it still claimed to.
    /// So it holds nothing, and listens.
    pub fn come_back(&mut self, absence: Duration, now: Time) {
        self.listens_until = Some(now + LISTENING);
        for (&address, seat) in &mut self.seats {
            let held = std::mem::take(&mut seat.bid.holds);
            seat.is_incumbent = (held || seat.is_incumbent) && absence < 2 * SILENCE;
            seat.listens_until = now + LISTENING;
            self.wakeups.insert((seat.listens_until, address));
            self.unsettled.insert(address);
            self.schedule.changed(address);
        }
    }

    /// The replicas that are heard and have all flows, or `None` if it is too early to say.
    pub fn current_rivals(&self, now: Time) -> Option<impl Iterator<Item = HeartbeatSender>> {
        let bids = self.seats.values().flat_map(|seat| &seat.rivals);
        let current = bids.filter(|(_, bid)| bid.rank > 0 && !bid.is_behind);
        self.listens_until
            .is_none_or(|until| until <= now)
            .then_some(current.map(|&(rival, _)| rival))
    }

    /// From now on it announces what it holds every [`REFRESH`].
    pub fn start_refreshing(&mut self, now: Time) {
        self.next_refresh.get_or_insert(now + REFRESH);
    }

    /// Announces all that it holds.
    pub fn announce_again(&mut self) {
        for (&address, seat) in self.seats.iter_mut().filter(|(_, seat)| seat.bid.holds) {
            seat.is_disturbed = true;
            self.unsettled.insert(address);
        }
    }

    /// Whether the heartbeat bids for any address that this replica has.
    pub fn concerns(&self, heartbeat: &Heartbeat) -> bool {
        heartbeat.bids.iter().any(|(address, _)| self.seats.contains_key(address))
    }

    /// Takes in a heartbeat, and tells whether its sender is a peer that wasn't heard before.
    pub fn hear(&mut self, heartbeat: &Heartbeat, now: Time) -> bool {
        let sender = heartbeat.sender;
        if sender == self.own || self.condition == Eligibility::LinkDown {
            return false;
        }
        let Some(is_new) = self.liveness.admit(heartbeat, self.concerns(heartbeat), now) else {
            return false;
        };
        self.start_refreshing(now);
        for (&address, seat) in self.seats.range_mut(heartbeat.range.clone()) {
            let at = heartbeat.bids.binary_search_by_key(&address, |&(address, _)| address);
            let bid = at.ok().map(|at| heartbeat.bids[at].1);
            if seat.set_rival(sender, bid) {
                self.unsettled.insert(address);
                // It may not know our bid, and shouldn't have to wait for that page's turn.
                self.schedule.answer(address);
            }
        }
        is_new
    }

    /// Notes a replica whose heartbeats can't be believed, and tells whether it is a new one. It
    /// holds whatever it has, so when it falls silent everything is announced again.
    pub fn hear_stranger(&mut self, mac: Mac, now: Time) -> bool {
        self.liveness.admit_stranger(mac, now)
    }

    /// Call it every few milliseconds.
    pub fn tick(&mut self, now: Time, act: &mut impl FnMut(Action)) {
        for departure in self.liveness.departures(now) {
            match departure {
                Departure::Stranger => self.announce_again(),
                Departure::Peer(sender) => {
                    for (&address, seat) in &mut self.seats {
                        self.unsettled.extend(seat.set_rival(sender, None).then_some(address));
                    }
                    act(Action::Lost { mac: sender.mac, name: self.name_of(sender).into() });
                }
            }
        }
        if self.next_refresh.is_some_and(|due| due <= now) {
            self.next_refresh = Some(now + REFRESH);
            self.announce_again();
        }
        while let Some(&(_, address)) = self.wakeups.first().filter(|(due, _)| *due <= now) {
            self.wakeups.pop_first();
            self.unsettled.insert(address);
        }
        if !self.unsettled.is_empty() {
            self.settle_all(now, act);
        }
        if self.condition != Eligibility::LinkDown {
            self.schedule
                .tick(&self.seats, |seat| seat.bid, now, &mut |page| act(Action::Send(page)));
        }
    }

    /// NAT addresses come first, because the ranks of VIPs depend on them.
    fn settle_all(&mut self, now: Time, act: &mut impl FnMut(Action)) {
        let favourites = [0, 1].map(|wanted| self.favourite(wanted));
        for address in self.nat_sources.clone() {
            self.unsettled.remove(&address);
            self.settle(address, favourites.contains(&Some(address)), now, act);
        }
        let translates = [0, 1].map(|wanted| {
            self.nat_seats()
                .any(|(source, seat)| family(source) == wanted && seat.tenure.allocates())
        });
        if std::mem::replace(&mut self.translates, translates) != translates {
            let needy = self.seats.iter().filter(|(_, it)| it.offer.purpose == Purpose::FullNatVip);
            self.unsettled.extend(needy.map(|(&address, _)| address));
        }
        for address in std::mem::take(&mut self.unsettled) {
            self.settle(address, false, now, act);
        }
    }

    /// The one NAT address of a family for which it bids higher, since the hash alone would often
    /// leave a replica with none. It is the best of those that it would then win. All replicas
    /// order the pairs of a replica and an address alike, so this comes to rest, from the top down.
    fn favourite(&self, wanted: usize) -> Option<IpAddr> {
        let own = |address| {
            let rank = 2 * self.seats[&address].offer.merit + 2;
            Bid { rank, ..Bid::default() }.strength(self.own, address)
        };
        let is_open = |&(address, seat): &(IpAddr, &Seat)| {
            family(address) == wanted
                && seat
                    .rivals
                    .iter()
                    .all(|&(rival, bid)| bid.strength(rival, address) < own(address))
        };
        self.nat_seats().filter(is_open).map(|(address, _)| address).max_by_key(|&it| own(it))
    }

    fn settle(
        &mut self,
        address: IpAddr,
        is_favourite: bool,
        now: Time,
        act: &mut impl FnMut(Action),
    ) {
        let Some(seat) = self.seats.get_mut(&address) else { return };
        let AddressOffer { purpose, merit, is_tied, spans_arms } = seat.offer;
        // Merit counts double, so that the lack of a NAT address only decides between equals.
        let rank = match purpose {
            _ if self.condition != Eligibility::Able => 0,
            // A rank that the first release never bids, as that would break a draw by another rule.
            _ if spans_arms => 2 * merit + 5,
            Purpose::NatSource if !is_tied && !is_favourite => 2 * merit + 1,
            Purpose::FullNatVip if !is_tied && !self.translates[family(address)] => 2 * merit + 1,
            _ => 2 * merit + 2,
        };
        let rank = if self.is_behind && seat.has_better_rival(rank) { 0 } else { rank };
        let mut bid = Bid { rank, is_tied, spans_arms, is_behind: self.is_behind, ..seat.bid };
        let own = bid.strength(self.own, address);
        let mut stronger =
            seat.rivals.iter().filter(|(rival, it)| it.strength(*rival, address) > own);
        seat.is_listening = now < seat.listens_until;
        bid.holds = if bid.holds {
            self.condition != Eligibility::LinkDown && !stronger.any(|(_, rival)| rival.holds)
        } else {
            rank > 0 && !seat.is_listening && stronger.next().is_none()
        };
        seat.is_incumbent &= seat.is_listening;
        let takes = bid.holds && !seat.bid.holds;
        bid.term = bid.term.wrapping_add(takes.into());
        if std::mem::replace(&mut seat.bid, bid) != bid {
            self.schedule.changed(address);
        }

        // One that was deaf for a while has lost its rivals, which may well be there.
        let is_alone =
            seat.rivals.is_empty() && (!self.is_behind || self.liveness.has_never_had_peers());
        let to = match bid.holds {
            true if seat.rivals.iter().any(|(_, rival)| rival.holds) => Tenure::Contested,
            true => Tenure::Sole,
            false if rank > 0 && is_alone => Tenure::Provisional,
            false => Tenure::None,
        };
        let from = std::mem::replace(&mut seat.tenure, to);
        if from != to {
            act(Action::Changed { address, from, to });
        }
        if (std::mem::take(&mut seat.is_disturbed) || takes) && bid.holds {
            act(Action::Announce(address));
        }
    }
}
