//! Where a key goes when its own twelve slots are taken.
//!
//! It has further windows of twelve, spread evenly through the table. A mark says which hashes may
//! have a key in one, so that nearly every search ends in the first. Marks aren't stored: they
//! follow from the entries.

use std::io;

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Relaxed, SeqCst};
use super::memory::Memory;
use super::probe::REACH;

/// At a table's capacity one window in 400 is full. The later ones are for when a flood has taken that
/// much, and the other services take their shares as well.
pub const WINDOWS: usize = 32;
/// The windows that a key is looked for in with one mark, and not with both.
const NEAR_WINDOWS: usize = 3;
const HOMES_A_MARK: usize = 4;
/// A word's lower half has this many marks, and its upper half those that were set in this round.
const MARKS_A_WORD: usize = 32;

/// The first buckets of the windows of a key whose first is at `home`. They never overlap.
pub fn windows(home: usize, homes: usize) -> impl Iterator<Item = usize> + Clone {
    let stride = (homes / WINDOWS).max(REACH);
    let wrap = move |bucket: usize| if bucket < homes { bucket } else { bucket - homes };
    let fit = (0..WINDOWS).take_while(move |window| *window == 0 || (window + 1) * stride <= homes);
    fit.map(move |window| wrap(home + window * stride))
}

pub struct Marks {
    /// `words` of marks for any further window, and then as many for the far ones.
    memory: Memory,
    words: u64,
}

impl Marks {
    pub fn new(homes: usize) -> io::Result<Self> {
        let words = homes.div_ceil(HOMES_A_MARK * MARKS_A_WORD);
        Ok(Self { memory: Memory::zeroed(2 * words)?, words: words as u64 })
    }

    #[inline(always)]
    fn of(&self, hash: u64, is_far: bool) -> (&AtomicU64, u64) {
        let index = (((hash >> 32) * self.words) >> 32) + u64::from(is_far) * self.words;
        let word = &self.memory.words()[index as usize];
        (word, 1 << ((hash >> 32) % MARKS_A_WORD as u64))
    }

    #[inline(always)]
    pub fn has(&self, hash: u64) -> bool {
        let (word, mark) = self.of(hash, false);
        word.load(SeqCst) & mark != 0
    }

    /// In how many of its windows a key with this hash may be.
    pub fn windows(&self, hash: u64) -> usize {
        let (word, mark) = self.of(hash, true);
        match self.has(hash) {
            true if word.load(SeqCst) & mark != 0 => WINDOWS,
            true => NEAR_WINDOWS,
            false => 1,
        }
    }

    /// Says that a key with this hash is in that of its windows, counted from 0.
    pub fn set(&self, hash: u64, window: usize) {
        for (first, is_far) in [(NEAR_WINDOWS, true), (1, false)] {
            let (word, mark) = self.of(hash, is_far);
            if window >= first {
                word.fetch_or(mark << MARKS_A_WORD | mark, SeqCst);
            }
        }
    }

    /// Clears the marks that weren't set since the last call. Returns whether any remain.
    pub fn age(&self) -> bool {
        let marked = self.memory.words().iter().filter(|word| word.load(Relaxed) != 0);
        let age =
            |word: &AtomicU64| word.fetch_update(SeqCst, SeqCst, |it| Some(it >> MARKS_A_WORD));
        marked.filter(|word| age(word).is_ok_and(|before| before >> MARKS_A_WORD != 0)).count() > 0
    }
}
