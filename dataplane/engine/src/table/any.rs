//! What housekeeping does to a table, whatever is in it.

use std::ops::Range;

use super::{Cells, Entry, Keying, Meta, Recover, Slots, Table, Words, from_cells, to_cells};

pub trait AnyTable: Recover + Slots {
    fn buckets(&self) -> usize;
    fn capacity(&self) -> usize;
    fn bytes(&self) -> usize;
    fn populate(&self);
    fn sweep(&self, buckets: Range<usize>, is_dead: &dyn Fn(Meta) -> bool, removed: &dyn Fn(Meta));
    fn inspect(&self, buckets: Range<usize>, each: &dyn Fn(Meta));
    fn for_each(&self, buckets: Range<usize>, each: &mut dyn FnMut(Meta, Cells));
    /// Removes the entry that has the key in `cells`, and returns it.
    fn take(&self, owner: u32, cells: &Cells) -> Option<(Meta, Cells)>;
    fn renew_marks(&self, buckets: Range<usize>, keying: Keying);
    fn age_marks(&self) -> bool;
}

impl<K: Words, V: Words> AnyTable for Table<K, V> {
    fn buckets(&self) -> usize {
        self.buckets()
    }

    fn capacity(&self) -> usize {
        self.capacity()
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn populate(&self) {
        self.populate();
    }

    fn sweep(&self, buckets: Range<usize>, is_dead: &dyn Fn(Meta) -> bool, removed: &dyn Fn(Meta)) {
        self.sweep(buckets, is_dead, removed);
    }

    fn inspect(&self, buckets: Range<usize>, each: &dyn Fn(Meta)) {
        self.entries(buckets).for_each(|(_, meta, _)| each(meta));
    }

    fn for_each(&self, buckets: Range<usize>, each: &mut dyn FnMut(Meta, Cells)) {
        self.entries(buckets).for_each(|(key, meta, value)| each(meta, to_cells((key, value))));
    }

    fn take(&self, owner: u32, cells: &Cells) -> Option<(Meta, Cells)> {
        let key = from_cells(cells);
        let place = self.place(owner, key);
        let entry = std::iter::from_fn(|| place.find()).find(Entry::remove)?;
        Some((entry.meta, to_cells((key, entry.value))))
    }

    fn renew_marks(&self, buckets: Range<usize>, keying: Keying) {
        self.renew_marks(buckets, keying);
    }

    fn age_marks(&self) -> bool {
        self.age_marks()
    }
}
