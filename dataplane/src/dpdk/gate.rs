//! Lets other threads take a port away from the workers, at the cost of one load a turn.
//!
//! Whoever changes a port's entry raises `revision`. Each worker compares it at the top of its
//! loop, copies the entries if it has moved, and acknowledges. Once all have acknowledged a
//! closing, none is inside that port's driver.

use std::marker::PhantomData;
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
            ports: vec![0; ports].into(),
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
    /// The port must be closed. Until `close` returns, `device` must stay started, with `queues`
    /// usable queue pairs that nobody else uses.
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
    /// The gate's entries, as of `revision`.
    ports: Box<[u32]>,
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
        for (copy, entry) in self.ports.iter_mut().zip(&gate.ports) {
            *copy = if gate.is_paused() { 0 } else { entry.load(Acquire) };
        }
        let recalls = gate.recalls.load(Relaxed);
        if std::mem::replace(&mut self.recalls, recalls) != recalls {
            free_packets();
        }
        gate.acknowledged[self.worker].store(self.revision, Release);
        if gate.stopped.load(Relaxed) { Order::Stop } else { Order::Continue }
    }

    /// `None` if the port is closed, or has too few queues for this worker.
    #[inline(always)]
    pub fn queue(&mut self, port: usize) -> Option<Queue<'_>> {
        let (device, index) = ((self.ports[port] >> 16) as u16, self.worker as u16);
        (index < self.pairs(port)).then_some(Queue { device, index, lender: PhantomData })
    }

    /// The queue pairs that all workers together have on the port.
    #[inline(always)]
    pub fn pairs(&self, port: usize) -> u16 {
        self.ports[port] as u16
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.gate.acknowledged[self.worker].store(u64::MAX, Release);
    }
}

/// A receive and a transmit queue that only this worker uses. It borrows the worker's side of the
/// gate, so the worker can't acknowledge a closing while it has one.
pub struct Queue<'a> {
    device: u16,
    index: u16,
    lender: PhantomData<&'a mut ()>,
}

impl Queue<'_> {
    /// # Safety
    /// While this exists, `device` must be started and closed to the workers.
    pub(super) unsafe fn first_of(device: u16) -> Self {
        Self { device, index: 0, lender: PhantomData }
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

    /// Leaves in `packets` those that the device did not take. They must be from this port's pool:
    /// a card frees them to one pool, and a zero-copy peer sees no other.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_has_its_queue_until_it_acknowledges_the_closing() {
        let (gate, mut workers) = Gate::new(1, 2);
        // SAFETY: no queue is used, so the device need not exist.
        unsafe { gate.open(0, 7, 1) };
        let queue_of = |worker: &mut Lane| worker.queue(0).map(|it| (it.device, it.index));
        workers.iter_mut().for_each(|worker| _ = worker.follow(|| {}));
        assert_eq!(workers.iter_mut().map(queue_of).collect::<Vec<_>>(), [Some((7, 0)), None]);
        let mut worker = workers.swap_remove(0);
        drop(workers);
        let before = gate.revision.load(Acquire);
        let closing = std::thread::spawn(move || gate.close(0));
        while worker.gate.revision.load(Acquire) == before {
            std::thread::yield_now();
        }
        assert!(!closing.is_finished() && queue_of(&mut worker).is_some());
        worker.follow(|| {});
        assert!(closing.join().unwrap() && queue_of(&mut worker).is_none());
    }
}
