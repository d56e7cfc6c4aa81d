//! RSS in software, for a port whose device can't give every worker its share.
//!
//! A worker with a queue deals what it receives to the workers' rx rings by a hash of the flow. One
//! without a queue leaves its output in its tx ring, for one that has a queue to send. A flow takes
//! the same rings every time, so its packets stay in order. What crosses from another port takes the
//! tx ring too, even if this port's flows are not spread.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_api::messages::Rss;
use sidelane_engine::{BURST, Packet, spread};

use super::worker::{Engine, transmit};
use crate::dpdk::{Mbuf, MbufRing, QueuePair};
use crate::ports::RssPolicy;

/// One worker's rings on one port.
struct WorkerRings {
    rx: MbufRing,
    tx: MbufRing,
    /// Packets from `tx` that the device did not take, for their worker to count.
    unsent: AtomicUsize,
}

/// One worker's part in spreading one port's flows.
pub struct SoftwareRss {
    port: usize,
    worker: usize,
    policy: RssPolicy,
    rings: Arc<[WorkerRings]>,
    /// The port's open queue pairs, and what follows from them.
    pairs: usize,
    rss: Rss,
    /// A burst, sorted by worker.
    piles: Vec<Vec<Mbuf>>,
    scratch: Vec<Mbuf>,
}

impl SoftwareRss {
    /// By worker, then by port. A lone worker has none.
    pub fn plan(policies: &[RssPolicy], workers: usize) -> Vec<Vec<Self>> {
        let mut all: Vec<Vec<Self>> = (0..workers).map(|_| Vec::new()).collect();
        for (port, &policy) in policies.iter().enumerate().filter(|_| workers > 1) {
            let rings =
                |_| WorkerRings { rx: MbufRing::new(), tx: MbufRing::new(), unsent: 0.into() };
            let rings: Arc<[WorkerRings]> = (0..workers).map(rings).collect();
            for (worker, by_port) in all.iter_mut().enumerate() {
                by_port.push(Self {
                    port,
                    worker,
                    policy,
                    rings: rings.clone(),
                    pairs: 0,
                    rss: Rss::None,
                    piles: (0..workers).map(|_| Vec::with_capacity(BURST)).collect(),
                    scratch: Vec::with_capacity(BURST),
                });
            }
        }
        all
    }

    fn own(&self) -> &WorkerRings {
        &self.rings[self.worker]
    }

    /// Whether there is anything to do, with `pairs` queue pairs open.
    #[inline]
    pub fn is_needed(&mut self, pairs: u16) -> bool {
        if std::mem::replace(&mut self.pairs, pairs.into()) != usize::from(pairs) {
            self.rss = self.policy.with(pairs, self.rings.len());
        }
        // A port that is no longer spread may have left something behind.
        matches!(self.rss, Rss::Software | Rss::SoftwareForSctp)
            || self.own().rx.len() + self.own().tx.len() + self.own().unsent.load(Relaxed) > 0
            || (self.pairs < self.rings.len()
                && served(&self.rings, self.worker, self.pairs).any(|rings| rings.tx.len() > 0))
    }

    /// Whether this worker's output goes through its tx ring.
    fn sends_through_another(&self) -> bool {
        self.pairs > 0 && self.worker >= self.pairs
    }

    /// Puts this worker's next burst in `packets`. Returns whether it did work for the others.
    #[inline(never)]
    pub fn receive(
        &mut self,
        engine: &mut Engine,
        mut queue: Option<&mut QueuePair>,
        packets: &mut Vec<Mbuf>,
    ) -> bool {
        if self.own().unsent.load(Relaxed) > 0 {
            engine.unsent(self.port, self.own().unsent.swap(0, Relaxed));
        }
        if self.sends_through_another() {
            self.own().rx.pop(packets, BURST.min(MbufRing::CAPACITY - self.own().tx.len()));
            return false;
        }
        let has_relayed = self.relay(queue.as_deref_mut());
        // Half, so that neither source starves the other.
        self.own().rx.pop(packets, BURST / 2);
        let has_dealt = queue.is_some_and(|queue| self.deal(engine, queue, packets));
        has_relayed || has_dealt
    }

    /// Sends what is in the tx rings that this worker serves, or drops it if the port is closed.
    fn relay(&mut self, mut queue: Option<&mut QueuePair>) -> bool {
        let mut has_relayed = false;
        for rings in served(&self.rings, self.worker, self.pairs) {
            rings.tx.pop(&mut self.scratch, BURST);
            has_relayed |= !self.scratch.is_empty();
            if let Some(queue) = queue.as_deref_mut().filter(|_| !self.scratch.is_empty()) {
                transmit(queue, &mut self.scratch);
            }
            if !self.scratch.is_empty() {
                rings.unsent.fetch_add(self.scratch.len(), Relaxed);
                self.scratch.clear();
            }
        }
        has_relayed
    }

    fn deal(&mut self, engine: &mut Engine, queue: &mut QueuePair, own: &mut Vec<Mbuf>) -> bool {
        let is_full = |rings: &WorkerRings| rings.rx.len() + BURST > MbufRing::CAPACITY;
        // Packets are safer in the device's queue. But SCTP alone must not hold up the rest.
        if self.rss == Rss::Software && self.rings.iter().any(is_full) {
            return false;
        }
        queue.receive(&mut self.scratch, (BURST - own.len()) as u16);
        if self.scratch.is_empty() {
            return false;
        }
        self.scratch.iter().for_each(Packet::prefetch);
        for packet in self.scratch.drain(..) {
            let flow = spread::FlowHash::of(packet.head()).filter(|flow| match self.rss {
                Rss::SoftwareForSctp => flow.is_sctp,
                rss => rss == Rss::Software,
            });
            match flow.map(|flow| flow.worker(self.piles.len())).filter(|&to| to != self.worker) {
                Some(worker) => self.piles[worker].push(packet),
                None => own.push(packet),
            }
        }
        for (pile, rings) in self.piles.iter_mut().zip(&*self.rings) {
            if !pile.is_empty() {
                rings.rx.push(pile);
            }
            if !pile.is_empty() {
                engine.turn_away(self.port, pile);
            }
        }
        true
    }

    /// For a worker without a queue on the open port. Leaves in `packets` what can't be sent.
    pub fn send(&self, packets: &mut Vec<Mbuf>) {
        self.own().tx.push(packets);
    }

    /// Frees what may be a closed port's in this worker's rings. Any port's may wait to be sent.
    pub fn abandon(&mut self) {
        let own = &self.rings[self.worker];
        while own.tx.len() > 0 {
            own.tx.pop(&mut self.scratch, BURST);
            own.unsent.fetch_add(self.scratch.drain(..).count(), Relaxed);
        }
        while self.pairs == 0 && own.rx.len() > 0 {
            own.rx.pop(&mut self.scratch, BURST);
            self.scratch.clear();
        }
    }
}

/// The rings whose output `worker` sends, or drops if the port is closed.
fn served(
    rings: &[WorkerRings],
    worker: usize,
    pairs: usize,
) -> impl Iterator<Item = &WorkerRings> {
    rings[worker..].iter().step_by(if worker < pairs { pairs } else { rings.len() })
}
