//! Cuts a replica's bids into heartbeats: at once where something changed, and all in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::heartbeat::{ALL_ADDRESSES, Bid, Heartbeat, HeartbeatSender};
use crate::Time;

pub const INTERVAL: Duration = Duration::from_millis(100);
/// Bounds the broadcasts of a replica with thousands of addresses, while nothing changes.
const PAGES_AN_INTERVAL: usize = 4;
/// Keeps a change of them all from overrunning the rings.
const PAGES_A_TICK: usize = 8;

pub struct HeartbeatSchedule {
    sender: HeartbeatSender,
    name: String,
    /// The most bids in one heartbeat.
    page: usize,
    sequence: u64,
    next_beat: Time,
    /// Where the next page in turn starts.
    cursor: IpAddr,
    /// The addresses whose pages go out with the next tick.
    urgent: BTreeSet<IpAddr>,
    /// Changes are sent once more with the next beat, since their page's turn may be far off.
    recent: BTreeSet<IpAddr>,
}

impl HeartbeatSchedule {
    pub fn new(sender: HeartbeatSender, name: String, page: usize) -> Self {
        Self {
            sender,
            name,
            // Pages in turn overlap by one address.
            page: page.max(2),
            sequence: 0,
            next_beat: Time::default(),
            cursor: *ALL_ADDRESSES.start(),
            urgent: BTreeSet::new(),
            recent: BTreeSet::new(),
        }
    }

    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    pub fn changed(&mut self, address: IpAddr) {
        self.urgent.insert(address);
        self.recent.insert(address);
    }

    /// Has a bid that is unchanged sent once, out of turn.
    pub fn answer(&mut self, address: IpAddr) {
        self.urgent.insert(address);
    }

    pub fn tick<T>(
        &mut self,
        seats: &BTreeMap<IpAddr, T>,
        bid: fn(&T) -> Bid,
        now: Time,
        send: &mut impl FnMut(Heartbeat),
    ) {
        let lowest = *ALL_ADDRESSES.start();
        if self.next_beat <= now {
            self.next_beat = now + INTERVAL;
            self.urgent.append(&mut self.recent);
            // With nothing to bid for, it keeps quiet.
            for _ in (0..PAGES_AN_INTERVAL).take_while(|_| !seats.is_empty()) {
                let page = self.page_from(self.cursor, seats, bid);
                let end = *page.range.end();
                self.cursor = if end == *ALL_ADDRESSES.end() { lowest } else { end };
                send(page);
                if self.cursor == lowest {
                    break;
                }
            }
        }
        for _ in 0..PAGES_A_TICK {
            let Some(&first) = self.urgent.first() else { break };
            send(self.page_from(if seats.len() <= self.page { lowest } else { first }, seats, bid));
        }
    }

    fn page_from<T>(
        &mut self,
        start: IpAddr,
        seats: &BTreeMap<IpAddr, T>,
        bid: fn(&T) -> Bid,
    ) -> Heartbeat {
        let mut rest = seats.range(start..).map(|(&address, seat)| (address, bid(seat)));
        let bids: Vec<_> = rest.by_ref().take(self.page).collect();
        let last = rest.next().and(bids.last());
        let range = start..=last.map_or(*ALL_ADDRESSES.end(), |&(address, _)| address);
        self.urgent.extract_if(range.clone(), |_| true).for_each(drop);
        self.sequence += 1;
        let (sender, sequence, name) = (self.sender, self.sequence, self.name.clone());
        Heartbeat { sender, sequence, name, range, bids }
    }
}
