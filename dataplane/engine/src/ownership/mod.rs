//! Which replica attracts which address: heartbeats and an election on each network, and what BGP
//! is to announce. Like the rest of the engine, it is given its frames and its time.

mod attendance;
mod claimant;
mod election;
mod exchange;
mod heartbeat;
mod offers;
mod pager;
mod relay;
mod roster;
mod rows;

pub use claimant::{Claimant, Effect, Fitness, Identity, LACKS_FLOWS, NatSources, Speaker};
pub use election::{Action, Condition, Election, Offer, Purpose, REFRESH, Tenure};
pub use exchange::LONGEST_FRAME;
pub(crate) use exchange::{Diverted, Exchange};
pub use heartbeat::{Heartbeat, Key, Sender};
pub use relay::Resets;
pub(crate) use relay::is_routing;
