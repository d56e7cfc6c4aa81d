//! The steps of an insertion. A caller that makes two entries at once takes each step for both.

use super::atomic::write_before_loads;
use super::probe::Probe;
use super::slot::{Slot, WAYS};
use super::spill::Marks;
use super::{Meta, Place, Words};

/// A slot that was chosen for a key.
pub struct Vacancy<'a, K, V> {
    /// The slot's meta word at that time.
    pub(super) before: Meta,
    wanted: SlotClaim<'a, K, V>,
}

impl<'a, K: Words, V: Words> Vacancy<'a, K, V> {
    #[inline(always)]
    pub(super) fn new(place: &Place<'a, K, V>, index: usize, before: Meta) -> Self {
        let (probe, hash, marks) = (place.probe, place.hash, &place.table.marks);
        let (slot, word) = (probe.slot(index), before.claimed(hash));
        Self { before, wanted: SlotClaim { probe, slot, index, word, hash, marks } }
    }

    pub(super) fn index(&self) -> usize {
        self.wanted.index
    }

    /// Fails if the slot has changed since.
    #[inline(always)]
    pub fn claim(self) -> Option<SlotClaim<'a, K, V>> {
        self.wanted.slot.exchange(self.before, self.wanted.word).then_some(self.wanted)
    }
}

/// A slot that this thread has claimed for a key, and must commit or withdraw.
#[must_use]
pub struct SlotClaim<'a, K, V> {
    probe: Probe<'a, K, V>,
    slot: Slot<'a, K, V>,
    index: usize,
    pub(super) word: Meta,
    hash: u64,
    marks: &'a Marks,
}

impl<K: Words, V: Words> SlotClaim<'_, K, V> {
    /// True only if no other slot has the key or is claimed for it, and mostly then.
    #[inline(always)]
    pub fn is_alone(&self) -> bool {
        let (probe, rivals) = (self.probe, self.word.rivals());
        write_before_loads();
        // The meta words are loaded first: a rival that has committed by then shows by its key.
        let claims = |bucket| probe.metas(bucket, rivals) << (bucket * WAYS);
        let claims = claims(0) | claims(1) | claims(2);
        let hints = |bucket| probe.hints(bucket) << (bucket * WAYS);
        // Our own slot may still have the key from an earlier entry.
        (claims | hints(0) | hints(1) | hints(2)) & !(1 << self.index) == 0
            && !self.marks.has(self.hash)
    }

    /// Makes the entry, unless a rival has overruled the claim.
    #[inline(always)]
    pub fn commit(self, meta: Meta, value: V) -> bool {
        self.slot.commit(self.word, meta, (self.probe.key, value))
    }

    #[inline(always)]
    pub fn withdraw(self) {
        self.slot.withdraw(self.word);
    }
}
