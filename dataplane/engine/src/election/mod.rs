//! Which replica attracts which address: heartbeats and an election on each network, and what BGP
//! is to announce. Like the rest of the engine, it is given its frames and its time.

mod absence;
mod bgp_relay;
mod candidate;
mod heartbeat;
mod liveness;
mod offers;
mod report;
mod rules;
mod schedule;

pub use bgp_relay::Resets;
pub use candidate::{Candidate, Effect, Fitness, Identity, LACKS_FLOWS, NatSources, Speaker};
pub use heartbeat::{Heartbeat, HeartbeatKey, HeartbeatSender};
pub use rules::{Action, AddressOffer, Election, Eligibility, Purpose, REFRESH, Tenure};

pub use crate::peers::LONGEST_FRAME;
