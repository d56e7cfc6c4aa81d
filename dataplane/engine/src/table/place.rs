//! Finding, inserting and changing one key's entry.

use super::claim::Vacancy;
use super::meta::MetaTest;
use super::probe::{Probe, REACH};
use super::slot::{Slot, WAYS};
use super::{ANY_OWNER, Meta, Table, Words};

const SLOTS: usize = REACH * WAYS;
/// Threads that keep overruling each other give up after this many attempts.
const ATTEMPTS: usize = 10;
/// Two threads that insert one key in step would overrule each other every time. So in its first
/// attempts the one with the later slot stands back. It can't for long: the other may be stalled.
const POLITE_ATTEMPTS: usize = 3;

/// What an insertion may push out when no slot is empty.
pub trait Eviction {
    /// Comes once before the entries of a window are weighed.
    fn before_search(&self) {}

    /// How much the entry is worth keeping. Only the entry of least worth is considered.
    fn worth(&self, meta: Meta) -> u32;

    /// Whether that entry gives way.
    fn evicts(&self, meta: Meta) -> bool;

    /// Reports that it did.
    fn evicted(&self, _: Meta) {}

    /// Whether a new entry tries its further windows when nothing in its first gives way.
    fn spills(&self, _: Meta) -> bool {
        false
    }
}

/// Nothing gives way.
impl Eviction for () {
    fn worth(&self, _: Meta) -> u32 {
        0
    }

    fn evicts(&self, _: Meta) -> bool {
        false
    }

    fn spills(&self, _: Meta) -> bool {
        true
    }
}

pub enum Insertion<'a, K, V> {
    Done,
    Exists(Entry<'a, K, V>),
    /// Other threads kept writing the same key or slots.
    Contended,
    Full,
}

/// A key and one of its windows, which is the first for all callers.
#[derive(Clone, Copy)]
pub struct Place<'a, K, V> {
    pub(super) probe: Probe<'a, K, V>,
    pub(super) hash: u64,
    pub(super) owner: u32,
    pub(super) table: &'a Table<K, V>,
}

impl<'a, K: Words, V: Words> Place<'a, K, V> {
    pub fn hash(&self) -> u64 {
        self.hash
    }

    #[inline(always)]
    pub fn key(&self) -> K {
        self.probe.key
    }

