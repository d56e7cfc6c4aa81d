//! What workers and housekeeping tell each other about neighbours.

use std::io;
use std::net::IpAddr;

use crossbeam_queue::ArrayQueue;
use sidelane_api::config::Mac;

use crate::ownership::Exchange;
use crate::records::AnyTagged;
use crate::snapshot::NetworkId;
use crate::sync::AtomicU64;
use crate::sync::Ordering::{Acquire, Release};
use crate::table::{ANY_OWNER, Meta, Place, State, Table};
use crate::wire::ethernet::MacWord;
use crate::wire::probe::Answer;

/// The most neighbours that are resolved for the sake of NAT replies.
pub const MOST_CLIENTS: usize = 1 << 16;
/// The events, and the echoes, that may wait for housekeeping.
const QUEUE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbor {
    pub network: NetworkId,
    pub address: IpAddr,
}

pub enum Event {
    /// A packet waits for this neighbour.
    Wanted(Neighbor),
    /// ARP or NDP gave a neighbour's MAC. `asked` if it was asking for one of our addresses.
    Heard { neighbor: Neighbor, mac: Mac, asked: bool },
}

/// What may answer a health probe.
pub enum Echo {
    Probe(Answer),
    /// An ARP reply or a neighbour advertisement.
    Neighbor(Neighbor),
}

pub struct Neighbors {
    /// Written by housekeeping alone.
    macs: Table<AnyTagged, u64>,
    changes: AtomicU64,
    pub events: ArrayQueue<Event>,
    pub echoes: ArrayQueue<Echo>,
    /// For the neighbours that are replicas or routers.
    pub exchange: Exchange,
}

impl Neighbors {
    pub fn new(secret: [u64; 3]) -> io::Result<Self> {
        let macs = Table::new(4 * MOST_CLIENTS, secret)?;
        let (events, echoes) = (ArrayQueue::new(QUEUE), ArrayQueue::new(QUEUE));
        Ok(Self { macs, changes: AtomicU64::new(0), events, echoes, exchange: Exchange::default() })
    }

    #[inline(always)]
    fn place(&self, neighbor: Neighbor) -> Place<'_, AnyTagged, u64> {
        self.macs.place(
            ANY_OWNER,
            AnyTagged { address: neighbor.address, tag: neighbor.network.with(0) },
        )
    }

    #[inline(always)]
    pub fn mac(&self, neighbor: Neighbor) -> Option<MacWord> {
        self.place(neighbor).find().map(|entry| MacWord(entry.value))
    }

    pub fn set(&self, neighbor: Neighbor, mac: Option<Mac>) {
        let place = self.place(neighbor);
        match mac {
            // The word means nothing here, but an entry must have an owner other than 0.
            Some(mac) => place.put(Meta::new(1, 0, State::Confirmed, 0), MacWord::from(mac).0, &()),
            None => place.find().is_some_and(|entry| entry.remove()),
        };
        self.changes.fetch_add(1, Release);
    }

    /// Goes up whenever a MAC changes.
    pub fn changes(&self) -> u64 {
        self.changes.load(Acquire)
    }

    /// An event that finds the queue full is lost, as a frame could have been.
    pub fn report(&self, event: Event) {
        let _ = self.events.push(event);
    }

    /// An echo that finds the queue full is lost, and its probe times out.
    pub fn echo(&self, echo: Echo) {
        let _ = self.echoes.push(echo);
    }
}
