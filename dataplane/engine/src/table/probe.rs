//! The least that a lookup needs, for the burst path to carry from stage to stage.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::memory::{Length, Span, prefetch};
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
        self.prefetch_words(0..Self::BUCKET);
    }

    /// Prefetches the other buckets.
    #[inline(always)]
    pub fn prefetch_overflow(&self) {
        self.prefetch_words(Self::BUCKET..REACH * Self::BUCKET);
    }

    #[inline(always)]
    fn prefetch_words(&self, words: Range<usize>) {
        for line in 0..words.len() / LINE {
            prefetch(&self.buckets.words()[words.start + line * LINE]);
        }
    }

    #[inline(always)]
    pub(super) fn slot(&self, index: usize) -> Slot<'a, K, V> {
        Slot::new(self.buckets.words(), index / WAYS, index % WAYS)
    }

    /// Looks in the first bucket only, without a branch on which slot it is. The caller must
    /// check the owner, which is 0 if the slot has no entry.
    #[inline(always)]
    pub fn peek(&self) -> Option<(Meta, V)> {
        let likelier = |other, way| {
            select_unpredictable(self.slot(way).hint() == self.key.word(0), way, other)
        };
        let slot = self.slot((0..WAYS - 1).rev().fold(WAYS - 1, likelier) % WAYS);
        let meta = slot.meta();
        let (matches, value) = (slot.has_key(&self.key), slot.value());
        (matches && slot.is_still(meta)).then_some((meta, value))
    }
}
