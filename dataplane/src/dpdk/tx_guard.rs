//! Keeps from a driver the packets of other ports that it can't take as they are.
//!
//! A card frees what it has sent to one pool, AF_XDP and a zero-copy peer see no other, and few
//! drivers send a chain. So such a packet is copied into one buffer of the port's own pool.

use sidelane_engine::{Packet, Pool};

use super::{Mbuf, Mempool};

/// What a driver does with the packets that it is given to send.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TxHabits {
    /// It has copied and freed them by the time that it returns, so any pool will do.
    pub copies: bool,
    pub sends_chains: bool,
}

#[derive(Clone, Copy)]
pub struct TxGuard {
    pub pool: Mempool,
    /// The longest frame that a buffer of `pool` holds, and so one of the driver's own.
    pub frame: u16,
    pub habits: TxHabits,
}

impl TxGuard {
    /// Puts first, in their order, the packets that the driver may have. Returns how many.
    #[inline(never)]
    pub(super) fn admit(&self, packets: &mut [Mbuf]) -> usize {
        let untouched = packets.iter().take_while(|packet| self.suits(packet)).count();
        let mut admitted = untouched;
        for index in untouched..packets.len() {
            if self.suits(&packets[index]) || self.adapt(&mut packets[index]) {
                packets.swap(admitted, index);
                admitted += 1;
            }
        }
        admitted
    }

    #[inline(always)]
    fn suits(&self, packet: &Mbuf) -> bool {
        let length = packet.length();
        let may_be_lent = || self.habits.copies && length <= self.frame.into();
        packet.head().len() == length && (packet.is_from(self.pool) || may_be_lent())
    }

    /// Returns whether the driver may have it now.
    fn adapt(&self, packet: &mut Mbuf) -> bool {
        let Some(mut copy) = { self.pool }.allocate(packet.length()) else {
            return self.habits.sends_chains && packet.is_from(self.pool);
        };
        let mut rest = copy.head_mut();
        for segment in packet.segments() {
            let Some(piece) = rest.split_off_mut(..segment.len()) else { return false };
            piece.copy_from_slice(segment);
        }
        *packet = copy;
        true
    }
}
