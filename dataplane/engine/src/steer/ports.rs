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
    /// By backend: the candidate after the last one that was offered, or 0.
    cursors: Box<[u32]>,
    random: u64,
}

impl PortSearch {
    pub fn new(seed: u64) -> Self {
        Self { cursors: vec![0; Meta::BACKENDS as usize].into(), random: seed }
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

    /// Offers such pairs until `claim` takes one.
    #[inline(always)]
    pub fn find<T>(
        &mut self,
        backend: u32,
        sources: usize,
        mut claim: impl FnMut(usize, u16) -> Result<Option<T>, Stop>,
    ) -> Result<T, Stop> {
        for attempt in 0..CANDIDATES {
            if attempt >= STEPS {
                self.cursors[backend as usize] = 0;
            }
            let (source, port) = self.next(backend, sources);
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
