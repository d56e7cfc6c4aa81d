//! Which neighbours are kept for the sake of replies under NAT, and which of them give way.

use std::collections::BTreeMap;

use crate::neighbor_table::{MOST_CLIENTS, Neighbor};

/// A volunteer that finds no room loses little: it is asked for when a packet needs it.
const MOST_VOLUNTEERS: usize = 4096;
/// While so many are sought, it is they that give way. Fewer get the time to answer.
const MANY_SOUGHT: usize = MOST_CLIENTS / 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// It has asked for one of our addresses, and nobody has asked for it.
    Volunteer,
    /// A packet has waited for it, and it has not answered.
    Sought,
    Resolved,
}

#[derive(Default)]
pub struct ClientCache {
    standings: BTreeMap<Neighbor, (Standing, u64)>,
    /// For each standing, in the order of arrival.
    queues: [BTreeMap<u64, Neighbor>; 3],
    arrivals: u64,
}

impl ClientCache {
    fn queue(&self, standing: Standing) -> &BTreeMap<u64, Neighbor> {
        &self.queues[standing as usize]
    }

    pub fn contains(&self, neighbor: Neighbor) -> bool {
        self.standings.contains_key(&neighbor)
    }

    pub fn has_room_for_volunteer(&self) -> bool {
        self.standings.len() < MOST_CLIENTS
            && self.queue(Standing::Volunteer).len() < MOST_VOLUNTEERS
    }

    /// Who must go before one that is needed can come, if there is no room.
    pub fn next_to_give_way(&self) -> Option<Neighbor> {
        let are_many_sought = self.queue(Standing::Sought).len() >= MANY_SOUGHT;
        let next = if are_many_sought { Standing::Sought } else { Standing::Resolved };
        let oldest = |standing| self.queue(standing).values().next().copied();
        let is_full = self.standings.len() >= MOST_CLIENTS;
        is_full.then(|| oldest(Standing::Volunteer).or_else(|| oldest(next))).flatten()
    }

    pub fn set(&mut self, neighbor: Neighbor, standing: Standing) {
        self.remove(neighbor);
        self.arrivals += 1;
        self.standings.insert(neighbor, (standing, self.arrivals));
        self.queues[standing as usize].insert(self.arrivals, neighbor);
    }

    /// Notes that the neighbour's MAC is known.
    pub fn resolve(&mut self, neighbor: Neighbor) {
        if self.standings.get(&neighbor).is_some_and(|(standing, _)| *standing == Standing::Sought)
        {
            self.set(neighbor, Standing::Resolved);
        }
    }

    pub fn remove(&mut self, neighbor: Neighbor) {
        if let Some((standing, arrival)) = self.standings.remove(&neighbor) {
            self.queues[standing as usize].remove(&arrival);
        }
    }
}
