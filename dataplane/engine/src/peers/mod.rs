//! What workers share with flow sync and the election, which run on threads of their own.

mod exchange;
mod routing;
mod send_queue;
mod sync_state;

pub use exchange::{Diverted, Exchange, LONGEST_FRAME};
pub use routing::is_routing;
pub use send_queue::SendQueue;
pub use sync_state::{ELECTION_BITS, PAUSE, Progress, ReloadRequest, Rivals, SyncState};
