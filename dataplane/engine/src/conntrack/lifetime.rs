//! How long entries live.

use sidelane_api::config::{Locality, LocalityPolicy, Protocol, Service, Span};

use super::Tracking;
use crate::table::{Meta, State};

/// The most that `idle_timeout` may be, and what the stamp may lag.
pub const LONGEST_TIMEOUT: u32 = 5 * 24 * 60 * 60 + REFRESH;
/// Of a connection that is neither known to be open nor to be over (RFC 5382, REQ-5).
pub(super) const TRANSITORY: u32 = 4 * 60;
/// An SCTP end retransmits at least this often (RFC 9260, RTO.Max).
const SCTP_RETRANSMISSION: u32 = 60;
pub(super) const REFRESH: u32 = 8;

/// A timeout in the unit of entries' stamps, rounded up.
pub fn whole_seconds(timeout: Span) -> u32 {
    timeout.0.as_secs_f64().ceil() as u32
}

/// A service's timeouts for one protocol, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    pub(super) idle: u32,
    pub(super) protocol: Protocol,
    /// A confirmed entry is stamped only this often, which spares most hits a write.
    pub refresh: u8,
    /// Whether a flow has to be answered to be believed: TCP and UDP under NAT, and egress.
    pub sees_answers: bool,
}

impl Lifetime {
    /// No entry that is this old is taken by the burst path without a look at its state.
    pub const STALE: u32 = REFRESH;

    pub fn new(service: &Service, protocol: Protocol, tracking: Tracking) -> Self {
        let default = if protocol == Protocol::Udp { 5 * 60 } else { 6 * 60 * 60 };
        let idle = service.idle_timeout.map_or(default, whole_seconds);
        // A flow can come home only when its entry is stamped.
        let moves_flows = |rule: &Locality| rule.rehome || rule.policy == LocalityPolicy::Require;
        let may_move = protocol == Protocol::Udp && service.locality.iter().any(moves_flows);
        let refresh = if may_move { 1 } else { (idle / 32).clamp(1, REFRESH) as u8 };
        Self { idle, protocol, refresh, sees_answers: tracking.sees_answers() }
    }

    #[inline(always)]
    pub fn timeout(self, state: State) -> u32 {
        use State::*;
        match (self.protocol, state) {
            (_, Confirmed) | (Protocol::Udp, _) => self.idle,
            // One FIN ends only one direction (RFC 7857). A SHUTDOWN ends both before long.
            (Protocol::Tcp, ClientFinished | ServerFinished) => self.idle,
            (Protocol::Sctp, Opening | Reset | Closed) => self.idle.min(SCTP_RETRANSMISSION),
            _ => self.idle.min(TRANSITORY),
        }
    }

    #[inline(always)]
    pub fn has_expired(self, meta: Meta, second: u64) -> bool {
        // The last packet may have come this much later than the stamp says.
        let unstamped = if meta.state().is_running() { self.refresh.into() } else { 1 };
        meta.age(second) >= self.timeout(meta.state()) + unstamped
    }
}
