//! How packets move an entry from state to state.
//!
//! TCP follows RFC 7857 and RFC 5382, UDP RFC 4787, and SCTP RFC 9260. No sequence numbers are
//! kept, so no single packet is trusted to end a connection: whatever follows it brings it back.

use sidelane_api::config::Protocol;

use super::lifetime::{Lifetime, REFRESH, TRANSITORY};
use crate::table::Meta;
use crate::table::State::{self, *};
use crate::wire::transport::Signal;

/// After this much silence, a SYN or INIT on a running connection is taken for a new one.
const SILENT_SECONDS: u32 = 15;
/// And after this much, if one has come before it with nothing in between.
const RETRY_SECONDS: u32 = 2;
/// A handshake has this long before its SYN or INIT, sent again, may go elsewhere.
const HANDSHAKE_SECONDS: u32 = 3;
/// What was under way when a connection closed has arrived after this long, even if it was sent again.
const STRAGGLER_SECONDS: u32 = 10;
/// By this much an association's paths may differ in their delays.
const SKEW_SECONDS: u32 = 2;
/// An adopted connection is confirmed at this refresh of its stamp, after some 20 s of traffic. The
/// stamp counts them in its remainder, as an entry has no other bits to spare.
const LAPS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

impl Signal {
    /// The state of a flow whose first packet this is.
    #[inline(always)]
    pub fn first_state(self, sees_answers: bool) -> State {
        match self {
            Self::Open if !sees_answers => Opening,
            Self::Datagram | Self::Open | Self::Progress => New,
            Self::Finish | Self::Reset | Self::Close => Closed,
        }
    }

    pub fn closes(self) -> bool {
        matches!(self, Self::Finish | Self::Reset | Self::Close)
    }
}

impl State {
    /// Whether nothing shows that it has two ends.
    #[inline(always)]
    pub fn is_unproven(self) -> bool {
        matches!(self, New | Opening)
    }

    /// Whether its ordinary packets change nothing, and so need no look at their entry's state.
    #[inline(always)]
    pub fn is_running(self) -> bool {
        matches!(self, Confirmed | Adopted)
    }

    /// Whether either end has begun to close it.
    #[inline(always)]
    pub fn is_closing(self) -> bool {
        !self.is_unproven() && !self.is_running()
    }

    #[inline(always)]
    pub fn has_ended(self) -> bool {
        matches!(self, Closed | Reset)
    }

    /// Whether it is past its handshake, and may have more to say.
    #[inline(always)]
    pub fn is_open(self) -> bool {
        !self.is_unproven() && !self.has_ended()
    }

    /// Of two states of an open connection, the one that has seen more of it.
    pub fn further(self, other: Self) -> Self {
        let rank = |state| [New, Opening, Adopted, Confirmed].iter().position(|&it| it == state);
        if rank(other) > rank(self) { other } else { self }
    }
}

impl Lifetime {
    /// Whether an entry in this state counts as one of its service's flows.
    pub fn is_counted(self, state: State) -> bool {
        !state.is_closing() || self.sees_answers && !state.has_ended()
    }

