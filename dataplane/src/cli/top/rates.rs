//! Turns counters into rates, and remembers the last few of each.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

/// As many as the widest sparkline shows.
const HISTORY: usize = 60;

#[derive(Default)]
struct Series {
    counter: f64,
    rates: VecDeque<f32>,
}

#[derive(Default)]
pub struct Rates {
    instance: String,
    at: Option<Instant>,
    /// Since the last reading, if that was of the same process.
    seconds: Option<f64>,
    earlier: HashMap<String, Series>,
    current: HashMap<String, Series>,
}

/// A counter's rates, the latest last. There is none before its second reading.
#[derive(Clone, Default)]
pub struct RateHistory(pub Vec<f32>);

impl RateHistory {
    pub fn now(&self) -> f64 {
        self.0.last().copied().unwrap_or(0.0).into()
    }
}

impl Rates {
    /// Starts a reading. Counters that the last one didn't have are forgotten.
    pub fn begin(&mut self, instance: &str, at: Instant) {
        let last = self.at.replace(at).filter(|_| self.instance == instance);
        self.seconds = last.map(|last| at.duration_since(last).as_secs_f64());
        self.instance = instance.into();
        self.earlier = std::mem::take(&mut self.current);
    }

    /// A counter that is new has counted up from zero, and one that has fallen tells nothing.
    pub fn note(&mut self, key: String, counter: f64) -> RateHistory {
        let mut series = self.earlier.remove(&key).unwrap_or_default();
        if let Some(seconds) = self.seconds {
            series.rates.push_back(((counter - series.counter).max(0.0) / seconds) as f32);
            series.rates.drain(..series.rates.len().saturating_sub(HISTORY));
        }
        series.counter = counter;
        let history = RateHistory(series.rates.iter().copied().collect());
        self.current.insert(key, series);
        history
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_restart_or_a_counter_that_falls_makes_no_spike() {
        let (mut rates, start) = (Rates::default(), Instant::now());
        let mut read = |instance, second, counter| {
            rates.begin(instance, start + Duration::from_secs(second));
            rates.note("packets".into(), counter).0
        };
        assert!(read("a", 0, 1e9).is_empty());
        assert_eq!(read("a", 2, 1e9 + 10.0), [5.0]);
        assert_eq!(read("a", 3, 7.0), [5.0, 0.0]);
        assert_eq!(read("b", 4, 5e6), [5.0, 0.0]);
        assert_eq!(read("b", 5, 5e6 + 1.0), [5.0, 0.0, 1.0]);
    }
}
