//! Finds contradictions in a configuration that parsed.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One reason to refuse a configuration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    /// Where it is, as in `services[2].ports[0].target_port`.
    pub key: String,
    pub cause: String,
    pub remedy: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", self.key, self.cause, self.remedy)
    }
}
