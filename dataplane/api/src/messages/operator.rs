//! The messages of the shell, `top`, `flush` and `capture`.

use serde::{Deserialize, Serialize};

/// How full one of the connection tables is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableRow {
    pub name: String,
    pub entries: u64,
    /// Whether `entries` comes from a sample.
    pub is_estimate: bool,
    /// The entries that it is sized for. It can hold more, with a growing share of misfits.
    pub capacity: u64,
}

impl TableRow {
    pub fn fill(&self) -> f64 {
        self.entries as f64 / self.capacity as f64
    }
}

/// Counters that are cleared together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CounterSet {
    Ports,
    Xstats,
    Forwarding,
}

impl CounterSet {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ports => "ports",
            Self::Xstats => "xstats",
            Self::Forwarding => "forwarding",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CounterRow {
    /// Absent for a counter of the whole balancer.
    pub port: Option<String>,
    pub name: String,
    pub value: u64,
}

/// `PUT /v1/forwarding`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForwardingSwitch {
    pub running: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switched {
    pub changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flushed {
    pub connections: u64,
}

/// `POST /v1/capture`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CaptureQuery {
    /// As for tcpdump. An empty one takes all.
    pub filter: String,
    pub port: Option<String>,
    /// Only packets that are dropped.
    pub drops: bool,
    /// The bytes to keep of each frame, or 0 for all.
    pub snap_length: usize,
}

/// Networks and services that a balancer was given whole, or that `save` has written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Revision {
    pub digest: String,
    /// The file that had them, if that is known.
    pub file: Option<String>,
}
