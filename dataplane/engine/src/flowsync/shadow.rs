//! What peers know of each slot of one table. Comparing the table with it finds the changes, so
//! workers need not report them, and none is lost however many there are.

use super::clock;
use crate::conntrack::RecordKind;
use crate::table::Meta;

const STAMP_BITS: u32 = 20;
const STAMP: u64 = (1 << STAMP_BITS) - 1;
const _: () = assert!(clock::BITS + STAMP_BITS + 2 <= u64::BITS, "a view fits a word");

/// What peers know of one entry.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PeerView {
    /// Of the entry's record. Until that is told, the time at which the entry was noticed.
    pub version: u64,
    /// The second of the last packet of which peers know.
    pub stamp: u64,
    pub is_told: bool,
    /// This replica has seen packets of the flow, and doesn't merely hold a copy.
    pub is_used: bool,
}

impl PeerView {
    /// Seconds since the last packet of which peers know.
    pub fn age(self, second: u64) -> u32 {
        (second.wrapping_sub(self.stamp) & STAMP) as u32
    }
}

pub struct Shadow {
    pub kind: RecordKind,
    /// Each slot's meta word when it was last dealt with. Empty until a service needs the table.
    pub metas: Vec<u64>,
    /// Each slot's [`PeerView`], packed from the top down: version, stamp, `is_told`, `is_used`.
    notes: Vec<u64>,
}

impl Shadow {
    pub fn new(kind: RecordKind) -> Self {
        Self { kind, metas: Vec::new(), notes: Vec::new() }
    }

    pub fn activate(&mut self, slots: usize) {
        if self.metas.is_empty() {
            (self.metas, self.notes) = (vec![0; slots], vec![0; slots]);
        }
    }

    pub fn get(&self, slot: usize) -> (Meta, PeerView) {
        let word = self.notes[slot];
        let view = PeerView {
            version: word >> (64 - clock::BITS),
            stamp: word >> 2 & STAMP,
            is_told: word & 2 != 0,
            is_used: word & 1 != 0,
        };
        (Meta(self.metas[slot]), view)
    }

    pub fn set(&mut self, slot: usize, meta: Meta, view: PeerView) {
        self.metas[slot] = meta.0;
        self.notes[slot] = view.version << (64 - clock::BITS)
            | (view.stamp & STAMP) << 2
            | u64::from(view.is_told) << 1
            | u64::from(view.is_used);
    }
}
