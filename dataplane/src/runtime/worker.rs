//! The loop that a worker's core runs. It neither allocates, locks nor logs.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use sidelane_engine::{BURST, Time};

use super::outbox::Outbox;
use crate::dpdk::{Clock, Lane, Mbuf, Mempool, Order, Queue};

/// How long a worker goes on polling at full speed after its last packet.
const SPIN_MILLIS: u64 = 100;
/// Its pause between polls after that, and so the delay of the next first packet.
const NAP: Duration = Duration::from_micros(500);
/// A full transmit ring usually has room again within a few tries. Waiting longer would let one
/// slow peer hold up every port.
const SEND_TRIES: usize = 8;

pub struct Worker {
    pub engine: sidelane_engine::Worker<Mbuf>,
    pub lane: Lane,
    pub clock: Clock,
    /// By port.
    pub pools: Vec<Mempool>,
    /// By port, for the first worker, which has a queue on every open port. Empty for the others.
    pub outboxes: Vec<Arc<Outbox>>,
    pub spin: bool,
    pub load: Arc<CachePadded<Load>>,
}

/// What a worker has done so far.
#[derive(Default)]
pub struct Load {
    pub packets: AtomicU64,
    pub busy_cycles: AtomicU64,
}

impl Worker {
    pub fn run(self) {
        let Self { mut engine, mut lane, clock, mut pools, outboxes, spin, load } = self;
        let mut packets = Vec::with_capacity(4 * BURST);
        let (mut total, mut busy, mut last_packet) = (0, 0, 0);
        let mut cycles = clock.cycles();
        while lane.follow(|| engine.abandon_held()) == Order::Continue {
            let millis = clock.millis(cycles);
            let now = Time::from_millis(millis);
            let before = total;
            for (port, (queue, pool)) in lane.queues().iter_mut().zip(&mut pools).enumerate() {
                // Held packets are older than those in the ring, so they go first.
                engine.resume(now, port, &mut packets, pool);
                if !packets.is_empty() {
                    send(&mut engine, port, queue.as_mut(), &mut packets);
                }
                let Some(queue) = queue else { continue };
                queue.receive(&mut packets, BURST as u16);
                if !packets.is_empty() {
                    total += packets.len() as u64;
                    engine.process(now, port, &mut packets, pool);
                    send(&mut engine, port, Some(queue), &mut packets);
                }
                if let Some(outbox) = outboxes.get(port).filter(|outbox| !outbox.is_empty()) {
                    outbox.send_some(queue, pool, &mut packets);
                }
            }
            let start = std::mem::replace(&mut cycles, clock.cycles());
            if total != before {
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

/// Empties `packets`: what the device doesn't take is dropped and counted.
#[inline(always)]
fn send(
    engine: &mut sidelane_engine::Worker<Mbuf>,
    port: usize,
    queue: Option<&mut Queue>,
    packets: &mut Vec<Mbuf>,
) {
    if let Some(queue) = queue {
        for _ in 0..SEND_TRIES {
            queue.send(packets);
            if packets.is_empty() {
                return;
            }
        }
    }
    engine.unsent(port, packets.len());
    packets.clear();
}
