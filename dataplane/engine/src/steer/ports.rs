//! The search for a free NAT port. A port belongs to whoever inserts the record for its replies,
//! so workers need no agreement on where to look.

use super::Stop;
use crate::DropReason;
use crate::table::Meta;

const FIRST_PORT: u32 = 1024;
const PORTS: u32 = 65_536 - FIRST_PORT;
/// Candidates in sequence, which find the port that has been free longest.
const STEPS: u32 = 4;
/// Candidates in all. The rest are random, to get past runs of long-lived flows.
const CANDIDATES: u32 = 128;

pub struct PortSearch {
    /// By backend: the candidate after the last one that was tried, or 0, and how many from there
    /// on have been foreseen.
    cursors: Box<[(u32, u32)]>,
    random: u64,
}

impl PortSearch {
    pub fn new(seed: u64) -> Self {
        Self { cursors: vec![(0, 0); Meta::BACKENDS as usize].into(), random: seed }
    }

    fn random(&mut self) -> u32 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) as u32
    }

    /// The pair that [`Self::find`] will offer first to one more flow of the backend.
    #[inline]
    pub fn foresee(&mut self, backend: u32, sources: usize) -> (usize, u16) {
        let (cursor, foreseen) = &mut self.cursors[backend as usize];
        *foreseen = foreseen.wrapping_add(1);
        decode(cursor.wrapping_add(*foreseen).wrapping_sub(1), sources)
    }

    /// Offers pairs of a source's number, below `sources`, and a port until `claim` takes one.
    #[inline(always)]
    pub fn find<T>(
        &mut self,
        backend: u32,
        sources: usize,
        mut claim: impl FnMut(usize, u16) -> Result<Option<T>, Stop>,
    ) -> Result<T, Stop> {
        let mut candidate = self.cursors[backend as usize].0;
        for attempt in 0..CANDIDATES {
            if candidate == 0 || attempt >= STEPS {
                candidate = self.random();
            }
            let (source, port) = decode(candidate, sources);
            candidate = candidate.wrapping_add(1);
            self.cursors[backend as usize] = (candidate, 0);
            match claim(source, port) {
                // Another port's entry goes elsewhere in the table, where there may be room.
                Err(Stop::Drop(DropReason::TableFull)) if attempt < STEPS => {}
                Ok(None) => {}
                Ok(Some(claimed)) => return Ok(claimed),
                Err(stop) => return Err(stop),
            }
        }
        Err(DropReason::NatPortsExhausted.into())
    }
}

/// Consecutive candidates take turns among the sources, and go through all ports on each.
#[inline(always)]
fn decode(candidate: u32, sources: usize) -> (usize, u16) {
    let sources = sources.max(1) as u32;
    ((candidate % sources) as usize, (FIRST_PORT + candidate / sources % PORTS) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_without_room_in_the_table_does_not_block_its_backend() {
        let mut search = PortSearch::new(1);
        let first = search.find(7, 1, |_, port| Ok(Some(port))).unwrap();
        let crowded = |_, port| {
            if port == first + 1 { Err(DropReason::TableFull.into()) } else { Ok(Some(port)) }
        };
        assert_eq!(search.find(7, 1, crowded), Ok(first + 2));
    }
}
