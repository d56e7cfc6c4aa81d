//! Takes up the table that an earlier process left in a file, at whatever instant it ended.

use std::io;
use std::os::fd::BorrowedFd;

use super::memory::{Memory, pick};
use super::probe::REACH;
use super::slot::{Slot, WAYS};
use super::{ANY_OWNER, Insertion, Meta, State, Table, Words, spill};

/// All that decides where in its memory a table has an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub key_words: u64,
    pub value_words: u64,
    pub words: u64,
    /// The hash of a fixed key, which tells whether the function and its secret are the same.
    pub fingerprint: u64,
}

/// Whether an entry's owner is part of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keying {
    WithOwner,
    Whole,
}

impl Keying {
    pub fn owner(self, meta: Meta) -> u32 {
        if self == Self::WithOwner { meta.owner() } else { ANY_OWNER }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Validity {
    Live,
    Dead,
    /// No balancer would have written it.
    Impossible,
}

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("{0}")]
    Damaged(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An earlier table that has only whole and live entries.
pub struct Recovered {
    memory: Memory,
    keying: Keying,
    pub entries: usize,
}

/// The part of a table's work that doesn't depend on what is in it. No other thread may use the
/// table meanwhile, except to read while [`Self::move_into`] runs.
pub trait Recover {
    fn layout(&self) -> Layout;

    /// Its first word, on the boundary of a huge page. The last huge page is its own too.
    fn start(&self) -> *const u8;

    /// Has the table, which must be empty, show and change the start of this file from now on.
    fn move_into(&self, file: BorrowedFd) -> io::Result<()>;

    /// Checks an earlier table, migrates its entries, and clears its half-written slots and dead
    /// entries. It can be interrupted and done again.
    fn recover(
        &self,
        file: BorrowedFd,
        layout: Layout,
        keying: Keying,
        migrate: fn(Meta) -> Meta,
        judge: &dyn Fn(Meta) -> Validity,
    ) -> Result<Recovered, RecoveryError>;

    /// Copies the entries of a table with another layout. Returns how many found no room.
    fn carry_over(&self, earlier: &Recovered) -> usize;
}

fn slots<K: Words, V: Words>(memory: &Memory) -> impl Iterator<Item = (usize, Slot<'_, K, V>)> {
    let words = memory.words();
    (0..words.len() / Slot::<K, V>::BUCKET)
        .flat_map(move |bucket| (0..WAYS).map(move |way| (bucket, Slot::new(words, bucket, way))))
}

impl<K: Words, V: Words> Recover for Table<K, V> {
    fn layout(&self) -> Layout {
        let key = K::from_words(|index| 0x0123_4567_89ab_cdef_u64.rotate_left(8 * index as u32));
        Layout {
            key_words: K::LEN as u64,
            value_words: V::LEN as u64,
            words: self.words().len() as u64,
            fingerprint: self.hash(1, &key),
        }
    }

    fn start(&self) -> *const u8 {
        self.words().as_ptr().cast()
    }

    fn move_into(&self, file: BorrowedFd) -> io::Result<()> {
        self.homes.memory().move_into(file)
    }

    fn recover(
        &self,
        file: BorrowedFd,
        layout: Layout,
        keying: Keying,
        migrate: fn(Meta) -> Meta,
        judge: &dyn Fn(Meta) -> Validity,
    ) -> Result<Recovered, RecoveryError> {
        let (own, buckets) = (self.layout(), layout.words as usize / Self::BUCKET);
        if (layout.key_words, layout.value_words) != (own.key_words, own.value_words)
            || buckets < REACH
        {
            return Err(RecoveryError::Damaged("its records have another shape"));
        }
        let memory = Memory::zeroed(layout.words as usize)?;
        memory.move_into(file)?;
        let homes = buckets - REACH + 1;
        let mut entries = 0;
        for (bucket, slot) in slots::<K, V>(&memory) {
            let meta = slot.meta();
            if meta.is_empty() {
                continue;
            }
            // Entries have no checksum, but a key that has changed is no longer where it hashes to.
            if meta.is_entry() && layout.fingerprint == own.fingerprint {
                let hash = self.hash(keying.owner(meta), &slot.key());
                let mut windows = spill::windows(pick(hash, homes as u32), homes);
                match windows.position(|first| bucket.wrapping_sub(first) < REACH) {
                    None => return Err(RecoveryError::Damaged("an entry is out of its place")),
                    Some(window) => self.marks.set(hash, window),
                }
            }
            match if meta.is_entry() { judge(migrate(meta)) } else { Validity::Dead } {
                Validity::Live => {
                    slot.exchange(meta, migrate(meta));
                    entries += 1;
                }
                Validity::Dead => _ = slot.exchange(meta, meta.emptied()),
                Validity::Impossible => {
                    return Err(RecoveryError::Damaged("an entry has another service's backend"));
                }
            }
        }
        Ok(Recovered { memory, keying, entries })
    }

    fn carry_over(&self, earlier: &Recovered) -> usize {
        let mut lost = 0;
        // What is most worth keeping gets the room first.
        use State::*;
        let order: [&[_]; 4] = [
            &[Confirmed, Adopted],
            &[ClientFinished, ServerFinished],
            &[Opening, New],
            &[Reset, Closed],
        ];
        for states in order {
            for (_, slot) in slots::<K, V>(&earlier.memory) {
                let meta = slot.meta();
                if meta.is_entry() && states.contains(&meta.state()) {
                    let place = self.place(earlier.keying.owner(meta), slot.key());
                    lost += usize::from(matches!(
                        place.insert(meta, slot.value(), &()),
                        Insertion::Full
                    ));
                }
            }
        }
        lost
    }
}
