//! What workers and the [`Claimant`](super::Claimant) pass to each other.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arrayvec::ArrayVec;
use crossbeam_queue::ArrayQueue;

use crate::snapshot::NetworkId;

/// Of heartbeats, and of what goes to and from the kernel: 1,500 bytes under a VLAN tag.
pub const LONGEST_FRAME: usize = 1518;

/// A copy of a frame that a worker received.
pub struct Diverted {
    pub network: NetworkId,
    pub frame: ArrayVec<u8, LONGEST_FRAME>,
}

pub struct Exchange {
    /// Two queues, so that a flood of one kind can't cause a fail-over of the other.
    pub heartbeats: ArrayQueue<Diverted>,
    pub routing: ArrayQueue<Diverted>,
    /// Whether a new address is answered for from its first moment, as there is nobody to ask.
    pub(super) is_alone: AtomicBool,
    /// The frames that the replica has sent.
    pub(super) generated: AtomicU64,
}

impl Exchange {
    pub fn is_alone(&self) -> bool {
        self.is_alone.load(Relaxed)
    }

    pub fn generated(&self) -> u64 {
        self.generated.load(Relaxed)
    }
}

impl Default for Exchange {
    fn default() -> Self {
        Self {
            heartbeats: ArrayQueue::new(256),
            routing: ArrayQueue::new(128),
            is_alone: AtomicBool::new(true),
            generated: AtomicU64::new(0),
        }
    }
}
