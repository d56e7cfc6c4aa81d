//! Lets other threads take a port away from the workers, at the cost of one load a turn.
//!
//! Whoever changes a port's entry raises `revision`. Each worker compares it at the top of its
//! loop, copies the entries if it has moved, and acknowledges. Once all have acknowledged a
//! closing, none is inside that port's driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use dpdk_sys as sys;

use super::Mbuf;

pub struct Gate {
    revision: CachePadded<AtomicU64>,
    /// For each port, its DPDK id in the upper half and its usable queue pairs in the lower.
    ports: Box<[AtomicU32]>,
    /// Counts the times that workers were told to give up the packets they hold.
    recalls: AtomicU64,
    /// Every port counts as closed, whatever its entry.
    paused: AtomicBool,
    stopped: AtomicBool,
    /// The revision that each worker has acted on.
    acknowledged: Box<[CachePadded<AtomicU64>]>,
}

impl Gate {
    /// A gate with every port closed, and a lane for each worker. Closing a port waits for every
    /// lane, so each must be either polled or dropped.
    pub fn new(ports: usize, workers: usize) -> (Arc<Self>, Vec<Lane>) {
        let gate = Arc::new(Self {
            revision: CachePadded::default(),
            ports: (0..ports).map(|_| AtomicU32::new(0)).collect(),
            recalls: AtomicU64::new(0),
            paused: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            acknowledged: (0..workers).map(|_| AtomicU64::new(u64::MAX).into()).collect(),
        });
        let lane = |worker| Lane {
            gate: gate.clone(),
            worker,
            revision: u64::MAX,
            recalls: 0,
            queues: (0..ports).map(|_| None).collect(),
            pairs: vec![0; ports].into(),
        };
        let lanes = (0..workers).map(lane).collect();
        (gate, lanes)
    }

    /// Tells the workers to end.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.revision.fetch_add(1, AcqRel);
    }

    /// Returns once every worker has left the ports alone, or taken them up again.
    pub fn pause(&self, paused: bool) {
        self.paused.store(paused, Relaxed);
        self.publish_and_wait();
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }

    /// # Safety
    /// Until `close` returns, `device` must stay started, with `queues` usable queue pairs.
    pub(super) unsafe fn open(&self, port: usize, device: u16, queues: u16) {
        self.ports[port].store(u32::from(device) << 16 | u32::from(queues), Release);
        self.revision.fetch_add(1, AcqRel);
    }

    /// Returns once no worker can be inside the port's driver, and says whether it was open.
    pub(super) fn close(&self, port: usize) -> bool {
        let was_open = self.ports[port].swap(0, Relaxed) as u16 != 0;
        if was_open {
            self.publish_and_wait();
        }
        was_open
    }

    /// Returns once every worker has freed the packets that it held.
    pub(super) fn recall_packets(&self) {
        self.recalls.fetch_add(1, Relaxed);
        self.publish_and_wait();
    }

    fn publish_and_wait(&self) {
        let revision = self.revision.fetch_add(1, AcqRel) + 1;
        while self.acknowledged.iter().any(|worker| worker.load(Acquire) < revision) {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// One worker's side of the gate: its own queue pair on each open port.
pub struct Lane {
    gate: Arc<Gate>,
    worker: usize,
    revision: u64,
    recalls: u64,
    queues: Box<[Option<Queue>]>,
    pairs: Box<[u16]>,
}

#[derive(PartialEq)]
pub enum Order {
    Continue,
    Stop,
}

impl Lane {
    /// Follows changes to the ports. If `free_packets` is called, it must drop every `Mbuf` that
    /// this worker has.
    #[inline(always)]
    pub fn follow(&mut self, free_packets: impl FnOnce()) -> Order {
        if self.gate.revision.load(Relaxed) == self.revision {
            return Order::Continue;
        }
        self.catch_up(free_packets)
    }

    #[cold]
    fn catch_up(&mut self, free_packets: impl FnOnce()) -> Order {
        let gate = &*self.gate;
        if self.revision == u64::MAX {
            // Nobody waits for a worker that hasn't begun. Going through `revision` means that a
            // closing either sees this store or is seen below.
            gate.acknowledged[self.worker].store(0, Relaxed);
            gate.revision.fetch_add(1, AcqRel);
        }
        self.revision = gate.revision.load(Acquire);
        let index = self.worker as u16;
        for ((queue, pairs), port) in self.queues.iter_mut().zip(&mut self.pairs).zip(&gate.ports) {
            let entry = if gate.is_paused() { 0 } else { port.load(Acquire) };
            *pairs = entry as u16;
            *queue =
                (index < entry as u16).then_some(Queue { device: (entry >> 16) as u16, index });
        }
        let recalls = gate.recalls.load(Relaxed);
        if std::mem::replace(&mut self.recalls, recalls) != recalls {
            free_packets();
        }
        gate.acknowledged[self.worker].store(self.revision, Release);
        if gate.stopped.load(Relaxed) { Order::Stop } else { Order::Continue }
    }

    /// By port; `None` where the port is closed or has too few queues for this worker.
    #[inline(always)]
    pub fn queues(&mut self) -> &mut [Option<Queue>] {
        &mut self.queues
    }

    /// The queue pairs that all workers together have on the port.
    #[inline(always)]
    pub fn pairs(&self, port: usize) -> u16 {
        self.pairs[port]
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.gate.acknowledged[self.worker].store(u64::MAX, Release);
    }
}

/// A receive and a transmit queue that only this worker uses.
pub struct Queue {
    device: u16,
    index: u16,
}

impl Queue {
    /// # Safety
    /// While this exists, `device` must be started and closed to the workers.
    pub(super) unsafe fn first_of(device: u16) -> Self {
        Self { device, index: 0 }
    }

    /// Appends up to `most` packets, without growing the vector.
    #[inline(always)]
    pub fn receive(&mut self, packets: &mut Vec<Mbuf>, most: u16) {
        let room = &mut packets.spare_capacity_mut()[..most.into()];
        // SAFETY: the port is open to this worker alone on this queue. `Mbuf` is a transparent
        // pointer, and the driver hands over as many as it says.
        unsafe {
            let count = sys::sl_rx_burst(self.device, self.index, room.as_mut_ptr().cast(), most);
            packets.set_len(packets.len() + usize::from(count));
        }
    }

    /// Leaves in `packets` those that the device did not take.
    #[inline(always)]
    pub fn send(&mut self, packets: &mut Vec<Mbuf>) {
        let (start, length) = (packets.as_mut_ptr(), packets.len());
        // SAFETY: the port is open to this worker alone on this queue. The driver owns the first
        // `sent` packets from here on, so they are overwritten without being dropped.
        unsafe {
            let sent = sys::sl_tx_burst(self.device, self.index, start.cast(), length as u16);
            let sent = length.min(sent.into());
            if sent < length {
                start.copy_from(start.add(sent), length - sent);
            }
            packets.set_len(length - sent);
        }
    }
}
