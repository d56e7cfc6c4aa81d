//! One shared address: what this replica offers for it, who else bids, and who holds it.

use super::heartbeat::{Bid, HeartbeatSender};
use crate::Time;

/// The highest rank of a VIP that has no merit.
const MERITLESS: u8 = 2;

/// An address that this replica is configured to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressOffer {
    pub purpose: Purpose,
    /// How well the services behind it can be served from here, up to 126.
    pub merit: u8,
    /// Whether it goes with the other tied addresses, which must all have the same merit.
    pub is_tied: bool,
    /// Whether those may be on other networks too. The merit is then from 1 to 123.
    pub spans_arms: bool,
}

impl AddressOffer {
    /// One that is tied to no other.
    pub fn new(purpose: Purpose, merit: u8) -> Self {
        Self { purpose, merit, is_tied: false, spans_arms: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Vip,
    /// A VIP that is better off with a replica that has a NAT address.
    FullNatVip,
    NatSource,
    Gateway,
    /// A VIP under BGP whose traffic crosses. Its holder announces it however its arms seem, so
    /// that the others can safely withdraw.
    Route,
}

/// What this replica does with an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tenure {
    #[default]
    None,
    /// It answers ARP and NDP while it listens, since no other replica is known to.
    Provisional,
    /// It holds the address, and another hasn't let go yet.
    Contested,
    Sole,
}

impl Tenure {
    pub fn answers(self) -> bool {
        self != Self::None
    }

    pub fn holds(self) -> bool {
        self >= Self::Contested
    }

    /// Whether it may give out the ports of a NAT address.
    pub fn allocates(self) -> bool {
        matches!(self, Self::Provisional | Self::Sole)
    }
}

pub struct Seat {
    pub offer: AddressOffer,
    pub tenure: Tenure,
    pub rivals: Vec<(HeartbeatSender, Bid)>,
    pub(super) bid: Bid,
    pub(super) listens_until: Time,
    /// Whether it is still giving the others time to speak up.
    pub(super) is_listening: bool,
    /// Neighbours may have been told another MAC.
    pub(super) is_disturbed: bool,
    /// It held the address before a brief absence, and nobody is known to have taken it.
    pub(super) is_incumbent: bool,
}

impl Seat {
    /// Whether another replica would take the address if this one were gone.
    pub fn has_standby(&self) -> bool {
        self.rivals.iter().any(|(_, bid)| bid.rank > 0)
    }

    /// Whether it has left the address to a replica that serves it better.
    pub fn is_outranked(&self) -> bool {
        let least = self.bid.rank.max(MERITLESS) + 1;
        !self.bid.holds
            && self.rivals.iter().any(|(_, it)| it.holds && it.rank >= least && !it.is_behind)
    }

    /// For a replica that is behind and would bid `rank`: whether a rival has more of the
    /// address's flows, and can serve them.
    pub(super) fn has_better_rival(&self, rank: u8) -> bool {
        let least = if rank > MERITLESS { MERITLESS + 1 } else { 1 };
        self.rivals.iter().any(|(_, rival)| {
            rival.rank >= least
                && match (rival.holds, rival.is_behind) {
                    (true, false) => true,
                    (true, true) => !self.bid.holds,
                    (false, false) => !self.bid.holds && !self.is_incumbent,
                    (false, true) => false,
                }
        })
    }

    /// Sets or withdraws a rival's bid, and tells whether that changed it.
    pub(super) fn set_rival(&mut self, sender: HeartbeatSender, bid: Option<Bid>) -> bool {
        let at = self.rivals.iter().position(|&(rival, _)| rival == sender);
        let before = at.map(|at| self.rivals.swap_remove(at).1);
        self.rivals.extend(bid.map(|bid| (sender, bid)));
        self.is_disturbed |= before != bid;
        self.is_incumbent &= !bid.is_some_and(|bid| bid.holds);
        before != bid
    }
}
