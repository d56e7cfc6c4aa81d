//! The neighbours' MACs, which workers read, and the queues in which workers tell housekeeping of
//! ARP, NDP and answers to probes. `neighbor` keeps the table current.

mod path_mtus;

use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_queue::ArrayQueue;
pub use path_mtus::MOST_PATHS;
use path_mtus::PathMtus;
use sidelane_api::config::Mac;

use crate::conntrack::AnyTagged;
use crate::peers::Exchange;
use crate::snapshot::NetworkId;
use crate::table::atomic::AtomicU64;
use crate::table::atomic::Ordering::{Acquire, Release};
use crate::table::{ANY_OWNER, Meta, Place, State, Table};
use crate::wire::ethernet::MacWord;
use crate::wire::probe::ProbeReply;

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
    Heard(Neighbor, Claim),
}

/// What an ARP or NDP message says of a neighbour.
#[derive(Clone, Copy)]
pub struct Claim {
    pub mac: Option<Mac>,
    /// Whether it replaces a MAC that is known.
    pub overrides: bool,
    /// Whether it shows the neighbour to be reachable.
    pub confirms: bool,
    /// Whether the neighbour was asking for one of our addresses.
    pub asks_us: bool,
}

/// What may answer a health probe.
pub enum Echo {
    Probe(ProbeReply),
    /// An ARP reply or a solicited neighbour advertisement.
    Neighbor(Neighbor),
}

/// What an entry of the table says of its neighbour.
#[derive(Clone, Copy)]
enum Fact {
    Mac,
    /// Its MAC is being asked for.
    Sought,
    /// It has a MAC, and has stopped answering.
    Silent,
}

pub struct NeighborTable {
    /// Written by housekeeping alone.
    macs: Table<AnyTagged, u64>,
    changes: AtomicU64,
    pub events: ArrayQueue<Event>,
    pub echoes: ArrayQueue<Echo>,
    /// By network: whether any neighbour has answered a solicitation since the election looked.
    answers: Box<[AtomicBool]>,
    /// For the neighbours that are replicas or routers.
    pub exchange: Exchange,
    /// For the far ends of tunnels.
    pub path_mtus: PathMtus,
}

impl NeighborTable {
    pub fn new(secret: [u64; 3]) -> io::Result<Self> {
        let macs = Table::new(4 * MOST_CLIENTS, secret)?;
        let (events, echoes) = (ArrayQueue::new(QUEUE), ArrayQueue::new(QUEUE));
        let (exchange, path_mtus) = (Exchange::default(), PathMtus::new(secret)?);
        let answers = (0..NetworkId::LIMIT).map(|_| AtomicBool::new(false)).collect();
        Ok(Self { macs, changes: AtomicU64::new(0), events, echoes, answers, exchange, path_mtus })
    }

    #[inline(always)]
    fn place(&self, neighbor: Neighbor, fact: Fact) -> Place<'_, AnyTagged, u64> {
        self.macs.place(
            ANY_OWNER,
            AnyTagged { address: neighbor.address, tag: neighbor.network.with(fact as u8) },
        )
    }

    #[inline(always)]
    pub fn mac(&self, neighbor: Neighbor) -> Option<MacWord> {
        self.place(neighbor, Fact::Mac).find().map(|entry| MacWord(entry.value))
    }

    fn write(&self, neighbor: Neighbor, fact: Fact, value: Option<u64>) {
        let place = self.place(neighbor, fact);
        match value {
            // The word means nothing here, but an entry must have an owner other than 0.
            Some(value) => place.put(Meta::new(1, 0, State::Confirmed, 0), value, &()),
            None => place.find().is_some_and(|entry| entry.remove()),
        };
    }

    pub fn set(&self, neighbor: Neighbor, mac: Option<Mac>) {
        self.write(neighbor, Fact::Mac, mac.map(|mac| MacWord::from(mac).0));
        self.write(neighbor, Fact::Sought, None);
        self.set_silent(neighbor, false);
        self.changes.fetch_add(1, Release);
    }

    /// Has what is heard of an unresolved neighbour go before what strangers say, until `set`.
    pub fn seek(&self, neighbor: Neighbor) {
        self.write(neighbor, Fact::Sought, Some(0));
    }

    pub fn set_silent(&self, neighbor: Neighbor, is_silent: bool) {
        self.write(neighbor, Fact::Silent, is_silent.then_some(0));
    }

    pub fn is_silent(&self, neighbor: Neighbor) -> bool {
        self.place(neighbor, Fact::Silent).find().is_some()
    }

    /// Strangers get only half of a queue, so that a flood of them can't push out what is needed.
    fn admits<T>(&self, queue: &ArrayQueue<T>, neighbor: Neighbor) -> bool {
        let has = |fact| self.place(neighbor, fact).find().is_some();
        queue.len() < QUEUE / 2 || has(Fact::Mac) || has(Fact::Sought)
    }

    /// Goes up whenever a MAC changes.
    pub fn changes(&self) -> u64 {
        self.changes.load(Acquire)
    }

    /// An event that finds the queue full is lost, as a frame could have been.
    pub fn report(&self, event: Event) {
        if !matches!(event, Event::Heard(neighbor, _) if !self.admits(&self.events, neighbor)) {
            let _ = self.events.push(event);
        }
    }

    /// Whether any neighbour on the network has answered ARP or NDP since the last call.
    pub fn take_answer(&self, network: NetworkId) -> bool {
        self.answers[network.index()].swap(false, Relaxed)
    }

    /// An echo that finds the queue full is lost, and its probe times out.
    pub fn echo(&self, echo: Echo) {
        if let Echo::Neighbor(neighbor) = &echo {
            self.answers[neighbor.network.index()].store(true, Relaxed);
        }
        if !matches!(echo, Echo::Neighbor(neighbor) if !self.admits(&self.echoes, neighbor)) {
            let _ = self.echoes.push(echo);
        }
    }
}
