//! What the passes note about a burst's packets, which they know only by their addresses.

use super::{BATCH, BURST};
use crate::worker::exits::Exits;

pub struct Notes {
    /// The address of the burst's first packet.
    first: usize,
    pub exits: Exits,
    /// A bit for each packet that was steered, and is left for the general path to send.
    steered: [u128; BURST / BATCH],
}

impl Notes {
    pub fn new() -> Self {
        Self { first: 0, exits: Exits::new(), steered: [0; _] }
    }

    #[inline(always)]
    pub(super) fn begin<P>(&mut self, burst: &[P]) {
        self.first = burst.as_ptr().addr();
    }

    #[inline(always)]
    fn position<P>(&self, packet: &P) -> usize {
        (std::ptr::from_ref(packet).addr() - self.first) / size_of::<P>()
    }

    #[inline(always)]
    pub(super) fn set_exit<P>(&mut self, packet: &P, port: usize) {
        self.exits.set(self.position(packet), port);
    }

    pub(super) fn set_steered<P>(&mut self, packet: &P) {
        let position = self.position(packet);
        self.steered[position / BATCH] |= 1 << (position % BATCH);
    }

    pub(super) fn take_steered(&mut self) -> [u128; BURST / BATCH] {
        std::mem::take(&mut self.steered)
    }
}
