//! What operators ask of a running balancer: reports, `explain` and `flush`.

mod connections;
mod explain;
mod fill;
mod flush;
mod query;
mod report;
mod statistics;

pub use connections::{Cursor, connections};
pub use fill::fill;
pub use flush::{Flush, flush};
pub use query::{explain, flow_of};
pub use statistics::Statistics;

use crate::compile::SnapshotPublisher;
use crate::health::HealthMonitor;
use crate::steer::Context;

/// A look at the parts that reports and explanations draw on.
pub struct Inspector<'a> {
    pub cx: Context<'a>,
    pub publisher: &'a SnapshotPublisher,
    pub health: &'a HealthMonitor,
    pub statistics: &'a Statistics,
    /// Whether neighbours are resolved before a packet needs them.
    pub is_live: bool,
}
