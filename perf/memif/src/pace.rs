//! Sending at a set rate, and timing the round trips.

use std::collections::VecDeque;
use std::time::Duration;

use hdrhistogram::Histogram;
use sidelane_packets::Rate;

use crate::step::Latency;

pub struct Pace {
    pub rate: Rate,
    /// Bursts in flight: when each was written, and how many of its frames are still out.
    in_flight: VecDeque<(Duration, u64)>,
    round_trips: Histogram<u64>,
}

impl Pace {
    pub fn new(mpps: f64) -> Self {
        Self {
            rate: Rate::new(mpps),
            in_flight: VecDeque::with_capacity(1 << 14),
            round_trips: Histogram::new_with_max(10_000_000_000, 3).expect("the bounds are valid"),
        }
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
        let at = |quantile| self.round_trips.value_at_quantile(quantile) as f64 / 1e3;
        Latency { p50_us: at(0.5), p99_us: at(0.99), p999_us: at(0.999), max_us: at(1.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
