//! The replicas' common clock, which orders their decisions.
//!
//! It starts at the time of day and jumps ahead to any later time that a peer mentions. A decision
//! is therefore later than all that its replica had heard of, however wrong the machines' clocks.

use crate::Time;

/// Versions are milliseconds since 1970, and have this many bits.
pub const BITS: u32 = 42;
const LAST_VERSION: u64 = (1 << BITS) - 1;
/// The year 2100, which leaves a wrong clock years to count on.
const LATEST: u64 = (1 << BITS) - (1 << 38);

#[derive(Default)]
pub struct VersionClock {
    /// A reading, and the caller's time at it.
    reading: u64,
    at: Time,
}

impl VersionClock {
    pub fn new(unix_millis: u64, now: Time) -> Self {
        Self { reading: unix_millis.min(LATEST), at: now }
    }

    pub fn read(&self, now: Time) -> u64 {
        self.reading + now.millis_since(self.at)
    }

    pub fn witness(&mut self, version: u64, now: Time) {
        if version.min(LATEST) >= self.read(now) {
            *self = Self::new(version.saturating_add(1), now);
        }
    }

    /// The version after `previous`, for what a packet did `age` seconds ago.
    pub fn after(&self, previous: u64, age: u32, now: Time) -> u64 {
        // An age of a second or two may be rounding alone.
        let ago = if age > 2 { u64::from(age) * 1000 } else { 0 };
        self.read(now).saturating_sub(ago).max(previous + 1).min(LAST_VERSION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_to_a_peers_last_version_is_one_that_peers_can_read() {
        let now = Time::default();
        assert_eq!(VersionClock::new(0, now).after(LAST_VERSION, 0, now) >> BITS, 0);
    }
}
