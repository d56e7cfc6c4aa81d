//! A condition that we set on a Service, a ServiceNetwork, a ServiceExport or a ServiceImport.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, Time};
use k8s_openapi::jiff::Timestamp;

/// Its times and its generation are added as it is written.
pub struct Condition {
    pub kind: &'static str,
    holds: bool,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(kind: &'static str, holds: bool, reason: &str, message: impl Into<String>) -> Self {
        Self { kind, holds, reason: reason.into(), message: message.into() }
    }

    /// As it is written over `old`. While it holds as before, its time stays.
    pub fn over(
        &self,
        old: &[meta::Condition],
        generation: Option<i64>,
        now: Timestamp,
    ) -> meta::Condition {
        let same = old.iter().find(|it| it.type_ == self.kind && it.status == self.status());
        meta::Condition {
            type_: self.kind.into(),
            status: self.status().into(),
            reason: self.reason.clone(),
            message: self.message.clone(),
            observed_generation: generation,
            last_transition_time: same.map_or(Time(now), |it| it.last_transition_time.clone()),
        }
    }

    pub fn status(&self) -> &'static str {
        if self.holds { "True" } else { "False" }
    }
}
