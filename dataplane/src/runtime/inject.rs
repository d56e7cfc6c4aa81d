//! Carries the frames that other threads make to a worker, since a transmit queue has one user.

use std::iter::from_fn;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use sidelane_engine::election::LONGEST_FRAME;
use sidelane_engine::{BURST, Packet, Pool, Time};

use crate::dpdk::{Mbuf, Mempool, QueuePair};

const URGENT_FRAMES: usize = 128;
const ORDINARY_FRAMES: usize = 8192;
/// Enough for a health probe over IPv6 in GUE over IPv6, under a VLAN tag.
const LONGEST_PROBE: usize = 158;
/// A worker that has stood still must not send what is no longer true: a router would take an old
/// BFD packet for the start of a new session, and end the real one seconds later.
const SHELF_LIFE: Duration = Duration::from_millis(250);

/// Frames lie in the ring itself, so the worker frees nothing and housekeeping holds no mbuf.
struct QueuedFrame<const ROOM: usize> {
    length: u16,
    bytes: [u8; ROOM],
}

impl<const ROOM: usize> QueuedFrame<ROOM> {
    fn new(frame: &[u8]) -> Option<Self> {
        let mut bytes = [0; ROOM];
        bytes.get_mut(..frame.len())?.copy_from_slice(frame);
        Some(Self { length: frame.len() as u16, bytes })
    }

    fn packet(&self, pool: &mut Mempool) -> Option<Mbuf> {
        let mut packet = pool.allocate(self.length.into())?;
        packet.head_mut().copy_from_slice(&self.bytes[..self.length.into()]);
        Some(packet)
    }
}

pub struct InjectQueue {
    /// Heartbeats, BGP and BFD, which must not wait behind thousands of probes.
    urgent: ArrayQueue<(Time, QueuedFrame<LONGEST_FRAME>)>,
    ordinary: ArrayQueue<QueuedFrame<LONGEST_PROBE>>,
}

impl InjectQueue {
    pub fn new() -> Self {
        Self { urgent: ArrayQueue::new(URGENT_FRAMES), ordinary: ArrayQueue::new(ORDINARY_FRAMES) }
    }

    /// Whether there was room.
    pub fn push(&self, frame: &[u8]) -> bool {
        QueuedFrame::new(frame).is_some_and(|frame| self.ordinary.push(frame).is_ok())
    }

    /// Without room, the oldest gives way.
    pub fn push_urgent(&self, frame: &[u8], now: Time) {
        QueuedFrame::new(frame).and_then(|frame| self.urgent.force_push((now + SHELF_LIFE, frame)));
    }

    /// Plain loads, where finding out through `pop` would take a fence.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.ordinary.is_empty()
    }

    /// Sends a burst of each kind at most. A lost frame is made up for by the protocols' retries.
    #[cold]
    pub fn send_some(
        &self,
        now: Time,
        queue: &mut QueuePair,
        pool: &mut Mempool,
        scratch: &mut Vec<Mbuf>,
        watch: impl FnOnce(&[Mbuf]),
    ) {
        let fresh = from_fn(|| self.urgent.pop()).take(BURST).filter(|(expiry, _)| now < *expiry);
        scratch.extend(fresh.filter_map(|(_, frame)| frame.packet(pool)));
        let ordinary = from_fn(|| self.ordinary.pop()).take(BURST);
        scratch.extend(ordinary.filter_map(|frame| frame.packet(pool)));
        watch(scratch);
        queue.send(scratch);
        scratch.clear();
    }
}
