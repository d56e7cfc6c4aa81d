//! What workers, health checks and the election pass to each other.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;
use crossbeam_queue::ArrayQueue;

use crate::Time;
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
    pub is_alone: AtomicBool,
    /// The frames that the replica has sent.
    pub generated: AtomicU64,
    /// Until when the claims hold, in milliseconds. Workers wake from a pause before the election.
    pub claims_expire: AtomicU64,
    /// The services of which fewer backends than `min_ready` pass. Workers never take this lock.
    unhealthy: Mutex<Arc<BTreeSet<String>>>,
}

impl Exchange {
    pub fn is_alone(&self) -> bool {
        self.is_alone.load(Relaxed)
    }

    pub fn claims_hold(&self, now: Time) -> bool {
        now.as_millis() < self.claims_expire.load(Acquire)
    }

    pub fn unhealthy(&self) -> Arc<BTreeSet<String>> {
        self.unhealthy.lock().expect("nothing panics under the lock").clone()
    }

    pub fn set_unhealthy(&self, services: BTreeSet<String>) {
        if *self.unhealthy() != services {
            *self.unhealthy.lock().expect("nothing panics under the lock") = services.into();
        }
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
            claims_expire: AtomicU64::new(u64::MAX),
            unhealthy: Mutex::default(),
        }
    }
}
