//! The loop that a worker's core runs. It neither allocates, locks nor logs.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use sidelane_engine::{BURST, Time};

use super::backoff::Backoff;
use super::inject::InjectQueue;
use super::software_rss::SoftwareRss;
use crate::capture::WorkerCaptures;
use crate::dpdk::{Clock, Mbuf, Mempool, QueuePair, WorkerQueues};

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
            queues,
            mut observer,
            clock,
            mut pools,
            inject_queues,
            software_rss,
            spin,
            load,
        } = self;
        let mut packets = Vec::with_capacity(4 * BURST);
        let mut crossing = Vec::with_capacity(4 * BURST);
        let mut paths = PortPaths { queues, software_rss };
        let (mut total, mut busy, mut backoff) = (0, 0, Backoff::default());
        let mut cycles = clock.cycles();
        loop {
            let free_packets = || {
                engine.abandon_held();
                paths.software_rss.iter_mut().for_each(SoftwareRss::abandon);
            };
            if paths.queues.follow(free_packets).is_break() {
                break;
            }
            let millis = clock.millis(cycles);
            let now = Time::from_millis(millis);
            observer.follow(&mut engine, millis);
            let (mut has_worked, mut has_sent, earlier) = (false, false, total);
            for (port, pool) in pools.iter_mut().enumerate() {
                // Held packets are older than those in the ring, so they go first.
                engine.resume(now, port, &mut packets, pool);
                observer.take_notes(&mut engine, &packets);
                if !packets.is_empty() {
                    paths.send(&mut engine, port, &mut packets, &mut crossing);
                }
                has_worked |= paths.receive(&mut engine, port, &mut packets);
                observer.take_notes(&mut engine, &[]);
                if !packets.is_empty() {
                    total += packets.len() as u64;
                    observer.received(port, &packets);
                    engine.process(now, port, &mut packets, pool);
                    has_sent |= !packets.is_empty();
                    observer.processed(&mut engine, port, &packets);
                    paths.send(&mut engine, port, &mut packets, &mut crossing);
                    observer.take_notes(&mut engine, &[]);
                }
                if let Some(inject) = inject_queues.get(port).filter(|inject| !inject.is_empty())
                    && let Some(queue) = &mut paths.queues.queue(port)
                {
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
                // With no packets of its own, it has passed on those of other workers.
                backoff.note_burst(millis, has_sent || total == earlier);
            } else if !spin && let Some(nap) = backoff.nap(millis) {
                engine.park();
                std::thread::sleep(nap);
                cycles = clock.cycles();
            }
        }
        engine.abandon_held();
    }
}

/// How this worker's packets come from the ports, and get to them.
struct PortPaths {
    queues: WorkerQueues,
    software_rss: Vec<SoftwareRss>,
}

impl PortPaths {
    /// Returns whether there was anything to do.
    #[inline(always)]
    fn receive(&mut self, engine: &mut Engine, port: usize, packets: &mut Vec<Mbuf>) -> bool {
        let pairs = self.queues.pairs(port);
        let rss = self.software_rss.get_mut(port).and_then(|it| it.is_needed(pairs).then_some(it));
        match (rss, self.queues.queue(port).as_mut()) {
            (Some(rss), queue) => {
                return rss.receive(engine, queue, packets) || !packets.is_empty();
            }
            (None, Some(queue)) => queue.receive(packets, BURST as u16),
            (None, None) => {}
        }
        !packets.is_empty()
    }

    /// Sends what the engine has just made of packets from `port`, each frame by its own port.
    #[inline(always)]
    fn send(
        &mut self,
        engine: &mut Engine,
        port: usize,
        frames: &mut Vec<Mbuf>,
        crossing: &mut Vec<Mbuf>,
    ) {
        while let Some(exit) = engine.take_crossing(frames, crossing) {
            self.send_by(engine, exit, crossing);
        }
        self.send_by(engine, port, frames);
    }

    /// Empties `frames`: what the device doesn't take is dropped and counted.
    #[inline(always)]
    fn send_by(&mut self, engine: &mut Engine, port: usize, frames: &mut Vec<Mbuf>) {
        let is_open = self.queues.pairs(port) > 0;
        match (&mut self.queues.queue(port), self.software_rss.get(port)) {
            (Some(queue), _) => transmit(queue, frames),
            (None, Some(rss)) if is_open => rss.send(frames),
            (None, _) => {}
        }
        if !frames.is_empty() {
            engine.drop_unsent(port, frames);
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
