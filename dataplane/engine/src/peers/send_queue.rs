//! All that workers have to do with flow sync, which is only for SCTP and egress. They point out what
//! they have changed, and hold a packet while a peer may still tell of its association, or has yet to
//! hear of its egress flow. `flush` tells flow sync through here too.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crossbeam_queue::{ArrayQueue, SegQueue};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::conntrack::RecordKind;
use crate::snapshot::Service;
use crate::table::{Cells, Meta, Place, Words};
use crate::wire::address::{Address, with_family};
use crate::wire::transport::Ports;

/// A hint that finds no room only delays its entry until the next audit.
const HINTS: usize = 1 << 14;

#[derive(Default)]
pub struct SendQueue {
    on: OnceLock<On>,
    has_peers: AtomicBool,
    /// Counts the times that a worker has asked to be told when the peers have what it pointed out.
    asked: AtomicU64,
    /// How many of those requests are met.
    received: AtomicU64,
}

/// What exists only once flow sync is turned on.
struct On {
    /// The same on all replicas, and secret.
    key: u64,
    /// Tables and hashes of keys.
    hints: ArrayQueue<(RecordKind, u64)>,
    flushed: SegQueue<(RecordKind, Meta, Cells)>,
}

impl SendQueue {
    pub fn open(&self, key: u64) {
        self.on.get_or_init(|| On { key, hints: ArrayQueue::new(HINTS), flushed: SegQueue::new() });
    }

    pub fn next_hint(&self) -> Option<(RecordKind, u64)> {
        self.on.get()?.hints.pop()
    }

    /// Has the peers forget an entry that an operator has flushed, or they would bring it back.
    pub fn note_flushed(&self, kind: RecordKind, meta: Meta, cells: Cells) {
        self.on.get().inspect(|on| on.flushed.push((kind, meta, cells)));
    }

    pub fn next_flushed(&self) -> Option<(RecordKind, Meta, Cells)> {
        self.on.get()?.flushed.pop()
    }

    pub fn set_has_peers(&self, has_peers: bool) {
        if self.has_peers() != has_peers {
            self.has_peers.store(has_peers, Relaxed);
        }
    }

    pub fn has_peers(&self) -> bool {
        self.has_peers.load(Relaxed)
    }

    /// Asks for a receipt for all that has been pointed out so far.
    pub fn ask_for_receipt(&self) {
        if self.has_peers() {
            self.asked.fetch_add(1, Release);
        }
    }

    /// The number of the latest receipt, while that is outstanding.
    pub fn awaited_receipt(&self) -> Option<u64> {
        Some(self.asked.load(Acquire)).filter(|&asked| asked > self.receipts())
    }

    pub fn receipts(&self) -> u64 {
        self.received.load(Relaxed)
    }

    pub fn give_receipts(&self, up_to: u64) {
        self.received.store(up_to, Relaxed);
    }

    /// Runs `change`, and has the entry at `place` looked at if that changed it.
    #[inline(always)]
    pub fn watch<K: Words, V: Words, T>(
        &self,
        kind: RecordKind,
        place: &Place<K, V>,
        change: impl FnOnce() -> T,
    ) -> T {
        let before = self.on.get().map(|on| (on, meta_at(place)));
        let outcome = change();
        if let Some((on, before)) = before
            && meta_at(place) != before
        {
            let _ = on.hints.push((kind, place.hash()));
        }
        outcome
    }

    /// With flow sync, the id that every replica gives to an association opened from here.
    pub fn association_id(&self, service: &Service, client: IpAddr, ports: Ports) -> Option<u64> {
        let (key, group) = (self.on.get()?.key, service.config.association_group.as_ref());
        let scope = group.unwrap_or(&service.config.name).as_bytes();
        let seed = xxh3_64_with_seed(scope, key ^ u64::from(group.is_some()));
        let seed = xxh3_64_with_seed(&ports.bytes(), seed);
        Some(with_family!(client, |client| xxh3_64_with_seed(client.bytes().as_ref(), seed)))
    }
}

#[inline(never)]
fn meta_at<K: Words, V: Words>(place: &Place<K, V>) -> Option<Meta> {
    place.find().map(|entry| entry.meta)
}
