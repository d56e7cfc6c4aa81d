//! A condition that we set on a Service, a ServiceExport or a ServiceImport.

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

    pub fn status(&self) -> &'static str {
        if self.holds { "True" } else { "False" }
    }
}
