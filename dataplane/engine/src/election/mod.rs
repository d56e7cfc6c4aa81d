//! Which replica attracts which address: heartbeats and an election on each network, and what BGP
//! is to announce. Like the rest of the engine, it is given its frames and its time.

mod attendance;
mod claimant;
mod contest;
mod heartbeat;
mod offers;
mod pager;
mod relay;
mod roster;
mod rows;

pub use claimant::{Claimant, Effect, Fitness, Identity, LACKS_FLOWS, NatSources, Speaker};
pub use contest::{Action, Condition, Election, Offer, Purpose, REFRESH, Tenure};
pub use heartbeat::{Heartbeat, Key, Sender};
pub use relay::Resets;

pub use crate::peers::LONGEST_FRAME;
