//! Connection tracking: the kinds of record, the states of TCP, UDP and SCTP, and how services share
//! the tables' room.

mod frontend;
mod keys;
mod kinds;
mod lifetime;
mod occupancy;
mod record;
mod states;
mod tables;

pub use frontend::{Frontend, NetworkId, Tracking};
pub use keys::{AnyTagged, FlowSource, FullKey, Tagged};
pub use kinds::{
    Association, AssociationClaim, Body, FRAGMENT_SECONDS, RecordKind, Records, egress_source_key,
    leg_key, reply_key, tag_key,
};
pub use lifetime::{LONGEST_TIMEOUT, Lifetime, whole_seconds};
pub use occupancy::{Changes, Occupancy, Sharers, Usage};
pub use record::{BelongsTo, EntryContext, Expiry, Feature, RawEntry, Shown, Syncing};
pub use states::{Side, may_reopen};

pub use crate::wire::transport::Signal;
