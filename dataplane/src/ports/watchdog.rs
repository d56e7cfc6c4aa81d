//! Notices a VF that was reset without a word: it reports a link, and passes nothing.
//!
//! An idle VF looks the same, so a quiet one is given a frame to send. A live one counts it.

/// Frames in a row that the device may leave uncounted, since some count with a delay.
const PATIENCE: u32 = 4;

#[derive(Debug, PartialEq)]
pub enum WatchdogAdvice {
    Rest,
    Probe,
    Restart,
}

#[derive(Default)]
pub struct Watchdog {
    packets: u64,
    unanswered: u32,
    is_doubtful: bool,
}

impl Watchdog {
    /// Takes the device's own count of the packets that it has received and sent.
    pub fn check(&mut self, packets: u64) -> WatchdogAdvice {
        if std::mem::replace(&mut self.packets, packets) != packets {
            (self.unanswered, self.is_doubtful) = (0, false);
            return WatchdogAdvice::Rest;
        }
        self.unanswered += 1;
        if self.unanswered > PATIENCE { WatchdogAdvice::Restart } else { WatchdogAdvice::Probe }
    }

    /// After a restart, which succeeds even while the PF is down.
    pub fn doubt(&mut self, packets: u64) {
        *self = Self { packets, unanswered: 0, is_doubtful: true };
    }

    /// Whether it has yet to pass a frame since its restart.
    pub fn is_doubtful(&self) -> bool {
        self.is_doubtful
    }
}

#[cfg(test)]
mod tests {
    use super::WatchdogAdvice::*;
    use super::*;

    #[test]
    fn only_a_device_that_ignores_its_probes_is_restarted() {
        let mut watchdog = Watchdog::default();
        let idle = [0, 1, 1, 2, 2, 2, 3].map(|packets| watchdog.check(packets));
        assert_eq!(idle, [Probe, Rest, Probe, Rest, Probe, Probe, Rest]);
        assert_eq!(
            [3; 5].map(|packets| watchdog.check(packets)),
            [Probe, Probe, Probe, Probe, Restart]
        );
        watchdog.doubt(0);
        assert_eq!((watchdog.check(0), watchdog.is_doubtful()), (Probe, true));
        assert_eq!((watchdog.check(1), watchdog.is_doubtful()), (Rest, false));
    }
}
