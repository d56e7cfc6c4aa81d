//! A fixed-size hash table with exact keys that any number of threads share without locks.
//!
//! A key lives in one of the 12 slots of three consecutive buckets, and at the table's capacity 97%
//! of keys are in the first. One in 2,000 finds all taken, and spills into a further window. Entries
//! never move. To insert, a thread claims a slot and then looks through the key's other slots: of two
//! threads that insert one key, at least one sees the other, and either takes its entry or overrules
//! its claim. No thread ever waits for another.

mod any;
pub(crate) mod atomic;
mod claim;
mod memory;
mod meta;
mod place;
pub mod prefetch;
mod probe;
mod recovery;
mod row;
mod slot;
mod slots;
mod spill;
mod words;

use std::io;
use std::ops::Range;

pub(crate) use any::AnyTable;
use atomic::AtomicU64;
pub(crate) use memory::Memory;
use memory::Spans;
pub use meta::{Meta, State};
pub use place::{Entry, Eviction, Insertion, Place};
pub use probe::Probe;
use probe::REACH;
pub use recovery::{Keying, Layout, Recover, Recovered, RecoveryError, Validity};
use slot::Slot;
pub(crate) use slot::{LINE, WAYS};
pub(crate) use slots::{Cells, Slots, Written, from_cells, to_cells};
use spill::Marks;
pub use words::Words;

/// The owner of keys that are whole without one.
pub const ANY_OWNER: u32 = 0;

pub struct Table<K, V> {
    /// One for each bucket that can be a key's first.
    homes: Spans<(K, V)>,
    secret: [u64; 3],
    marks: Marks,
}

impl<K: Words, V: Words> Table<K, V> {
    /// The words of a bucket.
    pub(crate) const BUCKET: usize = Slot::<K, V>::BUCKET;

    /// A table for `capacity` entries, which fill four ninths of its slots. Whoever knows the
    /// `secret` can make keys collide.
    pub fn new(capacity: usize, secret: [u64; 3]) -> io::Result<Self> {
        let homes = (capacity * 9 / (4 * WAYS)).max(REACH) - REACH + 1;
        let secret = secret.map(|word| word | 1);
        Ok(Self { homes: Spans::zeroed(homes)?, secret, marks: Marks::new(homes)? })
    }

    pub fn buckets(&self) -> usize {
        self.words().len() / Slot::<K, V>::BUCKET
    }

    pub fn capacity(&self) -> usize {
        self.buckets() * 4 * WAYS / 9
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.words())
    }

    pub fn populate(&self) {
        self.homes.memory().populate();
    }

    /// Only the upper half is well mixed. Every step is one that vectors have too.
    #[inline(always)]
    pub fn hash(&self, owner: u32, key: &K) -> u64 {
        let stir = |hash: u64, word: u64| (hash ^ hash >> 32 ^ word).wrapping_mul(self.secret[2]);
        let mut hash = (key.word(0) ^ self.secret[0]).wrapping_mul(self.secret[1]);
        for index in 1..K::LEN {
            hash = stir(hash, key.word(index));
        }
        // Without one more round, keys that differ only in what came last would form a lattice.
        stir(stir(hash, owner.into()), 0)
    }

    pub(crate) fn secret(&self) -> [u64; 3] {
        self.secret
    }

    /// The buckets that can be a key's first.
    pub(crate) fn homes(&self) -> u32 {
        self.homes.count()
    }

    #[inline(always)]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        self.homes.memory().words()
    }

    /// The place of a key. `owner` is part of the key unless it is [`ANY_OWNER`].
    #[inline(always)]
    pub fn place(&self, owner: u32, key: K) -> Place<'_, K, V> {
        let hash = self.hash(owner, &key);
        Place { probe: Probe { buckets: self.homes.pick(hash), key }, hash, owner, table: self }
    }

    /// The first buckets of all the windows that a key with this hash has.
    fn windows(&self, hash: u64) -> impl Iterator<Item = usize> + Clone {
        spill::windows(memory::pick(hash, self.homes()), self.homes() as usize)
    }

    /// Those of them in which it may be now.
    fn windows_in_use(&self, hash: u64) -> impl Iterator<Item = usize> + Clone {
        self.windows(hash).take(self.marks.windows(hash))
    }

    /// Marks the spilled keys in some of the buckets again.
    pub fn renew_marks(&self, buckets: Range<usize>, keying: Keying) {
        for bucket in buckets {
            for (key, meta, _) in self.entries(bucket..bucket + 1) {
                let hash = self.hash(keying.owner(meta), &key);
                let window =
                    self.windows(hash).position(|first| bucket.wrapping_sub(first) < REACH);
                self.marks.set(hash, window.unwrap_or(0));
            }
        }
    }

    /// Clears the marks that weren't set or renewed since the last call. If any remain, which it
    /// returns, those of all buckets must be renewed before the next.
    pub fn age_marks(&self) -> bool {
        self.marks.age()
    }

    fn slots(&self, buckets: Range<usize>) -> impl Iterator<Item = Slot<'_, K, V>> {
        let words = self.words();
        buckets.flat_map(move |bucket| (0..WAYS).map(move |way| Slot::new(words, bucket, way)))
    }

    /// The entries in some of the buckets.
    pub fn entries(&self, buckets: Range<usize>) -> impl Iterator<Item = (K, Meta, V)> {
        self.slots(buckets).filter_map(|slot| {
            loop {
                let meta = Some(slot.meta()).filter(|meta| meta.is_entry())?;
                let entry = (slot.key(), meta, slot.value());
                if slot.is_still(meta) {
                    return Some(entry);
                }
            }
        })
    }

    /// Removes the dead entries in some of the buckets, and reports each.
    pub fn sweep(
        &self,
        buckets: Range<usize>,
        is_dead: impl Fn(Meta) -> bool,
        removed: impl Fn(Meta),
    ) {
        for slot in self.slots(buckets) {
            let meta = slot.meta();
            if meta.is_entry() && is_dead(meta) && slot.exchange(meta, meta.emptied()) {
                removed(meta);
            }
        }
    }
}
