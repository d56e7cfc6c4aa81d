//! The least that a lookup needs, for the burst path to carry from stage to stage.

use std::hint::select_unpredictable;

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Relaxed, SeqCst};
use super::memory::{Length, Span};
use super::meta::MetaTest;
use super::prefetch::prefetch;
use super::row::matching;
use super::slot::{LINE, Slot, WAYS};
use super::{Meta, Words};

/// The buckets in which a key may be.
pub const REACH: usize = 3;

impl<K: Words, V: Words> Length for (K, V) {
    const STEP: usize = Slot::<K, V>::BUCKET;
    const WORDS: usize = REACH * Self::STEP;
}

#[derive(Clone, Copy)]
pub struct Probe<'a, K, V> {
    pub(super) buckets: Span<'a, (K, V)>,
    pub(super) key: K,
}

impl<'a, K: Words, V: Words> Probe<'a, K, V> {
    const BUCKET: usize = Slot::<K, V>::BUCKET;

    /// Prefetches the first bucket.
    #[inline(always)]
    pub fn prefetch(&self) {
        (0..Self::BUCKET / LINE).for_each(|line| prefetch(&self.buckets.words()[line * LINE]));
    }

    /// Prefetches that bucket's first line, and so has its page walked.
    #[inline(always)]
    pub fn prefetch_start(&self) {
        prefetch(&self.buckets.words()[0]);
    }

    /// Prefetches as much of the other buckets as tells that the key is not in them.
    #[inline(always)]
    pub fn prefetch_overflow(&self) {
        (1..REACH).for_each(|bucket| prefetch(&self.buckets.words()[bucket * Self::BUCKET]));
    }

    #[inline(always)]
    pub(super) fn slot(&self, index: usize) -> Slot<'a, K, V> {
        Slot::new(self.buckets.words(), index / WAYS, index % WAYS)
    }

    /// A bit for each slot of a bucket whose meta word passes the test.
    #[inline(always)]
    pub(super) fn metas(&self, bucket: usize, test: MetaTest) -> u32 {
        matching(self.row(bucket, 0), SeqCst, test.mask, test.wanted)
    }

    /// A bit for each slot of a bucket whose hint is the key's.
    #[inline(always)]
    pub(super) fn hints(&self, bucket: usize) -> u32 {
        matching(self.row(bucket, 1), Relaxed, !0, self.key.word(0))
    }

    #[inline(always)]
    fn row(&self, bucket: usize, row: usize) -> &'a [AtomicU64; WAYS] {
        &self.buckets.words().as_chunks().0[bucket * Self::BUCKET / WAYS + row]
    }

    /// The slot of the first bucket that has the key if any has, found without a branch.
    #[inline(always)]
    fn likeliest_slot(&self) -> Slot<'a, K, V> {
        let likelier = |other, way| {
            select_unpredictable(self.slot(way).hint() == self.key.word(0), way, other)
        };
        self.slot((0..WAYS - 1).rev().fold(WAYS - 1, likelier) % WAYS)
    }

    /// The meta word of what is probably the key's entry.
    #[inline(always)]
    pub fn likeliest(&self) -> Meta {
        self.likeliest_slot().meta()
    }

    /// Whether the first bucket lacks the key.
    #[inline(always)]
    pub fn is_absent(&self) -> bool {
        self.peek().is_none_or(|(meta, _)| !meta.is_entry())
    }

    /// Looks in the first bucket only. The caller must check the owner, which is 0 if the slot has
    /// no entry.
    #[inline(always)]
    pub fn peek(&self) -> Option<(Meta, V)> {
        let slot = self.likeliest_slot();
        let meta = slot.meta();
        let (matches, value) = (slot.has_key(&self.key), slot.value());
        (matches && slot.is_still(meta)).then_some((meta, value))
    }
}