    /// What users are told of a state.
    pub fn name_of(self, state: State) -> &'static str {
        match state {
            New | Opening => "new",
            Confirmed | Adopted => "confirmed",
            // Where the backend's FIN isn't seen, this is how nearly every connection ends.
            ClientFinished | ServerFinished if self.sees_answers => "half-closed",
            _ => "closed",
        }
    }

    /// The entry after one more packet from that side.
    #[inline(always)]
    pub fn advance(self, meta: Meta, from: Side, signal: Signal, second: u64) -> Meta {
        let (before, age) = (meta.state(), meta.age(second));
        let state = self.next(before, age, from, signal);
        let stamped = |state, second| Meta::new(meta.owner(), meta.backend(), state, second);
        match state {
            Adopted if before != Adopted => self.adopted(meta, 0, second),
            _ if state != before => stamped(state, second),
            _ if signal == Signal::Open => self.after_repeated_opening(meta, from, second),
            Confirmed | Adopted if age < self.refresh.into() => meta,
            Adopted => self.adopted(meta, second.wrapping_sub(age.into()) % LAPS + 1, second),
            // Its age has to grow, for traffic that goes on to be told from stragglers.
            Closed if signal == Signal::Progress => meta,
            _ if age == 0 => meta,
            _ => stamped(state, second),
        }
    }

    #[inline(always)]
    fn next(self, state: State, age: u32, from: Side, signal: Signal) -> State {
        use Side::{Client, Server};
        use Signal::{Close, Datagram, Finish, Open, Progress};
        match (state, signal, from) {
            (Confirmed, Progress, _) | (_, Datagram, _) => Confirmed,
            (_, Close, _) => Closed,
            (Closed | New | Adopted, Signal::Reset, _) => Closed,
            (_, Signal::Reset, _) => Reset,

            (Confirmed | Adopted | Opening, Open, _) => state,
            (_, Open, Client) => Open.first_state(self.sees_answers),
            // Anybody can get an answer to a SYN, so it takes the client's reply as well.
            (New, Open | Progress, Server) => Opening,
            (_, Open, Server) | (Opening, Progress, Server) => state,

            (Closed | New, Finish, _) => Closed,
            (ServerFinished, Finish, Client) | (ClientFinished, Finish, Server) => Closed,
            (Adopted, Finish, Client) if self.sees_answers => Closed,
            (_, Finish, Client) => ClientFinished,
            (_, Finish, Server) => ServerFinished,

            (Closed, Progress, _) if age >= STRAGGLER_SECONDS => New,
            (New, Progress, Client) if age > 0 => Adopted,
            // An ABORT has the association's tag, so this may rather have taken a slower path.
            (Reset, Progress, _) if self.protocol == Protocol::Sctp && age < SKEW_SECONDS => {
                Adopted
            }
            (Opening | Reset, Progress, _) | (Adopted, Progress, Server) => Confirmed,
            (_, Progress, _) => state,
        }
    }

    /// An entry whose connection was picked up in mid-stream, after so many refreshes.
    fn adopted(self, meta: Meta, laps: u64, second: u64) -> Meta {
        // With so short a timeout, a flood leaves nothing for long anyway.
        let is_believed =
            laps == LAPS || self.idle <= TRANSITORY || u32::from(self.refresh) < REFRESH;
        let (state, stamp) = match is_believed {
            true => (Confirmed, second),
            false => (Adopted, second.wrapping_sub(second.wrapping_sub(laps) % LAPS)),
        };
        Meta::new(meta.owner(), meta.backend(), state, stamp)
    }

    /// A SYN or INIT doesn't count as a sign of life, or a client that keeps trying from one port
    /// would never get another backend.
    fn after_repeated_opening(self, meta: Meta, from: Side, second: u64) -> Meta {
        let (state, age) = (meta.state(), meta.age(second));
        let aged = |age: u32| meta.restamped(state, second.wrapping_sub(age.into()));
        match from {
            Side::Client if state.is_unproven() && may_reopen(meta, second) => aged(0),
            // The connection's next packet makes it young again. If a SYN comes first, it is over.
            Side::Client if state.is_running() && self.idle >= 4 * SILENT_SECONDS => {
                aged(age.max(SILENT_SECONDS - RETRY_SECONDS))
            }
            _ => meta,
        }
    }
}

/// Whether a SYN or INIT on this entry can be taken for a new connection.
pub fn may_reopen(meta: Meta, second: u64) -> bool {
    match meta.state() {
        New => meta.age(second) > 0,
        Opening => meta.age(second) >= HANDSHAKE_SECONDS,
        Confirmed | Adopted => meta.age(second) >= SILENT_SECONDS,
        _ => true,
    }
}
