//! A fixed-size hash table with exact keys that any number of threads share without locks.
//!
//! A key lives in one of the 12 slots of three consecutive buckets, and at the table's capacity 97%
//! of keys are in the first. Entries never move. To insert, a thread claims a slot and then looks
//! through the other eleven: of two threads that insert one key, at least one sees the other, and
//! either takes its entry or overrules its claim. No thread ever waits for another.

mod memory;
mod meta;
mod slot;
mod words;

use std::hint::select_unpredictable;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;

pub(crate) use memory::Memory;
use memory::prefetch;
pub use meta::{Meta, State};
use slot::{LINE, Slot, WAYS};
pub use words::Words;

use crate::sync::{AtomicU64, write_before_loads};

/// The buckets in which a key may be.
const REACH: usize = 3;
/// Threads that keep overruling each other give up after this many attempts.
const ATTEMPTS: usize = 8;

/// The owner of keys that are whole without one.
pub const ANY_OWNER: u32 = 0;

pub struct Table<K, V> {
    memory: Memory,
    /// The buckets that can be a key's first.
    homes: u64,
    secret: [u64; 3],
    record: PhantomData<(K, V)>,
}

/// What an insertion may push out when no slot is empty.
pub trait Eviction {
    /// How much the entry is worth keeping. Only the entry of least worth is considered.
    fn worth(&self, meta: Meta) -> u32;

    /// Whether that entry gives way.
    fn evicts(&self, meta: Meta) -> bool;

    /// Reports that it did.
    fn evicted(&self, _: Meta) {}
}

/// Nothing gives way.
impl Eviction for () {
    fn worth(&self, _: Meta) -> u32 {
        0
    }

    fn evicts(&self, _: Meta) -> bool {
        false
    }
}

pub enum Insertion<'a, K, V> {
    Done,
    Exists(Entry<'a, K, V>),
    /// Another thread is writing the same key.
    Contended,
    Full,
}

impl<K: Words, V: Words> Table<K, V> {
    /// A table for `capacity` entries, which fill four ninths of its slots. Whoever knows the
    /// `secret` can make keys collide.
    pub fn new(capacity: usize, secret: [u64; 3]) -> io::Result<Self> {
        let buckets = (capacity * 9 / (4 * WAYS)).max(REACH);
        let memory = Memory::zeroed(buckets * Slot::<K, V>::BUCKET)?;
        Ok(Self { memory, homes: (buckets - REACH + 1) as u64, secret, record: PhantomData })
    }

    pub fn buckets(&self) -> usize {
        self.homes as usize + REACH - 1
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.memory.words())
    }

    pub fn populate(&self) {
        self.memory.populate();
    }

    #[inline(always)]
    pub fn hash(&self, owner: u32, key: &K) -> u64 {
        let fold = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let first = fold(key.word(0) ^ self.secret[0], u64::from(owner) ^ self.secret[1]);
        if K::LEN == 1 {
            // One round would lay consecutive addresses out in a lattice.
            return first.wrapping_mul(self.secret[2] | 1);
        }
        (1..K::LEN).fold(first, |hash, index| fold(hash ^ key.word(index), self.secret[2]))
    }

    /// The place of a key. `owner` is part of the key unless it is [`ANY_OWNER`].
    #[inline(always)]
    pub fn place(&self, owner: u32, key: K) -> Place<'_, K, V> {
        let hash = self.hash(owner, &key);
        let home = ((u128::from(hash) * u128::from(self.homes)) >> 64) as usize;
        let words = Slot::<K, V>::BUCKET;
        let buckets = &self.memory.words()[home * words..][..REACH * words];
        Place { buckets, hash, owner, key, value: PhantomData }
    }

    fn slots(&self, buckets: Range<usize>) -> impl Iterator<Item = Slot<'_, K, V>> {
        let words = self.memory.words();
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

    /// Removes the dead entries in some of the buckets.
    pub fn sweep(&self, buckets: Range<usize>, is_dead: impl Fn(Meta) -> bool) {
        for slot in self.slots(buckets) {
            let meta = slot.meta();
            if meta.is_entry() && is_dead(meta) {
                slot.exchange(meta, meta.emptied());
            }
        }
    }
}

