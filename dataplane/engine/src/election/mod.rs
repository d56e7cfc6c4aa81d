//! Which replica attracts which address: heartbeats and an election on each network, and what BGP
//! is to announce. Like the rest of the engine, it is given its frames and its time.

mod absence;
mod arms;
mod bgp_handshake;
mod bgp_relay;
mod candidate;
mod heartbeat;
mod interface;
mod liveness;
mod membership;
mod offers;
mod report;
mod rules;
mod schedule;
mod seat;
mod ties;

pub use bgp_handshake::{HandshakeSegment, HandshakeStep};
pub use bgp_relay::Resets;
pub use candidate::Candidate;
pub use heartbeat::{Heartbeat, HeartbeatKey, HeartbeatSender};
pub use interface::{Effect, Fitness, Identity, NatSources, Speaker};
pub use membership::LACKS_FLOWS;
pub use rules::{Action, Election, Eligibility, REFRESH};
pub use seat::{AddressOffer, Purpose, Tenure};

pub use crate::peers::LONGEST_FRAME;
