//! Carries housekeeping's frames to a worker, since a transmit queue has one user.

use crossbeam_queue::ArrayQueue;
use sidelane_engine::{BURST, Packet, Pool};

use crate::dpdk::{Mbuf, Mempool, Queue};

/// Enough for a health probe over IPv6 in GUE over IPv6, under a VLAN tag.
const LONGEST_FRAME: usize = 158;
const FRAMES: usize = 8192;

/// Frames lie in the ring itself, so the worker frees nothing and housekeeping holds no mbuf.
struct Frame {
    length: u8,
    bytes: [u8; LONGEST_FRAME],
}

pub struct Outbox(ArrayQueue<Frame>);

impl Outbox {
    pub fn new() -> Self {
        Self(ArrayQueue::new(FRAMES))
    }

    /// Whether there was room.
    pub fn push(&self, frame: &[u8]) -> bool {
        let mut bytes = [0; LONGEST_FRAME];
        let Some(room) = bytes.get_mut(..frame.len()) else { return false };
        room.copy_from_slice(frame);
        self.0.push(Frame { length: frame.len() as u8, bytes }).is_ok()
    }

    /// Two plain loads, where finding out through `pop` would take a fence.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends a burst at most. A lost frame is made up for by the protocols' retries.
    #[cold]
    pub fn send_some(
        &self,
        queue: &mut Queue,
        pool: &mut Mempool,
        scratch: &mut Vec<Mbuf>,
        watch: impl FnOnce(&[Mbuf]),
    ) {
        for Frame { length, bytes } in std::iter::from_fn(|| self.0.pop()).take(BURST) {
            if let Some(mut packet) = pool.allocate(length.into()) {
                packet.head_mut().copy_from_slice(&bytes[..length.into()]);
                scratch.push(packet);
            }
        }
        watch(scratch);
        queue.send(scratch);
        scratch.clear();
    }
}