/// A key and the buckets in which it may be.
#[derive(Clone, Copy)]
pub struct Place<'a, K, V> {
    buckets: &'a [AtomicU64],
    hash: u64,
    owner: u32,
    key: K,
    value: PhantomData<V>,
}

impl<'a, K: Words, V: Words> Place<'a, K, V> {
    const BUCKET: usize = Slot::<K, V>::BUCKET;

    pub fn hash(&self) -> u64 {
        self.hash
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        self.prefetch_words(0..Self::BUCKET);
    }

    /// Prefetches what [`Self::find`] needs beyond [`Self::prefetch`].
    #[inline(always)]
    pub fn prefetch_overflow(&self) {
        self.prefetch_words(Self::BUCKET..REACH * Self::BUCKET);
    }

    #[inline(always)]
    fn prefetch_words(&self, words: Range<usize>) {
        (0..words.len() / LINE).for_each(|line| prefetch(&self.buckets[words.start + line * LINE]));
    }

    #[inline(always)]
    fn slot(&self, index: usize) -> Slot<'a, K, V> {
        Slot::new(&self.buckets[..REACH * Self::BUCKET], index / WAYS, index % WAYS)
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

    #[inline(always)]
    pub fn find(&self) -> Option<Entry<'a, K, V>> {
        let mut candidates = self.select(|slot| slot.hint() == self.key.word(0));
        while candidates != 0 {
            if let Ok(entry) = self.entry_in(candidates.trailing_zeros() as usize) {
                return Some(entry);
            }
            candidates &= candidates - 1;
        }
        None
    }

    /// A bit for each slot that passes the test.
    #[inline(always)]
    fn select(&self, test: impl Fn(Slot<'a, K, V>) -> bool) -> u32 {
        (0..REACH * WAYS).fold(0, |bits, index| bits | u32::from(test(self.slot(index))) << index)
    }

    /// The key's entry if it is in this slot, or else what the slot's meta word was.
    #[inline(always)]
    fn entry_in(&self, index: usize) -> Result<Entry<'a, K, V>, Meta> {
        let slot = self.slot(index);
        loop {
            let meta = slot.meta();
            let owned = meta.is_entry() && (self.owner == ANY_OWNER || self.owner == meta.owner());
            let (matches, value) = (owned && slot.has_key(&self.key), slot.value());
            if slot.is_still(meta) {
                let entry = Entry { meta, value, slot, hash: self.hash, key: self.key };
                return if matches { Ok(entry) } else { Err(meta) };
            }
        }
    }

    /// Inserts the key, which [`Self::find`] didn't find, unless another thread has meanwhile.
    #[inline(always)]
    pub fn insert(&self, meta: Meta, value: V, eviction: &impl Eviction) -> Insertion<'a, K, V> {
        for _ in 0..ATTEMPTS {
            match self.attempt(meta, value, eviction, true) {
                Insertion::Contended => std::hint::spin_loop(),
                outcome => return outcome,
            }
        }
        Insertion::Contended
    }

    /// Like [`Self::insert`], but leaves the key to a thread that is writing it.
    pub fn offer(&self, meta: Meta, value: V, eviction: &impl Eviction) -> Insertion<'a, K, V> {
        self.attempt(meta, value, eviction, false)
    }

    /// Inserts the key or overwrites its entry. Returns false if there is no room.
    pub fn put(&self, meta: Meta, value: V, eviction: &impl Eviction) -> bool {
        (0..ATTEMPTS).any(|_| match self.find() {
            Some(entry) => entry.replace(meta, value),
            None => matches!(self.insert(meta, value, eviction), Insertion::Done),
        })
    }

    #[inline(always)]
    fn attempt(
        &self,
        meta: Meta,
        value: V,
        eviction: &impl Eviction,
        overrule: bool,
    ) -> Insertion<'a, K, V> {
        let empty = self.select(|slot| slot.meta().is_empty());
        let (mine, before) = if empty != 0 {
            let index = empty.trailing_zeros() as usize;
            (index, self.slot(index).meta().emptied())
        } else if let Some(victim) = self.victim(eviction) {
            victim
        } else {
            return self.find().map_or(Insertion::Full, Insertion::Exists);
        };
        let (slot, claim) = (self.slot(mine), before.claimed(self.hash));
        // The slot to be evicted may be the one that another thread has just given to this key.
        if before.is_entry()
            && let Ok(entry) = self.entry_in(mine)
        {
            return Insertion::Exists(entry);
        }
        if !slot.exchange(before, claim) {
            return Insertion::Contended;
        }
        if before.is_entry() {
            eviction.evicted(before);
        }
        write_before_loads();
        // The meta word is loaded first: a rival that has committed by then shows by its key.
        let suspect =
            |slot: Slot<K, V>| slot.meta().rivals(claim) | (slot.hint() == self.key.word(0));
        let suspects = self.select(suspect) & !(1 << mine);
        if suspects != 0
            && let Some(outcome) = self.yield_to(suspects, claim, overrule)
        {
            slot.withdraw(claim);
            return outcome;
        }
        if slot.commit(claim, meta, (self.key, value)) {
            Insertion::Done
        } else {
            Insertion::Contended
        }
    }

    #[inline(never)]
    fn victim(&self, eviction: &impl Eviction) -> Option<(usize, Meta)> {
        let slots = (0..REACH * WAYS).map(|index| (index, self.slot(index).meta()));
        let least =
            slots.filter(|(_, meta)| meta.is_entry()).min_by_key(|&(_, meta)| eviction.worth(meta));
        least.filter(|&(_, meta)| eviction.evicts(meta))
    }

    /// Settles with the other slots that may hold this key. `None` lets the claim go ahead.
    #[cold]
    fn yield_to(&self, suspects: u32, claim: Meta, overrule: bool) -> Option<Insertion<'a, K, V>> {
        for index in (0..REACH * WAYS).filter(|index| suspects >> index & 1 == 1) {
            loop {
                match self.entry_in(index) {
                    Ok(entry) => return Some(Insertion::Exists(entry)),
                    Err(other) if !other.rivals(claim) => break,
                    Err(_) if !overrule => return Some(Insertion::Contended),
                    Err(rival) if self.slot(index).exchange(rival, rival.overruled()) => break,
                    Err(_) => {}
                }
            }
        }
        None
    }
}

/// An entry as it was read. Each change fails, and returns false, if it has changed since.
pub struct Entry<'a, K, V> {
    pub meta: Meta,
    pub value: V,
    slot: Slot<'a, K, V>,
    hash: u64,
    key: K,
}

impl<K: Words, V: Words> Entry<'_, K, V> {
    /// Changes the meta word, and writes nothing if it would stay the same.
    #[inline(always)]
    pub fn update(&self, meta: Meta) -> bool {
        let meta = meta.with_version_of(self.meta);
        meta == self.meta || self.slot.exchange(self.meta, meta)
    }

    /// Changes the value too. While it is being written, readers find no entry.
    pub fn replace(&self, meta: Meta, value: V) -> bool {
        if (0..V::LEN).all(|index| value.word(index) == self.value.word(index)) {
            return self.update(meta);
        }
        let claim = self.meta.claimed(self.hash);
        self.slot.exchange(self.meta, claim) && self.slot.commit(claim, meta, (self.key, value))
    }

    pub fn remove(&self) -> bool {
        self.slot.exchange(self.meta, self.meta.emptied())
    }
}
