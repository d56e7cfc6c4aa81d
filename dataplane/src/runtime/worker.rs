//! The loop that a worker's core runs. It neither allocates, locks nor logs.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use sidelane_engine::{BURST, Time};

use super::inject::InjectQueue;
use super::software_rss::SoftwareRss;
use crate::capture::WorkerCaptures;
use crate::dpdk::{Clock, Mbuf, Mempool, QueuePair, WorkerQueues};

/// How long a worker goes on polling at full speed after its last packet.
const SPIN_MILLIS: u64 = 100;
/// Its pause between polls after that, and so the delay of the next first packet.
const NAP: Duration = Duration::from_micros(500);
/// A full transmit ring usually has room again within a few tries. Waiting longer would let one
/// slow peer hold up every port.
const SEND_TRIES: usize = 8;

pub type Engine = sidelane_engine::Worker<Mbuf>;

pub struct Worker {
    pub engine: Engine,
    pub queues: WorkerQueues,
    pub observer: WorkerCaptures,
    pub clock: Clock,
    /// By port.
    pub pools: Vec<Mempool>,
    /// By port, for the first worker, which has a queue on every open port. Empty for the others.
    pub inject_queues: Vec<Arc<InjectQueue>>,
    /// By port. Empty for a lone worker.
    pub software_rss: Vec<SoftwareRss>,
    pub spin: bool,
    pub load: Arc<CachePadded<WorkerLoad>>,
}

/// What a worker has done so far.
#[derive(Default)]
pub struct WorkerLoad {
    pub packets: AtomicU64,
    pub busy_cycles: AtomicU64,
    /// When it last went round its loop, in cycles.
    pub last_turn: AtomicU64,
}

impl Worker {
    pub fn run(self) {
        let Self {
            mut engine,
            mut queues,
            mut observer,
            clock,
            mut pools,
            inject_queues,
            mut software_rss,
            spin,
            load,
        } = self;
        let mut packets = Vec::with_capacity(4 * BURST);
        let (mut total, mut busy, mut last_packet) = (0, 0, 0);
        let mut cycles = clock.cycles();
        loop {
            let free_packets = || {
                engine.abandon_held();
                software_rss.iter_mut().for_each(SoftwareRss::abandon);
            };
            if queues.follow(free_packets).is_break() {
                break;
            }
            let millis = clock.millis(cycles);
            let now = Time::from_millis(millis);
            observer.follow(&mut engine, millis);
            let mut has_worked = false;
            for (port, pool) in pools.iter_mut().enumerate() {
                let pairs = queues.pairs(port);
                let rss =
                    software_rss.get_mut(port).and_then(|it| it.is_needed(pairs).then_some(it));
                let mut path = PortPath { port, queue: queues.queue(port), rss };
                // Held packets are older than those in the ring, so they go first.
                engine.resume(now, port, &mut packets, pool);
                observer.take_notes(&mut engine, &packets);
                if !packets.is_empty() {
                    path.send(&mut engine, &mut packets);
                }
                has_worked |= path.receive(&mut engine, &mut packets);
                observer.take_notes(&mut engine, &[]);
                if !packets.is_empty() {
                    total += packets.len() as u64;
                    observer.received(port, &packets);
                    engine.process(now, port, &mut packets, pool);
                    observer.processed(&mut engine, port, &packets);
                    path.send(&mut engine, &mut packets);
                    observer.take_notes(&mut engine, &[]);
                }
                let Some(queue) = &mut path.queue else { continue };
                if let Some(inject) = inject_queues.get(port).filter(|inject| !inject.is_empty()) {
                    let watch = |all: &[Mbuf]| observer.generated(port, all);
                    inject.send_some(clock.now(), queue, pool, &mut packets, watch);
                }
            }
            let start = std::mem::replace(&mut cycles, clock.cycles());
            load.last_turn.store(cycles, Relaxed);
            if has_worked {
                busy += cycles.saturating_sub(start);
                load.packets.store(total, Relaxed);
                load.busy_cycles.store(busy, Relaxed);
                last_packet = millis;
            } else if !spin && millis > last_packet + SPIN_MILLIS {
                engine.park();
                std::thread::sleep(NAP);
                cycles = clock.cycles();
            }
        }
        engine.abandon_held();
    }
}

/// How this worker's packets come from a port and return to it, in one turn.
struct PortPath<'a> {
    port: usize,
    queue: Option<QueuePair<'a>>,
    /// Only while the workers spread this port's flows themselves.
    rss: Option<&'a mut SoftwareRss>,
}

impl PortPath<'_> {
    /// Returns whether there was anything to do.
    #[inline(always)]
    fn receive(&mut self, engine: &mut Engine, packets: &mut Vec<Mbuf>) -> bool {
        match (&mut self.rss, self.queue.as_mut()) {
            (Some(rss), queue) => {
                return rss.receive(engine, queue, packets) || !packets.is_empty();
            }
            (None, Some(queue)) => queue.receive(packets, BURST as u16),
            (None, None) => {}
        }
        !packets.is_empty()
    }

    /// Empties `packets`: what the device doesn't take is dropped and counted.
    #[inline(always)]
    fn send(&mut self, engine: &mut Engine, packets: &mut Vec<Mbuf>) {
        match (&mut self.queue, &self.rss) {
            (Some(queue), _) => transmit(queue, packets),
            (None, Some(rss)) => rss.send(packets),
            (None, None) => {}
        }
        if !packets.is_empty() {
            engine.drop_unsent(self.port, packets);
        }
    }
}

/// Leaves in `packets` those that the device did not take.
#[inline(always)]
pub fn transmit(queue: &mut QueuePair, packets: &mut Vec<Mbuf>) {
    for _ in 0..SEND_TRIES {
        queue.send(packets);
        if packets.is_empty() {
            return;
        }
    }
}
