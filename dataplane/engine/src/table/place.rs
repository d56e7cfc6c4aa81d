//! Finding, inserting and changing one key's entry.

use std::ops::Range;

use super::probe::{Probe, REACH};
use super::slot::{Slot, WAYS};
use super::{ANY_OWNER, Meta, Words};
use crate::sync::write_before_loads;

const SLOTS: usize = REACH * WAYS;
/// Threads that keep overruling each other give up after this many attempts.
const ATTEMPTS: usize = 10;
/// Two threads that insert one key in step would overrule each other every time. So in its first
/// attempts the one with the later slot stands back. It can't for long: the other may be stalled.
const POLITE_ATTEMPTS: usize = 3;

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
    /// Other threads kept writing the same key or slots.
    Contended,
    Full,
}

/// A key and the buckets in which it may be.
#[derive(Clone, Copy)]
pub struct Place<'a, K, V> {
    pub(super) probe: Probe<'a, K, V>,
    pub(super) hash: u64,
    pub(super) owner: u32,
}

impl<'a, K: Words, V: Words> Place<'a, K, V> {
    pub fn hash(&self) -> u64 {
        self.hash
    }

    #[inline(always)]
    pub fn probe(&self) -> Probe<'a, K, V> {
        self.probe
    }

    #[inline(always)]
    fn slot(&self, index: usize) -> Slot<'a, K, V> {
        self.probe.slot(index)
    }

    #[inline(always)]
    pub fn find(&self) -> Option<Entry<'a, K, V>> {
        let first = self.position(0..SLOTS, |slot| slot.hint() == self.probe.key.word(0))?;
        let mut candidates =
            (first..SLOTS).filter(|&index| self.slot(index).hint() == self.probe.key.word(0));
        candidates.find_map(|index| self.entry_in(index).ok())
    }

    /// The first slot that passes a test. It is quickest for a test that mostly fails.
    #[inline(always)]
    #[expect(clippy::manual_find, reason = "this loop is unrolled, and `find` is not")]
    fn position(
        &self,
        slots: Range<usize>,
        test: impl Fn(Slot<'a, K, V>) -> bool,
    ) -> Option<usize> {
        for index in slots {
            if test(self.slot(index)) {
                return Some(index);
            }
        }
        None
    }

    /// A bit for each slot of the first bucket that passes a test, without a branch.
    #[inline(always)]
    fn select(&self, test: impl Fn(Slot<'a, K, V>) -> bool) -> u32 {
        let mut bits = 0;
        for way in 0..WAYS {
            bits |= u32::from(test(self.slot(way))) << way;
        }
        bits
    }

    /// The key's entry if it is in this slot, or else what the slot's meta word was.
    #[inline(always)]
    fn entry_in(&self, index: usize) -> Result<Entry<'a, K, V>, Meta> {
        let slot = self.slot(index);
        loop {
            let meta = slot.meta();
            let owned = meta.is_entry() && (self.owner == ANY_OWNER || self.owner == meta.owner());
            let (matches, value) = (owned && slot.has_key(&self.probe.key), slot.value());
            if slot.is_still(meta) {
                let entry = Entry { meta, value, slot, hash: self.hash, key: self.probe.key };
                return if matches { Ok(entry) } else { Err(meta) };
            }
        }
    }

    /// Inserts the key, which [`Self::find`] didn't find, unless another thread has meanwhile.
    #[inline(always)]
    pub fn insert(&self, meta: Meta, value: V, eviction: &impl Eviction) -> Insertion<'a, K, V> {
        for attempt in 0..ATTEMPTS {
            match self.attempt(meta, value, eviction, attempt < POLITE_ATTEMPTS) {
                Insertion::Contended => pause(attempt),
                outcome => return outcome,
            }
        }
        Insertion::Contended
    }

    /// Inserts the key or overwrites its entry. Returns false if there is no room.
    pub fn put(&self, meta: Meta, value: V, eviction: &impl Eviction) -> bool {
        (0..ATTEMPTS).any(|_| match self.find() {
            Some(entry) => entry.replace(meta, value),
            None => matches!(self.insert(meta, value, eviction), Insertion::Done),
        })
    }

    /// Inserts the key if a slot is empty and nothing else is in the way, such as the key itself.
    #[inline(always)]
    pub fn insert_in_empty(&self, meta: Meta, value: V) -> bool {
        let Some(slot) = self.empty() else { return false };
        matches!(self.take(slot, meta, value, &(), true), Insertion::Done)
    }

    /// The first empty slot, and its meta word.
    #[inline(always)]
    fn empty(&self) -> Option<(usize, Meta)> {
        let index = match self.select(|slot| slot.meta().is_empty()) {
            0 => self.position(WAYS..SLOTS, |slot| slot.meta().is_empty())?,
            ways => ways.trailing_zeros() as usize,
        };
        Some((index, self.slot(index).meta().emptied()))
    }

    #[inline(always)]
    fn attempt(
        &self,
        meta: Meta,
        value: V,
        eviction: &impl Eviction,
        polite: bool,
    ) -> Insertion<'a, K, V> {
        match self.empty().or_else(|| self.victim(eviction)) {
            Some(slot) => self.take(slot, meta, value, eviction, polite),
            None => self.find().map_or(Insertion::Full, Insertion::Exists),
        }
    }

    /// Puts the key into a slot whose meta word was `before`.
    #[inline(always)]
    fn take(
        &self,
        (mine, before): (usize, Meta),
        meta: Meta,
        value: V,
        eviction: &impl Eviction,
        polite: bool,
    ) -> Insertion<'a, K, V> {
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
        // The meta words are loaded first: a rival that has committed by then shows by its key.
        let is_claim = |slot: Slot<K, V>| slot.meta().may_rival(claim);
        let may_have_rival = self.select(is_claim) != 1 << mine
            || self.position(WAYS..SLOTS, is_claim).is_some()
            || self.position(0..SLOTS, |slot| slot.hint() == self.probe.key.word(0)).is_some();
        if may_have_rival && let Some(outcome) = self.yield_to(mine, claim, polite) {
            slot.withdraw(claim);
            return outcome;
        }
        if slot.commit(claim, meta, (self.probe.key, value)) {
            Insertion::Done
        } else {
            Insertion::Contended
        }
    }

    #[inline(never)]
    fn victim(&self, eviction: &impl Eviction) -> Option<(usize, Meta)> {
        let slots = (0..SLOTS).map(|index| (index, self.slot(index).meta()));
        let least =
            slots.filter(|(_, meta)| meta.is_entry()).min_by_key(|&(_, meta)| eviction.worth(meta));
        least.filter(|&(_, meta)| eviction.evicts(meta))
    }

    /// Settles with the other slots, which may hold this key. `None` lets the claim go ahead.
    #[cold]
    fn yield_to(&self, mine: usize, claim: Meta, polite: bool) -> Option<Insertion<'a, K, V>> {
        for index in (0..SLOTS).filter(|&index| index != mine) {
            loop {
                match self.entry_in(index) {
                    Ok(entry) => return Some(Insertion::Exists(entry)),
                    Err(other) if !other.says(claim) => break,
                    Err(_) if polite && index < mine => return Some(Insertion::Contended),
                    Err(rival) if self.slot(index).exchange(rival, rival.overruled()) => break,
                    Err(_) => {}
                }
            }
        }
        None
    }
}

/// Lets a rival finish. Pauses of random length put two threads out of step.
#[cold]
fn pause(attempt: usize) {
    let stack = std::ptr::from_ref(&attempt).addr() as u64;
    let random = (stack ^ attempt as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 59;
    (0..8 + random).for_each(|_| std::hint::spin_loop());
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
