//! One stretch of load, and what came of it.

use serde::{Deserialize, Serialize};
use sidelane_packets::{CheckCounts, Expectation, Stage, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// Each flow once; then the step ends.
    Once,
    /// Flows drawn at random.
    Scrambled,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    /// About one frame in 2,000, which costs no speed.
    Sample,
    All,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    pub traffic: Traffic,
    pub mode: Expectation,
    pub stage: Stage,
    pub order: Order,
    /// The number of the first flow.
    pub first: u32,
    pub flows: u32,
    /// The longest that the step may take.
    pub seconds: f64,
    /// Sends at this rate whatever comes back. Without it, sends as fast as frames come back.
    pub mpps: Option<f64>,
    /// The most frames in flight without a rate. With one, a whole ring may be.
    pub window: u16,
    pub check: Check,
}

impl Default for Step {
    fn default() -> Self {
        Self {
            traffic: Traffic::default(),
            mode: Expectation::Dsr,
            stage: Stage::Established,
            order: Order::Scrambled,
            first: 0,
            flows: 1,
            seconds: 60.0,
            mpps: None,
            window: 512,
            check: Check::Sample,
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub seconds: f64,
    /// Millions of frames a second that came back.
    pub mpps: f64,
    /// The share of the time spent waiting for the subject. Near 0, the generator is the limit.
    pub idle: f64,
    pub sent: u64,
    pub received: u64,
    /// Sent and never returned. Unless all frames are checked, the subject's own ARP and
    /// neighbour discovery count as returned.
    pub lost: i64,
    /// With a rate: due while the subject's ring was full. A NIC would have dropped them.
    pub missed: u64,
    /// With a rate, and only if nothing was lost: frames are matched by their order.
    pub latency: Option<Latency>,
    /// Whether the subject hung up.
    pub disconnected: bool,
    #[serde(flatten)]
    pub findings: CheckCounts,
}

/// From writing a frame to seeing it back.
#[derive(Debug, Serialize)]
pub struct Latency {
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
}
