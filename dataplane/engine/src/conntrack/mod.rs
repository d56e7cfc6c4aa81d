//! Connection tracking: the states of TCP, UDP and SCTP, and how services share the tables' room.

mod frontend;
mod lifetime;
mod occupancy;
mod records;
mod states;

pub use frontend::{Frontend, NetworkId, Tracking};
pub use lifetime::{LONGEST_TIMEOUT, Lifetime, whole_seconds};
pub use occupancy::{Changes, Occupancy, Sharers, Usage};
pub use records::{AnyTagged, Association, Claim, FullKey, RecordKind, Records, Tagged, reply_key};
pub use states::{Side, may_reopen};

pub use crate::wire::transport::Signal;
