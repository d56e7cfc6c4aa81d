//! What the probes of one path have shown.

use sidelane_api::config::HealthCheck;
use sidelane_api::messages::Health;

use crate::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("no answer")]
    Silence,
    #[error("refused")]
    Refusal,
    #[error("the next hop answers no ARP or NDP")]
    Unresolved,
}

/// Probes in a row that all passed, or all failed.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    passed: bool,
    length: u8,
    /// When its first and its last probe were sent.
    pub first: Time,
    last: Time,
}

impl Run {
    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

#[derive(Clone, Debug, Default)]
pub struct History {
    pub health: Health,
    run: Option<Run>,
    pub last_failure: Option<Failure>,
    /// Whether it is failing, and another backend has shown that the fault is this one's.
    pub is_at_fault: bool,
}

impl History {
    pub fn note(&mut self, check: &HealthCheck, sent: Time, outcome: Result<(), Failure>) {
        let passed = outcome.is_ok();
        let fresh = Run { passed, length: 0, first: sent, last: sent };
        let run = self.run.filter(|run| run.passed == passed).unwrap_or(fresh);
        let length = run.length.saturating_add(1);
        self.run = Some(Run { length, last: sent, ..run });
        self.last_failure = outcome.err().or(self.last_failure);
        if passed && (self.health != Health::Failing || length >= check.rise()) {
            (self.health, self.is_at_fault) = (Health::Passing, false);
        } else if !passed && length >= check.fall() {
            self.health = Health::Failing;
        }
    }

    pub fn is_failing(&self) -> bool {
        self.health == Health::Failing
    }

    /// The present run of answers, if the path passes.
    pub fn answers(&self) -> Option<Run> {
        self.run.filter(|run| run.passed && self.health == Health::Passing)
    }

    /// The present run of failures, if the path is failing.
    pub fn failures(&self) -> Option<Run> {
        self.run.filter(|run| !run.passed && self.is_failing())
    }
}
