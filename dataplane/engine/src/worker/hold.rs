//! Packets that wait for a neighbour's MAC, for another fragment or for a peer's word. Each kind
//! has a bounded queue of its own, so that a flood of one can't starve the others.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use sidelane_api::config::Mode;

use crate::Time;
use crate::neighbor_table::Neighbor;
use crate::snapshot::NetworkId;
use crate::steer::Stop;

const CAPACITY: usize = 512;
const PATIENCE: Duration = Duration::from_secs(3);
/// Far longer than a record takes to come, and shorter than SCTP takes to send again.
const PATIENCE_WITH_PEERS: Duration = Duration::from_millis(200);
/// Without its record, a connection under `full-nat` can only be reset. So it waits until even a young
/// flow has been told by a busy peer.
const PATIENCE_WITH_PEERS_FOR_A_PORT: Duration = Duration::from_secs(3);
/// How often held packets are looked at again without a known cause.
const REVIEW: Duration = Duration::from_millis(10);
/// How often housekeeping is reminded of one neighbour.
const REMINDER: Duration = Duration::from_millis(100);
/// A neighbour with this many packets in a full queue can't push out those of others.
const FAIR_SHARE: u16 = 8;
const TALLIES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HoldQueue {
    Neighbors,
    Fragments,
    Peers,
}

pub const QUEUES: [HoldQueue; 3] = [HoldQueue::Neighbors, HoldQueue::Fragments, HoldQueue::Peers];

pub struct Held<P> {
    pub packet: P,
    pub port: usize,
    pub network: NetworkId,
    /// Of the snapshot by which it has to wait.
    pub generation: u64,
    pub awaits: Stop,
    pub since: Time,
}

impl<P> Held<P> {
    pub fn is_fragment_of(&self, hash: u64) -> bool {
        matches!(self.awaits, Stop::Fragment { datagram, .. } if datagram == hash)
    }

    pub fn has_waited_for_peers(&self, now: Time) -> bool {
        now >= self.since + PATIENCE_WITH_PEERS
    }

    fn neighbor(&self) -> Option<u64> {
        if let Stop::Neighbor(neighbor) = self.awaits { Some(hash(neighbor)) } else { None }
    }
}

fn hash(Neighbor { network, address }: Neighbor) -> u64 {
    FxBuildHasher.hash_one((network, address))
}

/// Shared by the neighbours whose hashes fall on it.
#[derive(Clone, Copy, Default)]
struct NeighborTally {
    held: u16,
    /// The hash of the neighbour that housekeeping was last asked for, and when.
    last_asked: (u64, Time),
}

pub struct Hold<P> {
    queues: [VecDeque<Held<P>>; QUEUES.len()],
    tallies: Box<[NeighborTally]>,
    /// By port: when its packets were last looked at, and how many changes of neighbours and
    /// receipts there had been by then.
    reviewed: Box<[Option<(Time, u64)>]>,
}

impl<P> Hold<P> {
    pub fn new(ports: usize) -> Self {
        Self {
            queues: QUEUES.map(|_| VecDeque::with_capacity(CAPACITY)),
            tallies: vec![NeighborTally::default(); TALLIES].into(),
            reviewed: vec![None; ports].into(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(VecDeque::is_empty)
    }

    pub fn len(&self, queue: HoldQueue) -> usize {
        self.queues[queue as usize].len()
    }

    fn tally(&mut self, neighbor: u64) -> &mut NeighborTally {
        &mut self.tallies[neighbor as usize % TALLIES]
    }

    /// Returns the packet for which there is no room, if any.
    pub fn push(&mut self, held: Held<P>) -> Option<Held<P>> {
        let queue = match held.awaits {
            Stop::Neighbor(_) => HoldQueue::Neighbors,
            Stop::Peers | Stop::Receipt(_) => HoldQueue::Peers,
            _ => HoldQueue::Fragments,
        };
        let is_full = self.len(queue) == CAPACITY;
        if let Some(tally) = held.neighbor().map(|neighbor| self.tally(neighbor)) {
            if is_full && tally.held >= FAIR_SHARE {
                return Some(held);
            }
            tally.held += 1;
        }
        let evicted = if is_full { self.pop(queue) } else { None };
        self.queues[queue as usize].push_back(held);
        evicted
    }

    pub fn pop(&mut self, queue: HoldQueue) -> Option<Held<P>> {
        let held = self.queues[queue as usize].pop_front()?;
        if let Some(neighbor) = held.neighbor() {
            self.tally(neighbor).held -= 1;
        }
        Some(held)
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<Held<P>> {
        let has_expired = |held: &Held<P>| held.since + PATIENCE < now;
        // What waits for peers goes on without them.
        let queue = [HoldQueue::Neighbors, HoldQueue::Fragments]
            .into_iter()
            .find(|&queue| self.queues[queue as usize].front().is_some_and(has_expired))?;
        self.pop(queue)
    }

    /// A packet that has waited enough, or finds no room, is steered without the peers.
    pub fn may_wait_for_peers(&self, mode: Mode, held_since: Option<Time>, now: Time) -> bool {
        let patience = if mode == Mode::FullNat {
            PATIENCE_WITH_PEERS_FOR_A_PORT
        } else {
            PATIENCE_WITH_PEERS
        };
        self.has_room_for_peers() && held_since.is_none_or(|since| now < since + patience)
    }

    pub fn has_room_for_peers(&self) -> bool {
        self.len(HoldQueue::Peers) < CAPACITY
    }

    pub fn fragments_of(&self, datagram: u64) -> impl Iterator<Item = &Held<P>> {
        self.queues[HoldQueue::Fragments as usize]
            .iter()
            .filter(move |held| held.is_fragment_of(datagram))
    }

    /// Whether the port's packets should be looked at now. If so, they count as looked at.
    pub fn is_due(&mut self, port: usize, now: Time, news: u64) -> bool {
        let is_due = self.reviewed[port]
            .is_none_or(|(then, changes)| changes != news || then + REVIEW <= now);
        if is_due {
            self.reviewed[port] = Some((now, news));
        }
        is_due
    }

    pub fn make_due(&mut self, port: usize) {
        self.reviewed[port] = None;
    }

    /// Whether housekeeping should be told that this neighbour is wanted.
    pub fn should_ask(&mut self, neighbor: Neighbor, now: Time) -> bool {
        let neighbor = hash(neighbor);
        let (asked, then) = &mut self.tally(neighbor).last_asked;
        let should_ask = *asked != neighbor || *then + REMINDER <= now;
        if should_ask {
            (*asked, *then) = (neighbor, now);
        }
        should_ask
    }
}
