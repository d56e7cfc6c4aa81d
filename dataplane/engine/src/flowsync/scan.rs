//! Going through the tables a slice at a time.

use std::ops::Range;
use std::time::Duration;

use super::shadow::Shadow;
use crate::Time;

/// The slots of one slice, which take a fraction of a millisecond.
const SLICE: usize = 4096;

/// A shadow's position, and some of its slots.
pub type Slice = (usize, Range<usize>);

/// One time through the tables.
#[derive(Default)]
pub struct Lap {
    shadow: usize,
    slot: usize,
}

impl Lap {
    pub fn next(&mut self, shadows: &[Shadow]) -> Option<Slice> {
        loop {
            let end = shadows.get(self.shadow)?.metas.len();
            if self.slot < end {
                let slots = self.slot..end.min(self.slot + SLICE);
                self.slot = slots.end;
                return Some((self.shadow, slots));
            }
            *self = Self { shadow: self.shadow + 1, slot: 0 };
        }
    }
}

pub enum ScanStep {
    Slice(Slice),
    /// A lap has ended.
    Finished,
    NotDue,
}

/// How fast a scan goes.
#[derive(Clone, Copy)]
pub struct ScanPace {
    pub shortest_lap: Duration,
    /// The most that are read. A lap through large tables takes longer, to keep to it.
    pub slots_a_ms: u64,
}

impl ScanPace {
    /// How long a lap is to take.
    pub fn period(self, shadows: &[Shadow]) -> Duration {
        self.shortest_lap.max(Duration::from_millis(slots_of(shadows) / self.slots_a_ms))
    }
}

fn slots_of(shadows: &[Shadow]) -> u64 {
    shadows.iter().map(|shadow| shadow.metas.len() as u64).sum()
}

/// Laps without end, each spread evenly over a period.
#[derive(Default)]
pub struct PacedScan {
    lap: Lap,
    /// When the next slice is due, in microseconds of the caller's time.
    due: u64,
}

impl PacedScan {
    pub fn next(&mut self, shadows: &[Shadow], now: Time, pace: ScanPace) -> ScanStep {
        let micros = now.as_millis() * 1000;
        let (total, period) = (slots_of(shadows), pace.period(shadows).as_micros() as u64);
        // Time that was lost is made up for, but no more than one lap of it.
        self.due = self.due.clamp(micros.saturating_sub(period), micros + period);
        if micros < self.due {
            return ScanStep::NotDue;
        }
        match self.lap.next(shadows) {
            Some((shadow, slots)) => {
                self.due += (period * slots.len() as u64).div_ceil(total);
                ScanStep::Slice((shadow, slots))
            }
            None => {
                self.lap = Lap::default();
                if total == 0 {
                    self.due = micros + period;
                }
                ScanStep::Finished
            }
        }
    }
}
