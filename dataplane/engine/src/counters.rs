//! One thread's counters. Only that thread writes them, so no increment is a locked instruction.

use std::io;

use crate::DropReason;
use crate::conntrack::Changes;
use crate::snapshot::NetworkId;
use crate::table::atomic::{AtomicU64, Ordering::Relaxed};
use crate::table::prefetch::prefetch;
use crate::table::{Memory, Meta};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        add(&self.0, amount);
    }

    /// Subtracts as much of `amount` as there is, and returns how much that was.
    pub fn take(&self, amount: u64) -> u64 {
        let taken = amount.min(self.get());
        self.add(taken.wrapping_neg());
        taken
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[inline(always)]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

/// What is counted for each service, besides its backends' traffic.
#[derive(Clone, Copy)]
pub enum ServiceEvent {
    Limited,
    NotAllowed,
    EgressPacket,
}

impl ServiceEvent {
    pub const COUNT: usize = 3;

    pub fn of(denied: DropReason) -> Option<Self> {
        use DropReason::{ConnectionLimit, NewFlowLimit, NotAllowed, Quota};
        match denied {
            ConnectionLimit | NewFlowLimit | Quota => Some(Self::Limited),
            NotAllowed => Some(Self::NotAllowed),
            _ => None,
        }
    }
}

#[repr(align(128))]
pub struct Counters {
    pub received: Counter,
    pub forwarded: Counter,
    pub answered: Counter,
    pub dropped: Counter,
    pub held: Counter,
    pub generated: Counter,
    pub untracked: Counter,
    pub evicted: Counter,
    pub room: Changes,
    /// By network, then by reason.
    drops: Memory,
    /// Packets and bytes by backend.
    traffic: Memory,
    /// By service, then by [`ServiceEvent`].
    events: Memory,
}

impl Counters {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            received: Counter::default(),
            forwarded: Counter::default(),
            answered: Counter::default(),
            dropped: Counter::default(),
            held: Counter::default(),
            generated: Counter::default(),
            untracked: Counter::default(),
            evicted: Counter::default(),
            room: Changes::default(),
            drops: Memory::zeroed(NetworkId::LIMIT as usize * DropReason::ALL.len())?,
            traffic: Memory::zeroed(2 * Meta::BACKENDS as usize)?,
            events: Memory::zeroed(ServiceEvent::COUNT * Meta::OWNERS as usize)?,
        })
    }

    fn drop_counter(&self, network: NetworkId, reason: DropReason) -> &AtomicU64 {
        &self.drops.words()[network.index() * DropReason::ALL.len() + reason as usize]
    }

    pub fn count_drops(&self, network: NetworkId, reason: DropReason, packets: u64) {
        self.dropped.add(packets);
        add(self.drop_counter(network, reason), packets);
    }

    pub fn drops(&self, network: NetworkId, reason: DropReason) -> u64 {
        self.drop_counter(network, reason).load(Relaxed)
    }

    pub fn count_event(&self, service: u32, event: ServiceEvent) {
        add(&self.events.words()[ServiceEvent::COUNT * service as usize + event as usize], 1);
    }

    /// By [`ServiceEvent`].
    pub fn events(&self, service: u32) -> [u64; ServiceEvent::COUNT] {
        self.events.words().as_chunks().0[service as usize].each_ref().map(|it| it.load(Relaxed))
    }

    #[inline(always)]
    pub fn traffic(&self) -> Traffic<'_> {
        let counters = self.traffic.words().as_chunks().0.first_chunk();
        Traffic(counters.expect("there are counters for every backend id"))
    }
}

/// What went to each backend.
#[derive(Clone, Copy)]
pub struct Traffic<'a>(&'a [[AtomicU64; 2]; Meta::BACKENDS as usize]);

impl Traffic<'_> {
    #[inline(always)]
    pub fn count(self, backend: u32, bytes: usize) {
        let [packets, total] = &self.0[backend as usize];
        add(packets, 1);
        add(total, bytes as u64);
    }

    #[inline(always)]
    pub fn prefetch(self, backend: u32) {
        prefetch(&self.0[backend as usize]);
    }

    /// Packets and bytes.
    pub fn get(self, backend: u32) -> [u64; 2] {
        self.0[backend as usize].each_ref().map(|counter| counter.load(Relaxed))
    }
}
