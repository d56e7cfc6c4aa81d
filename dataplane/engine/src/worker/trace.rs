//! What became of each packet, noted for a capture. The burst path knows nothing of it: a burst
//! that leaves no notes was forwarded whole, in place.

use std::ops::Range;

use super::BURST;
use crate::DropReason;

/// A burst, what it pushes out of the stores, and every packet that was held.
const NOTES: usize = 8 * BURST;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Forwarded,
    Answered,
    Held,
    Dropped(DropReason),
}

pub struct Note<P> {
    pub port: usize,
    /// Whether it is of the burst's next packet, and not of one that came earlier.
    pub is_of_burst: bool,
    pub fate: Fate,
    /// Where the frames that it gave rise to are, among those to be sent.
    pub sent: Range<usize>,
    pub dropped: Option<P>,
}

pub struct Trace<P> {
    /// While it is on, dropped packets stay allocated until their notes are taken.
    pub is_on: bool,
    notes: Vec<Note<P>>,
}

impl<P> Trace<P> {
    pub(super) fn new() -> Self {
        Self { is_on: false, notes: Vec::with_capacity(NOTES) }
    }

    pub fn notes(&self) -> &[Note<P>] {
        &self.notes
    }

    pub fn clear(&mut self) {
        self.notes.clear();
    }

    #[inline(always)]
    pub(super) fn passed(
        &mut self,
        port: usize,
        is_of_burst: bool,
        fate: Fate,
        sent: Range<usize>,
    ) {
        if self.is_on {
            self.push(Note { port, is_of_burst, fate, sent, dropped: None });
        }
    }

    #[inline(always)]
    pub(super) fn dropped(
        &mut self,
        port: usize,
        is_of_burst: bool,
        reason: DropReason,
        packet: P,
    ) {
        if self.is_on {
            let (fate, dropped) = (Fate::Dropped(reason), Some(packet));
            self.push(Note { port, is_of_burst, fate, sent: 0..0, dropped });
        }
    }

    /// Empties `packets`, which were lost outside the engine.
    pub(super) fn discard(&mut self, port: usize, reason: DropReason, packets: &mut Vec<P>) {
        packets.drain(..).for_each(|packet| self.dropped(port, false, reason, packet));
    }

    #[cold]
    fn push(&mut self, note: Note<P>) {
        if self.notes.len() < NOTES {
            self.notes.push(note);
        }
    }
}
