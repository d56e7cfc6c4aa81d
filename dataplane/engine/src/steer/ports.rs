//! The search for a NAT port. A port belongs to whoever inserts the record for its replies, so
//! workers need no agreement on where to look.

use super::Stop;
use super::admission::PROTECTED_SECONDS;
use crate::DropReason;
use crate::conntrack::may_reopen;
use crate::table::{Meta, State};

const FIRST_PORT: u32 = 1024;
const PORTS: u32 = 65_536 - FIRST_PORT;
/// Candidates in sequence, which find the port that has been free longest.
const STEPS: u32 = 4;
/// Candidates in all. The rest are random, to get past runs of long-lived flows.
const CANDIDATES: u32 = 128;
/// How long Linux holds a closed connection against a new one from the same port.
const TIME_WAIT_SECONDS: u32 = 60;
/// The shortages that are remembered at once.
const SHORTAGES: usize = 64;

/// How badly a port is needed, and so which flows have to give theirs up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// Those that the backend has forgotten.
    Low,
    /// Those that were closed.
    High,
    /// Those that were reset or never answered, too. They may be alive.
    Urgent,
}

impl Demand {
    pub fn takes_port_of(self, holder: Meta, second: u64) -> bool {
        let age = holder.age(second);
        match holder.state() {
            State::Closed if self == Self::Low => age > TIME_WAIT_SECONDS,
            State::Closed => age >= PROTECTED_SECONDS,
            State::New | State::Opening | State::Reset => {
                self == Self::Urgent && age >= PROTECTED_SECONDS
            }
            State::Adopted => self == Self::Urgent && may_reopen(holder, second),
            State::Confirmed | State::ClientFinished | State::ServerFinished => false,
        }
    }
}

/// The ports from which one frontend's flows reach one port of one backend, in one second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Need {
    pub frontend: u32,
    pub backend: u32,
    pub port: u16,
    pub second: u64,
}

/// What the last search found. It spares the next ones most of their candidates.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Shortage {
    #[default]
    None,
    OfFreePorts,
    OfAnyPorts,
}

pub struct PortSearch {
    /// By backend: the candidate after the last one that was offered, or 0.
    cursors: Box<[u32]>,
    shortages: Box<[(Need, Shortage)]>,
    random: u64,
}

impl PortSearch {
    pub fn new(seed: u64) -> Self {
        Self {
            cursors: vec![0; Meta::BACKENDS as usize].into(),
            shortages: vec![Default::default(); SHORTAGES].into(),
            random: seed,
        }
    }

    fn random(&mut self) -> u32 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) as u32
    }

    /// The backend's next pair of a source's number, below `sources`, and a port.
    #[inline(always)]
    pub fn next(&mut self, backend: u32, sources: usize) -> (usize, u16) {
        let candidate = match self.cursors[backend as usize] {
            0 => self.random(),
            cursor => cursor,
        };
        self.cursors[backend as usize] = candidate.wrapping_add(1);
        decode(candidate, sources)
    }

    /// Offers such pairs, with growing demand, until `claim` takes one.
    #[inline(always)]
    pub fn find<T>(
        &mut self,
        need: Need,
        sources: usize,
        mut claim: impl FnMut(usize, u16, Demand) -> Result<Option<T>, Stop>,
    ) -> Result<T, Stop> {
        let at = (need.frontend ^ need.backend ^ u32::from(need.port)) as usize % SHORTAGES;
        let (patience, candidates) = match self.shortages[at] {
            (known, Shortage::OfFreePorts) if known == need => (STEPS, CANDIDATES),
            (known, Shortage::OfAnyPorts) if known == need => (0, STEPS),
            _ => (CANDIDATES / 2, CANDIDATES),
        };
        for attempt in 0..candidates {
            if attempt >= STEPS || patience == 0 {
                self.cursors[need.backend as usize] = 0;
            }
            let demand = match attempt {
                _ if attempt >= patience => Demand::Urgent,
                STEPS.. => Demand::High,
                _ => Demand::Low,
            };
            let (source, port) = self.next(need.backend, sources);
            match claim(source, port, demand) {
                // Another port's entry goes elsewhere in the table, where there may be room.
                Err(Stop::Drop(DropReason::TableFull)) if attempt + 1 < STEPS => {}
                Ok(None) => {}
                Ok(Some(claimed)) => {
                    if demand == Demand::Urgent {
                        self.shortages[at] = (need, Shortage::OfFreePorts);
                    }
                    return Ok(claimed);
                }
                Err(stop) => return Err(stop),
            }
        }
        self.shortages[at] = (need, Shortage::OfAnyPorts);
        Err(DropReason::NatPortsExhausted.into())
    }
}

/// Consecutive candidates take turns among the sources, and go through all ports on each.
#[inline(always)]
fn decode(candidate: u32, sources: usize) -> (usize, u16) {
    let (source, turn) = match sources as u32 {
        // This spares most flows a division.
        0 | 1 => (0, candidate),
        sources => (candidate % sources, candidate / sources),
    };
    (source as usize, (FIRST_PORT + turn % PORTS) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEED: Need = Need { frontend: 1, backend: 7, port: 80, second: 5 };

    #[test]
    fn a_port_without_room_in_the_table_does_not_block_its_backend() {
        let mut search = PortSearch::new(1);
        let first = search.find(NEED, 1, |_, port, _| Ok(Some(port))).unwrap();
        let crowded = |_, port, _| {
            if port == first + 1 { Err(DropReason::TableFull.into()) } else { Ok(Some(port)) }
        };
        assert_eq!(search.find(NEED, 1, crowded), Ok(first + 2));
    }

    #[test]
    fn only_the_first_refusal_of_a_second_searches_long() {
        let mut search = PortSearch::new(1);
        let mut tries = |need| {
            let mut tries = 0;
            let refusal = search.find::<()>(need, 1, |_, _, _| {
                tries += 1;
                Ok(None)
            });
            assert_eq!(refusal, Err(DropReason::NatPortsExhausted.into()));
            tries
        };
        let needs = [NEED, NEED, Need { port: 81, ..NEED }, NEED, Need { second: 6, ..NEED }];
        assert_eq!(needs.map(&mut tries), [128, 4, 128, 4, 128]);
    }
}
