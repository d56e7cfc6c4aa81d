//! Adds up what the addresses that need one owner are worth, on one network or across arms.

use std::collections::BTreeMap;

use super::arms::Reach;
use crate::snapshot::NetworkId;

/// The rank that follows from a merit must fit a byte.
const HIGHEST_MERIT: usize = 126;
/// Across arms, the merits are shared out among the three kinds of reach.
const MERITS_A_REACH: usize = 41;

/// How well this replica serves one address, or several together.
#[derive(Clone, Copy, Default)]
pub struct Worth {
    /// By the services' backends. With 0 it serves nothing.
    pub points: usize,
    /// The worst of the arms that the traffic needs, if any of it crosses.
    pub reach: Option<Reach>,
}

impl Worth {
    pub fn needs(&mut self, reach: Reach) {
        self.reach = Some(self.reach.map_or(reach, |worst| worst.min(reach)));
    }

    pub fn add(&mut self, other: Self) {
        self.points += other.points;
        other.reach.into_iter().for_each(|reach| self.needs(reach));
    }

    /// Better arms count for more than any number of points.
    pub fn merit(self) -> u8 {
        let merit = match self.reach {
            Some(reach) if self.points > 0 => {
                MERITS_A_REACH * reach as usize + self.points.min(MERITS_A_REACH)
            }
            _ => self.points.min(HIGHEST_MERIT),
        };
        merit as u8
    }
}

/// A network's tied addresses are one group, which a service that crosses may join with another's.
#[derive(Default)]
pub struct Ties {
    /// For each network that was joined to another's group, a network that is nearer its head.
    joined: BTreeMap<NetworkId, NetworkId>,
    /// By the head of each group.
    worths: BTreeMap<NetworkId, Worth>,
}

impl Ties {
    fn head(&self, network: NetworkId) -> NetworkId {
        let chain = std::iter::successors(Some(network), |it| self.joined.get(it).copied());
        chain.last().unwrap_or(network)
    }

    pub fn join(&mut self, one: NetworkId, other: NetworkId) {
        let (one, other) = (self.head(one), self.head(other));
        if one != other {
            self.joined.insert(one, other);
            let worth = self.worths.remove(&one).unwrap_or_default();
            self.add(other, worth);
        }
    }

    pub fn add(&mut self, network: NetworkId, worth: Worth) {
        self.worths.entry(self.head(network)).or_default().add(worth);
    }

    pub fn worth(&self, network: NetworkId) -> Worth {
        self.worths.get(&self.head(network)).copied().unwrap_or_default()
    }
}
