//! Sending at a set rate, and timing the round trips.

use std::collections::VecDeque;
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::step::Latency;

/// After a stall of the generator's own, at most this many frames are made up for. More would
/// be a burst that the rate never asked for.
const BACKLOG: u64 = 128;

pub struct Pace {
    frames_per_nanosecond: f64,
    /// Frames that were sent, missed or skipped.
    done: u64,
    /// Bursts in flight: when each was written, and how many of its frames are still out.
    in_flight: VecDeque<(Duration, u64)>,
    round_trips: Histogram<u64>,
}

impl Pace {
    pub fn new(mpps: f64) -> Self {
        Self {
            frames_per_nanosecond: mpps / 1e3,
            done: 0,
            in_flight: VecDeque::with_capacity(1 << 14),
            round_trips: Histogram::new_with_max(10_000_000_000, 3).expect("the bounds are valid"),
        }
    }

    /// Takes up to `most` frames that are due. They go in bursts of at least a microsecond's
    /// worth, because single frames would spend the time on the ring's indexes.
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

    pub fn sent(&mut self, now: Duration, frames: u64) {
        self.in_flight.push_back((now, frames));
    }

    pub fn returned(&mut self, now: Duration, mut frames: u64) {
        while frames > 0
            && let Some((written, out)) = self.in_flight.front_mut()
        {
            let back = frames.min(*out);
            self.round_trips.saturating_record_n((now - *written).as_nanos() as u64, back);
            frames -= back;
            *out -= back;
            if *out == 0 {
                self.in_flight.pop_front();
            }
        }
    }

    pub fn latency(&self) -> Latency {
        Latency::of(&self.round_trips)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_its_rate_and_does_not_make_up_for_a_stall() {
        let mut pace = Pace::new(10.0);
        let steady: u64 = (1..=1000).map(|us| pace.due(Duration::from_micros(us), 64)).sum();
        assert!((9_990..=10_000).contains(&steady));
        let after_stall: u64 = (0..100).map(|_| pace.due(Duration::from_secs(1), 64)).sum();
        assert_eq!(after_stall, BACKLOG);
    }

    #[test]
    fn times_each_frame_from_its_own_burst() {
        let mut pace = Pace::new(1.0);
        pace.sent(Duration::from_nanos(0), 3);
        pace.sent(Duration::from_nanos(100), 2);
        pace.returned(Duration::from_nanos(500), 4);
        pace.returned(Duration::from_nanos(900), 1);
        let counts = [400, 500, 800].map(|nanoseconds| pace.round_trips.count_at(nanoseconds));
        assert_eq!(counts, [1, 3, 1]);
    }
}
