//! When a worker that finds no packet sleeps, and for how long.

use std::time::Duration;

/// The longest that a worker stays alert after its last packet.
const ALERT_MILLIS: u64 = 100;
/// Its pause between polls while traffic is sparse. The kernel adds about 50 µs to any sleep.
const SHORT_NAP: Duration = Duration::from_micros(10);
/// Its pause without traffic, and so the delay of the next first packet.
const LONG_NAP: Duration = Duration::from_micros(500);

/// Both times are in milliseconds.
#[derive(Default)]
pub struct Backoff {
    spin_until: u64,
    alert_until: u64,
}

impl Backoff {
    /// Each burst earns a millisecond of polling at full speed. `is_traffic` is false for one that
    /// ends here, as heartbeats and the answers to probes do: those never stop coming.
    #[inline(always)]
    pub fn note_burst(&mut self, millis: u64, is_traffic: bool) {
        self.spin_until = (self.spin_until.max(millis) + 1).min(millis + ALERT_MILLIS);
        if is_traffic {
            self.alert_until = millis + ALERT_MILLIS;
        }
    }

    #[inline(always)]
    pub fn nap(&self, millis: u64) -> Option<Duration> {
        let nap = if millis < self.alert_until { SHORT_NAP } else { LONG_NAP };
        (millis >= self.spin_until).then_some(nap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nap in each millisecond of a second in which a burst comes every `gap` of them.
    fn naps(backoff: &mut Backoff, gap: u64, is_traffic: bool) -> Vec<Option<Duration>> {
        let turn = |millis| {
            if millis % gap == 0 {
                backoff.note_burst(millis, is_traffic);
            }
            backoff.nap(millis)
        };
        (0..1000).map(turn).collect()
    }

    #[test]
    fn heartbeats_leave_a_worker_asleep_but_a_flood_does_not() {
        let heartbeats = naps(&mut Backoff::default(), 50, false);
        assert_eq!(heartbeats.iter().filter(|&&nap| nap == Some(LONG_NAP)).count(), 980);
        assert!(naps(&mut Backoff::default(), 1, false).iter().all(Option::is_none));
    }

    #[test]
    fn sparse_traffic_never_meets_a_long_nap() {
        assert!(!naps(&mut Backoff::default(), 100, true).contains(&Some(LONG_NAP)));
    }

    #[test]
    fn heavy_traffic_may_pause_for_a_while_and_meets_no_nap() {
        let mut backoff = Backoff::default();
        (0..10_000).for_each(|_| backoff.note_burst(1000, true));
        assert_eq!((backoff.nap(1099), backoff.nap(1100)), (None, Some(LONG_NAP)));
    }
}
