//! Decides when to send a peer all records again, because its digest stays unlike ours.
//!
//! A record is told once, and a peer may lose it: to an eviction, to a race with a worker, or to
//! the expiry of an entry that had the last word. Whatever the cause, both ends see their digests
//! differ, and each sends the other a snapshot.
//!
//! Digests are sums, so a lost record shows as a difference that stays the same, and is made up for
//! soon. While flows come and go the digests differ anyway, and snapshots become rare. Time is
//! counted in the audit's laps, which grow with the table, so that the cost stays a small part of
//! the audit's.

/// The laps for which a difference must stay the same. Fewer may be a flow that is on its way.
const STEADY: u32 = 3;
/// The laps between snapshots. They double from the least, until the digests agree.
const LEAST: u32 = 8;
const MOST: u32 = 64;

#[derive(Default)]
pub struct Repair {
    difference: u64,
    /// The laps for which it has been the same.
    steady: u32,
    /// The laps since the digests agreed, or a snapshot was sent.
    waited: u32,
    /// The snapshots since the digests agreed, and the difference at the last of them.
    attempts: u32,
    tried: u64,
}

impl Repair {
    /// Call it at the end of each lap of the audit.
    pub fn is_due(&mut self, difference: u64) -> bool {
        if difference == 0 {
            *self = Self::default();
            return false;
        }
        let is_same = std::mem::replace(&mut self.difference, difference) == difference;
        self.steady = if is_same { self.steady.saturating_add(1) } else { 1 };
        self.waited += 1;
        let patience = match self.attempts {
            0 if self.steady >= STEADY => STEADY,
            _ if self.steady >= STEADY && difference != self.tried => LEAST,
            attempts => (LEAST << attempts.min(8)).min(MOST),
        };
        let is_due = self.waited >= patience;
        if is_due {
            (self.waited, self.attempts, self.tried) = (0, self.attempts + 1, difference);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshots(difference: impl Fn(u64) -> u64) -> Vec<u64> {
        let mut repair = Repair::default();
        (1..=200).filter(|&lap| repair.is_due(difference(lap))).collect()
    }

    #[test]
    fn a_lasting_difference_is_repaired_soon_and_then_ever_more_rarely() {
        assert_eq!(snapshots(|_| 7), [3, 19, 51, 115, 179]);
    }

    #[test]
    fn flows_that_are_on_their_way_cause_no_snapshot() {
        assert_eq!(snapshots(|lap| lap % 3), [0; 0]);
    }

    #[test]
    fn under_churn_snapshots_are_rare_and_one_follows_its_end() {
        assert_eq!(snapshots(|lap| lap.min(140)), [8, 24, 56, 120, 142]);
    }
}