    #[inline(always)]
    pub fn probe(&self) -> Probe<'a, K, V> {
        self.probe
    }

    #[inline(always)]
    fn slot(&self, index: usize) -> Slot<'a, K, V> {
        self.probe.slot(index)
    }

    /// The same key in the window that starts at this bucket.
    fn at(self, bucket: usize) -> Self {
        Self { probe: Probe { buckets: self.table.homes.at(bucket), ..self.probe }, ..self }
    }

    #[inline(always)]
    pub fn find(&self) -> Option<Entry<'a, K, V>> {
        match self.find_in_window() {
            None if self.table.marks.has(self.hash) => self.find_spilled(),
            found => found,
        }
    }

    #[cold]
    #[inline(never)]
    fn find_spilled(self) -> Option<Entry<'a, K, V>> {
        self.table
            .windows_in_use(self.hash)
            .skip(1)
            .find_map(|bucket| self.at(bucket).find_in_window())
    }

    #[inline(always)]
    fn find_in_window(&self) -> Option<Entry<'a, K, V>> {
        for bucket in 0..REACH {
            let mut ways = self.probe.hints(bucket);
            while ways != 0 {
                if let Ok(entry) = self.entry_in(bucket * WAYS + ways.trailing_zeros() as usize) {
                    return Some(entry);
                }
                ways &= ways - 1;
            }
        }
        None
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
        self.swap(meta, value, eviction).is_some()
    }

    /// Likewise, and returns the meta word that it overwrote, if any.
    pub fn swap(&self, meta: Meta, value: V, eviction: &impl Eviction) -> Option<Option<Meta>> {
        for _ in 0..ATTEMPTS {
            match self.find().map_or_else(|| self.insert(meta, value, eviction), Insertion::Exists)
            {
                Insertion::Exists(entry) if entry.replace(meta, value) => {
                    return Some(Some(entry.meta));
                }
                Insertion::Exists(_) | Insertion::Contended => {}
                Insertion::Done => return Some(None),
                Insertion::Full => break,
            }
        }
        None
    }

    /// The first empty slot.
    #[inline(always)]
    pub fn vacancy(&self) -> Option<Vacancy<'a, K, V>> {
        let empty = |bucket| self.probe.metas(bucket, MetaTest::EMPTY) << (bucket * WAYS);
        let slots = match empty(0) {
            0 => empty(1) | empty(2),
            slots => slots,
        };
        let index = Some(slots.trailing_zeros() as usize).filter(|&index| index < SLOTS)?;
        Some(Vacancy::new(self, index, self.slot(index).meta().emptied()))
    }

    #[inline(always)]
    fn attempt(
        &self,
        meta: Meta,
        value: V,
        eviction: &impl Eviction,
        polite: bool,
    ) -> Insertion<'a, K, V> {
        match self.vacancy().or_else(|| self.victim(eviction)) {
            Some(vacancy) => self.take(vacancy, meta, value, eviction, polite),
            None => self.spill(meta, value, eviction, polite),
        }
    }

    #[cold]
    #[inline(never)]
    fn spill(
        self,
        meta: Meta,
        value: V,
        eviction: &impl Eviction,
        polite: bool,
    ) -> Insertion<'a, K, V> {
        let further = self.table.windows(self.hash).skip(1).take_while(|_| eviction.spills(meta));
        for (number, window) in (1..).zip(further.map(|bucket| self.at(bucket))) {
            if let Some(vacancy) = window.vacancy().or_else(|| window.victim(eviction)) {
                // Before the claim, so that a rival in another window looks here. And after it,
                // since marks may have aged while this thread was stalled.
                self.table.marks.set(self.hash, number);
                let outcome = window.take(vacancy, meta, value, eviction, polite);
                self.table.marks.set(self.hash, number);
                return outcome;
            }
        }
        self.find().map_or(Insertion::Full, Insertion::Exists)
    }

    #[inline(always)]
    fn take(
        &self,
        vacancy: Vacancy<'a, K, V>,
        meta: Meta,
        value: V,
        eviction: &impl Eviction,
        polite: bool,
    ) -> Insertion<'a, K, V> {
        let (mine, before) = (vacancy.index(), vacancy.before);
        // The slot to be evicted may be the one that another thread has just given to this key.
        if before.is_entry()
            && let Ok(entry) = self.entry_in(mine)
        {
            return Insertion::Exists(entry);
        }
        let Some(claim) = vacancy.claim() else { return Insertion::Contended };
        if before.is_entry() {
            eviction.evicted(before);
        }
        if !claim.is_alone()
            && let Some(outcome) = self.yield_to(mine, claim.word, polite)
        {
            claim.withdraw();
            return outcome;
        }
        if claim.commit(meta, value) { Insertion::Done } else { Insertion::Contended }
    }

    #[inline(never)]
    fn victim(&self, eviction: &impl Eviction) -> Option<Vacancy<'a, K, V>> {
        eviction.before_search();
        let slots = (0..SLOTS).map(|index| (index, self.slot(index).meta()));
        let least =
            slots.filter(|(_, meta)| meta.is_entry()).min_by_key(|&(_, meta)| eviction.worth(meta));
        let (index, meta) = least.filter(|&(_, meta)| eviction.evicts(meta))?;
        Some(Vacancy::new(self, index, meta))
    }

    /// Settles with the other slots, which may hold this key. `None` lets the claim go ahead.
    /// It takes a copy, so that its caller's place can stay in registers.
    #[cold]
    fn yield_to(self, mine: usize, claim: Meta, polite: bool) -> Option<Insertion<'a, K, V>> {
        let mine = self.slot(mine).address();
        for window in self.table.windows_in_use(self.hash).map(|bucket| self.at(bucket)) {
            for index in (0..SLOTS).filter(|&index| window.slot(index).address() != mine) {
                let slot = window.slot(index);
                loop {
                    match window.entry_in(index) {
                        Ok(entry) => return Some(Insertion::Exists(entry)),
                        Err(other) if !other.says(claim) => break,
                        Err(_) if polite && slot.address() < mine => {
                            return Some(Insertion::Contended);
                        }
                        Err(rival) if slot.exchange(rival, rival.overruled()) => break,
                        Err(_) => {}
                    }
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
