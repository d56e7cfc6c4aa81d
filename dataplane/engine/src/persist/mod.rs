//! What outlasts the process: the journal of configurations, and the tables that are kept in files.

mod journal;
pub mod saved;
mod store;

pub use saved::Saved;
pub use store::{NeededTable, Store};
