//! Time as the caller supplies it.

use std::ops::Add;
use std::time::Duration;

/// A point on a monotonic clock of any origin, to the millisecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

impl Time {
    #[inline]
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis)
    }

    #[inline]
    pub const fn from_duration(since_origin: Duration) -> Self {
        Self(since_origin.as_millis() as u64)
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    #[inline]
    pub(crate) fn second(self) -> u64 {
        self.0 / 1000
    }

    /// Zero if `earlier` is in fact later, as another thread's time may be.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.millis_since(earlier))
    }

    pub(crate) fn millis_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64))
    }
}
