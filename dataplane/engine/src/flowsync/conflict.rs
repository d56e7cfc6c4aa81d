//! What a replica does when a peer's record differs from its own entry.
//!
//! The later version wins, which is the same everywhere. Where a replica knows better it doesn't
//! just keep its entry: it tells it again as a still later version.

use std::cmp::Ordering::{Equal, Greater, Less};

use super::message::SyncRecord;
use super::shadow::PeerView;
use crate::conntrack::{Association, Body, FlowSource};
use crate::table::State;

/// A busy flow's entry is stamped at least this often.
const BUSY_SECONDS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    /// Both say the same, if not of the same packet.
    Agree,
    /// The peer's record replaces the entry.
    Take,
    /// The entry stays, and peers have been told of it already.
    Keep,
    /// The entry stays, and is told as a later version than the peer's.
    Insist,
    /// Two SCTP associations have one tag.
    Contest,
}

/// Each record comes with the name of its backend.
pub fn rule(own: (&SyncRecord, &str), view: PeerView, other: (&SyncRecord, &str)) -> Ruling {
    let ((own, own_backend), (other, other_backend)) = (own, other);
    let [own_is_open, other_is_open] = [own, other].map(|record| !record.state.is_closing());
    if (own.body, own_backend, own_is_open) == (other.body, other_backend, other_is_open) {
        return Ruling::Agree;
    }
    if own_is_open && other_is_open {
        if knows_more(&own.body, &other.body) {
            return Ruling::Insist;
        } else if knows_more(&other.body, &own.body) {
            return Ruling::Take;
        } else if let (Body::Tag { tags: a, contested: false, .. }, Body::Tag { tags: b, .. }) =
            (own.body, other.body)
            && a.id != b.id
        {
            return Ruling::Contest;
        }
    }
    // A stray packet that a peer placed by hash must not move a flow that is running here.
    if own_backend != other_backend || nat_source(&own.body) != nat_source(&other.body) {
        match activity(own).cmp(&activity(other)) {
            Greater if view.is_used => return Ruling::Insist,
            Less if !view.is_told => return Ruling::Take,
            _ => {}
        }
    }
    let own = (own.version, own_is_open, own_backend, own.body);
    match own.cmp(&(other.version, other_is_open, other_backend, other.body)) {
        Less => Ruling::Take,
        Equal | Greater if view.is_told => Ruling::Keep,
        Equal | Greater => Ruling::Insist,
    }
}

/// The state of a flow on which two records agree.
pub fn merged_state(own: &SyncRecord, other: &SyncRecord) -> State {
    use State::{ClientFinished, Closed, ServerFinished};
    match (own.state, other.state) {
        // Each direction has gone through another replica.
        (ClientFinished, ServerFinished) | (ServerFinished, ClientFinished) => Closed,
        (state, later) if state.is_closing() && other.version > own.version => later,
        (state, other) => state.further(other),
    }
}

/// What settles a [`Ruling::Contest`].
pub fn contested(mut record: SyncRecord) -> SyncRecord {
    if let Body::Tag { contested, .. } = &mut record.body {
        *contested = true;
    }
    record
}

fn nat_source(body: &Body) -> Option<&FlowSource> {
    if let Body::Nat { source, .. } | Body::Leg { source, .. } = body { Some(source) } else { None }
}

/// How much a flow stands to lose if it is moved, from least to most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Closed,
    Idle,
    Starting,
    Running,
}

fn activity(record: &SyncRecord) -> Activity {
    match record.state {
        state if state.has_ended() => Activity::Closed,
        _ if record.age > BUSY_SECONDS => Activity::Idle,
        State::Confirmed | State::Adopted => Activity::Running,
        _ => Activity::Starting,
    }
}

/// Whether both are of one SCTP association, of which `a` has seen more.
fn knows_more(a: &Body, b: &Body) -> bool {
    let has_more_tags = |a: &Association, b: &Association| {
        let has_seen_cookie = (a.id, a.client_tag) == (b.id, b.client_tag) && b.server_tag == 0;
        let has_seen_init = a.server_tag == b.server_tag && a.client_tag != 0 && b.client_tag == 0;
        a.server_tag != 0 && (has_seen_cookie || has_seen_init)
    };
    match (a, b) {
        (Body::Tag { contested: a, .. }, Body::Tag { contested: b, .. }) if a != b => *a,
        (Body::Tag { tags: a, .. }, Body::Tag { tags: b, .. })
        | (Body::Path { tags: a, .. }, Body::Path { tags: b, .. }) => has_more_tags(a, b),
        _ => false,
    }
}
