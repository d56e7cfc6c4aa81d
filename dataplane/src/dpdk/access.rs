//! Lets other threads take a port away from the workers, at the cost of one load a turn.
//!
//! Whoever changes a port's entry raises `revision`. Each worker compares it at the top of its
//! loop, copies the entries if it has moved, and acknowledges. Once all have acknowledged a
//! closing, none is inside that port's driver.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use dpdk_sys as sys;

use super::{Mbuf, TxGuard};

#[derive(Default)]
pub struct PortAccess {
    revision: CachePadded<AtomicU64>,
    /// For each port, its DPDK id in the upper half and its usable queue pairs in the lower.
    ports: Box<[AtomicU32]>,
    /// By port. Unset where the driver can send every packet that there is.
    guards: Box<[OnceLock<TxGuard>]>,
    /// Counts the times that workers were told to give up the packets they hold.
    recalls: AtomicU64,
    /// Every port counts as closed, whatever its entry.
    paused: AtomicBool,
    stopped: AtomicBool,
    /// The revision that each worker has acted on.
    acknowledged: Box<[CachePadded<AtomicU64>]>,
}

impl PortAccess {
    /// Every port starts closed. Closing one waits for every worker's queues, so each of those must
    /// be either followed or dropped.
    pub fn new(ports: usize, workers: usize) -> (Arc<Self>, Vec<WorkerQueues>) {
        let access = Arc::new(Self {
            ports: (0..ports).map(|_| AtomicU32::new(0)).collect(),
            guards: (0..ports).map(|_| OnceLock::new()).collect(),
            acknowledged: (0..workers).map(|_| AtomicU64::new(u64::MAX).into()).collect(),
            ..Self::default()
        });
        let queues = |worker| WorkerQueues {
            access: access.clone(),
            worker,
            revision: u64::MAX,
            recalls: 0,
            ports: vec![0; ports].into(),
        };
        let queues = (0..workers).map(queues).collect();
        (access, queues)
    }

    /// Puts `guard` before the port's driver for good. Call it before the device is made.
    pub fn guard(&self, port: usize, guard: TxGuard) {
        self.guards[port].get_or_init(|| guard);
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

/// One worker's own queue pair on each open port.
pub struct WorkerQueues {
    access: Arc<PortAccess>,
    worker: usize,
    revision: u64,
    recalls: u64,
    /// The ports' entries, as of `revision`.
    ports: Box<[u32]>,
}

impl WorkerQueues {
    /// Follows changes to the ports, and breaks when the worker is to end. If `free_packets` is
    /// called, it must drop every `Mbuf` that this worker has.
    #[inline(always)]
    pub fn follow(&mut self, free_packets: impl FnOnce()) -> ControlFlow<()> {
        if self.access.revision.load(Relaxed) == self.revision {
            return ControlFlow::Continue(());
        }
        self.catch_up(free_packets)
    }

    #[cold]
    fn catch_up(&mut self, free_packets: impl FnOnce()) -> ControlFlow<()> {
        let access = &*self.access;
        if self.revision == u64::MAX {
            // Nobody waits for a worker that hasn't begun. Going through `revision` means that a
            // closing either sees this store or is seen below.
            access.acknowledged[self.worker].store(0, Relaxed);
            access.revision.fetch_add(1, AcqRel);
        }
        self.revision = access.revision.load(Acquire);
        for (copy, entry) in self.ports.iter_mut().zip(&access.ports) {
            *copy = if access.is_paused() { 0 } else { entry.load(Acquire) };
        }
        let recalls = access.recalls.load(Relaxed);
        if std::mem::replace(&mut self.recalls, recalls) != recalls {
            free_packets();
        }
        access.acknowledged[self.worker].store(self.revision, Release);
        if access.stopped.load(Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// `None` if the port is closed, or has too few queues for this worker.
    #[inline(always)]
    pub fn queue(&mut self, port: usize) -> Option<QueuePair<'_>> {
        let (device, index) = ((self.ports[port] >> 16) as u16, self.worker as u16);
        let guard = &self.access.guards[port];
        (index < self.pairs(port)).then_some(QueuePair { device, index, guard })
    }

    /// The queue pairs that all workers together have on the port.
    #[inline(always)]
    pub fn pairs(&self, port: usize) -> u16 {
        self.ports[port] as u16
    }
}

impl Drop for WorkerQueues {
    fn drop(&mut self) {
        self.access.acknowledged[self.worker].store(u64::MAX, Release);
    }
}

/// A receive and a transmit queue that only this worker uses. It borrows its [`WorkerQueues`],
/// so the worker can't acknowledge a closing while it has one.
pub struct QueuePair<'a> {
    device: u16,
    index: u16,
    guard: &'a OnceLock<TxGuard>,
}

impl<'a> QueuePair<'a> {
    /// # Safety
    /// While this exists, `device` must be the port's, started, and closed to the workers.
    pub(super) unsafe fn first_of(access: &'a PortAccess, port: usize, device: u16) -> Self {
        Self { device, index: 0, guard: &access.guards[port] }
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

    /// Takes packets of any port. Leaves in `packets` those that the device did not take.
    #[inline(always)]
    pub fn send(&mut self, packets: &mut Vec<Mbuf>) {
        let offered = self.guard.get().map_or(packets.len(), |guard| guard.admit(packets));
        if offered == 0 {
            return;
        }
        let (start, length) = (packets.as_mut_ptr(), packets.len());
        // SAFETY: the port is open to this worker alone on this queue, and the packets suit its
        // driver. That owns the first `sent` from here on, so they are overwritten, not dropped.
        unsafe {
            let sent = sys::sl_tx_burst(self.device, self.index, start.cast(), offered as u16);
            let sent = offered.min(sent.into());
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
        let (access, mut workers) = PortAccess::new(1, 2);
        // SAFETY: no queue is used, so the device need not exist.
        unsafe { access.open(0, 7, 1) };
        let queue_of = |worker: &mut WorkerQueues| worker.queue(0).map(|it| (it.device, it.index));
        workers.iter_mut().for_each(|worker| _ = worker.follow(|| {}));
        assert_eq!(workers.iter_mut().map(queue_of).collect::<Vec<_>>(), [Some((7, 0)), None]);
        let mut worker = workers.swap_remove(0);
        drop(workers);
        let before = access.revision.load(Acquire);
        let closing = std::thread::spawn(move || access.close(0));
        while worker.access.revision.load(Acquire) == before {
            std::thread::yield_now();
        }
        assert!(!closing.is_finished() && queue_of(&mut worker).is_some());
        _ = worker.follow(|| {});
        assert!(closing.join().unwrap() && queue_of(&mut worker).is_none());
    }
}
