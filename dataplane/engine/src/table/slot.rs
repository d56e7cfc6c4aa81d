//! One slot of a bucket, and the protocol that keeps its readers from seeing half an entry.
//!
//! A bucket is rows of one word for each of its four slots: the [`Meta`] words, then the words of the
//! keys and of the values. A writer claims the meta word, which raises its
//! version, writes the other words and then commits. A reader believes what it read only if the
//! meta word was the same before and after.

use std::marker::PhantomData;

use super::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU64, fence};
use super::{Meta, Words};

pub const WAYS: usize = 4;
pub const LINE: usize = 8;

pub struct Slot<'a, K, V> {
    bucket: &'a [AtomicU64],
    way: usize,
    record: PhantomData<(K, V)>,
}

impl<'a, K: Words, V: Words> Slot<'a, K, V> {
    const REST: usize = K::LEN + V::LEN - 1;
    /// The words of a bucket.
    pub const BUCKET: usize = (LINE + WAYS * Self::REST).next_multiple_of(LINE);

    #[inline(always)]
    pub fn new(buckets: &'a [AtomicU64], bucket: usize, way: usize) -> Self {
        let bucket = &buckets[bucket * Self::BUCKET..][..Self::BUCKET];
        Self { bucket, way: way % WAYS, record: PhantomData }
    }

    #[inline(always)]
    fn word(&self, index: usize) -> &'a AtomicU64 {
        &self.bucket[(1 + index) * WAYS + self.way]
    }

    #[inline(always)]
    pub fn meta(&self) -> Meta {
        Meta(self.bucket[self.way].load(SeqCst))
    }

    /// Tells slots apart, and puts them in order.
    pub fn address(&self) -> usize {
        std::ptr::from_ref(&self.bucket[self.way]).addr()
    }

    /// The key's first word, which may be stale.
    #[inline(always)]
    pub fn hint(&self) -> u64 {
        self.word(0).load(Relaxed)
    }

    #[inline(always)]
    pub fn has_key(&self, key: &K) -> bool {
        (0..K::LEN).fold(0, |bits, index| bits | self.word(index).load(Relaxed) ^ key.word(index))
            == 0
    }

    pub fn key(&self) -> K {
        K::from_words(|index| self.word(index).load(Relaxed))
    }

    #[inline(always)]
    pub fn value(&self) -> V {
        V::from_words(|index| self.word(K::LEN + index).load(Relaxed))
    }

    /// Whether what was read since `meta` was loaded belongs to that entry.
    #[inline(always)]
    pub fn is_still(&self, meta: Meta) -> bool {
        fence(Acquire);
        self.bucket[self.way].load(Relaxed) == meta.0
    }

    #[inline(always)]
    pub fn exchange(&self, from: Meta, to: Meta) -> bool {
        self.bucket[self.way].compare_exchange(from.0, to.0, SeqCst, SeqCst).is_ok()
    }

    /// Writes an entry into the slot, which this thread has claimed. It fails, and empties the
    /// slot, if a rival has overruled the claim.
    #[inline(always)]
    pub fn commit(&self, claim: Meta, meta: Meta, record: (K, V)) -> bool {
        fence(Release);
        for index in 0..=Self::REST {
            self.word(index).store(record.word(index), Relaxed);
        }
        let meta = meta.with_version_of(claim);
        let committed =
            self.bucket[self.way].compare_exchange(claim.0, meta.0, AcqRel, Acquire).is_ok();
        if !committed {
            self.withdraw(claim);
        }
        committed
    }

    /// Empties the slot, which this thread has claimed.
    pub fn withdraw(&self, claim: Meta) {
        self.bucket[self.way].swap(claim.emptied().0, Release);
    }
}
