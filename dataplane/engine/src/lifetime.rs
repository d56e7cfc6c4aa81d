//! How long entries live, and how packets move them from state to state.

use sidelane_api::config::{Locality, LocalityPolicy, Protocol, Service, Span};

use crate::table::{Meta, State};

/// What a packet says about its flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Nothing: a UDP datagram from the client.
    Datagram,
    /// SYN or INIT.
    Open,
    /// The flow has two ends: the packet comes after a handshake, or is a reply.
    Progress,
    /// FIN, RST, ABORT or SHUTDOWN.
    Close,
}

impl Signal {
    /// The state of a flow whose first packet this is.
    #[inline(always)]
    pub fn first_state(self) -> State {
        if self == Self::Close { State::Closed } else { State::New }
    }
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::New => "new",
            Self::Established => "established",
            Self::Confirmed => "confirmed",
        }
    }
}

/// After this much silence a SYN or INIT is taken for a new connection.
const SILENT_SECONDS: u32 = 15;
/// An entry that was seen in this second or the last never gives way, so that a flow can be
/// confirmed even in a flood.
const PROTECTED_SECONDS: u32 = 2;

/// A timeout in the unit of entries' stamps, rounded up.
pub fn whole_seconds(timeout: Span) -> u32 {
    timeout.0.as_secs_f64().ceil() as u32
}

/// A service's timeouts for one protocol, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// For flows that are new or closed.
    short: u32,
    idle: u32,
    /// A confirmed entry is stamped only this often, which spares most hits a write.
    pub refresh: u8,
}

impl Lifetime {
    pub fn new(service: &Service, protocol: Protocol) -> Self {
        let default = if protocol == Protocol::Udp { 5 * 60 } else { 6 * 60 * 60 };
        let idle = service.idle_timeout.map_or(default, whole_seconds);
        // A flow can come home only when its entry is stamped.
        let moves_flows = |rule: &Locality| rule.rehome || rule.policy == LocalityPolicy::Require;
        let may_move = protocol == Protocol::Udp && service.locality.iter().any(moves_flows);
        let refresh = if may_move { 1 } else { (idle / 32).clamp(1, 8) as u8 };
        Self { short: idle.min(60), idle, refresh }
    }

    #[inline(always)]
    pub fn timeout(self, state: State) -> u32 {
        if state < State::Established { self.short } else { self.idle }
    }

    #[inline(always)]
    pub fn has_expired(self, meta: Meta, second: u64) -> bool {
        let timeout = self.timeout(meta.state());
        // The last packet may have come this much later than the stamp says.
        let unstamped = if meta.state() == State::Confirmed { self.refresh.into() } else { 1 };
        meta.age(second) >= timeout + unstamped
    }

    /// Whether the entry gives way to a new flow when there is no other room.
    pub fn is_expendable(self, meta: Meta, second: u64) -> bool {
        let silence = match meta.state() {
            State::Closed | State::New => PROTECTED_SECONDS,
            State::Established => self.short.max(PROTECTED_SECONDS),
            State::Confirmed => (self.idle / 2).max(self.short) + u32::from(self.refresh),
        };
        meta.age(second) >= silence
    }

    /// The entry after one more packet.
    #[inline(always)]
    pub fn advance(self, meta: Meta, signal: Signal, second: u64) -> Meta {
        let age = meta.age(second);
        let state = match (meta.state(), signal) {
            (_, Signal::Close) => State::Closed,
            (State::Closed | State::New, Signal::Open) => State::New,
            (State::Closed, _) => State::Closed,
            (_, _) if age > 0 => State::Confirmed,
            (State::New, Signal::Progress) => State::Established,
            (state, _) => state,
        };
        let fresh = age < if state == State::Confirmed { self.refresh.into() } else { 1 };
        if state == meta.state() && fresh {
            meta
        } else {
            Meta::new(meta.owner(), meta.backend(), state, second)
        }
    }
}

/// Whether a SYN or INIT on this entry can be taken for a new connection.
pub fn may_reopen(meta: Meta, second: u64) -> bool {
    meta.state() == State::Closed || meta.age(second) >= SILENT_SECONDS
}
