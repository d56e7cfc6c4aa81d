//! What operators ask of a running balancer: reports, `explain` and `flush`.

mod connections;
mod explain;
mod fill;
mod flush;
mod frames;
mod query;
mod report;

pub use connections::Cursor;
pub use flush::Flush;
