//! What outlasts the process: the journal of configurations, and the tables that are kept in files.

mod journal;
mod recovery;
mod saved;

pub use journal::{Journal, StateStore};
pub use recovery::{NeededTable, needed_tables};
pub use saved::Saved;
