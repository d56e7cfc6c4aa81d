//! A table as numbered slots of plain words, for code that follows tables of any kind.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::probe::REACH;
use super::slot::{Slot, WAYS};
use super::spill::WINDOWS;
use super::{Eviction, Insertion, Meta, Table, Words};

/// An entry's key and then its value.
pub type Cells = [u64; 12];

pub fn to_cells<W: Words>(words: W) -> Cells {
    const { assert!(W::LEN <= size_of::<Cells>() / 8) };
    std::array::from_fn(|at| if at < W::LEN { words.word(at) } else { 0 })
}

pub fn from_cells<W: Words>(cells: &Cells) -> W {
    W::from_words(|index| cells[index])
}

pub enum Written {
    /// With the entry's slot and its meta word.
    At(usize, Meta),
    /// Another thread has changed the entry.
    Raced,
    Full,
}

pub trait Slots {
    fn count(&self) -> usize;

    /// Where a key with this hash may be.
    fn reach(&self, hash: u64) -> ArrayVec<Range<usize>, WINDOWS>;

    /// Visits the entries whose meta word is not what `known` has for their slot, or else all.
    fn visit(&self, slots: Range<usize>, known: Option<&[u64]>, found: &mut Vec<usize>);

    fn read(&self, slot: usize) -> Option<(Meta, Cells)>;

    /// The slot of the key in `cells`.
    fn locate(&self, owner: u32, cells: &Cells) -> Option<usize>;

    /// Inserts an entry, or replaces it if it is still `old`. `replaced` hears that it did, and
    /// what was there.
    fn write(
        &self,
        owner: u32,
        old: Option<Meta>,
        new: (Meta, &Cells),
        eviction: &dyn Eviction,
        replaced: &dyn Fn(Option<Meta>),
    ) -> Written;

    /// Removes the entry if it is still `old`, and says whether it was.
    fn remove(&self, slot: usize, old: Meta) -> bool;
}

impl<K: Words, V: Words> Table<K, V> {
    #[inline(always)]
    fn numbered(&self, slot: usize) -> Slot<'_, K, V> {
        Slot::new(self.words(), slot / WAYS, slot % WAYS)
    }
}

impl<K: Words, V: Words> Slots for Table<K, V> {
    fn count(&self) -> usize {
        self.buckets() * WAYS
    }

    fn reach(&self, hash: u64) -> ArrayVec<Range<usize>, WINDOWS> {
        self.windows_in_use(hash).map(|bucket| bucket * WAYS..(bucket + REACH) * WAYS).collect()
    }

    fn visit(&self, slots: Range<usize>, known: Option<&[u64]>, found: &mut Vec<usize>) {
        // Which slots are in use is random, so a branch for each would mostly be mispredicted.
        found.clear();
        found.resize(slots.len(), 0);
        let mut count = 0;
        for slot in slots {
            let meta = self.numbered(slot).meta();
            found[count] = slot;
            count += usize::from(meta.is_entry() & known.is_none_or(|known| known[slot] != meta.0));
        }
        found.truncate(count);
    }

    fn read(&self, slot: usize) -> Option<(Meta, Cells)> {
        let slot = self.numbered(slot);
        loop {
            let meta = Some(slot.meta()).filter(|meta| meta.is_entry())?;
            let cells = to_cells((slot.key(), slot.value()));
            if slot.is_still(meta) {
                return Some((meta, cells));
            }
        }
    }

    fn locate(&self, owner: u32, cells: &Cells) -> Option<usize> {
        let key = from_cells(cells);
        self.reach(self.hash(owner, &key)).into_iter().flatten().find(|&slot| {
            let (slot, meta) = (self.numbered(slot), self.numbered(slot).meta());
            let is_owned = owner == super::ANY_OWNER || owner == meta.owner();
            meta.is_entry() && is_owned && slot.has_key(&key)
        })
    }

    fn write(
        &self,
        owner: u32,
        old: Option<Meta>,
        (meta, cells): (Meta, &Cells),
        eviction: &dyn Eviction,
        replaced: &dyn Fn(Option<Meta>),
    ) -> Written {
        let (key, value) = from_cells(cells);
        let place = self.place(owner, key);
        let found = place.find();
        let is_done = match &found {
            Some(entry) => Some(entry.meta) == old && entry.replace(meta, value),
            None => match place.insert(meta, value, &eviction) {
                Insertion::Full => return Written::Full,
                outcome => matches!(outcome, Insertion::Done),
            },
        };
        if is_done {
            replaced(found.map(|entry| entry.meta));
        }
        let slot = is_done.then(|| self.locate(owner, cells)).flatten();
        match slot.and_then(|slot| Some((slot, self.read(slot)?))) {
            Some((slot, (now, written))) if written == *cells => {
                Written::At(slot, meta.with_version_of(now))
            }
            _ => Written::Raced,
        }
    }

    fn remove(&self, slot: usize, old: Meta) -> bool {
        self.numbered(slot).exchange(old, old.emptied())
    }
}

impl Eviction for &dyn Eviction {
    fn before_search(&self) {
        (**self).before_search();
    }

    fn worth(&self, meta: Meta) -> u32 {
        (**self).worth(meta)
    }

    fn evicts(&self, meta: Meta) -> bool {
        (**self).evicts(meta)
    }

    fn evicted(&self, meta: Meta) {
        (**self).evicted(meta);
    }

    fn spills(&self, meta: Meta) -> bool {
        (**self).spills(meta)
    }
}

impl Meta {
    /// Whether both are of one slot's same key and value, whatever became of the flow.
    pub(crate) fn is_same_entry(self, other: Self) -> bool {
        self.emptied() == other.emptied() && self.owner() == other.owner()
    }

    /// The same entry in another state and seen at another time.
    pub(crate) fn restamped(self, state: super::State, second: u64) -> Self {
        Self::new(self.owner(), self.backend(), state, second).with_version_of(self)
    }
}
