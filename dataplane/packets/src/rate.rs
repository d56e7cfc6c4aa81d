//! How many frames are due at a set rate.

use std::time::Duration;

/// After a stall of the generator's own, at most this many frames are made up for. More would
/// be a burst that the rate never asked for.
const BACKLOG: u64 = 128;

pub struct Rate {
    frames_per_nanosecond: f64,
    /// Frames that were sent, missed or skipped.
    done: u64,
}

impl Rate {
    pub fn new(mpps: f64) -> Self {
        Self { frames_per_nanosecond: mpps / 1e3, done: 0 }
    }

    /// Takes up to `most` frames that are due. They go in bursts of at least a microsecond's
    /// worth, because single frames would spend the time on the ring's indexes.
    #[inline]
    pub fn due(&mut self, now: Duration, most: u64) -> u64 {
        let wanted = (now.as_nanos() as u64 as f64 * self.frames_per_nanosecond) as u64;
        self.done = self.done.max(wanted.saturating_sub(BACKLOG));
        let due = (wanted - self.done).min(most);
        if due < ((self.frames_per_nanosecond * 1e3) as u64).min(most) {
            return 0;
        }
        self.done += due;
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_its_rate_and_does_not_make_up_for_a_stall() {
        let mut rate = Rate::new(10.0);
        let steady: u64 = (1..=1000).map(|us| rate.due(Duration::from_micros(us), 64)).sum();
        assert!((9_990..=10_000).contains(&steady));
        let after_stall: u64 = (0..100).map(|_| rate.due(Duration::from_secs(1), 64)).sum();
        assert_eq!(after_stall, BACKLOG);
    }
}
