//! Tells workers when the peers have an egress flow's record. Its first packet waits for that, so
//! that no answer can reach a replica that doesn't know the flow.

use std::collections::BTreeMap;

use super::SessionId;
use super::message::TableSummary;
use super::session::PeerSession;
use crate::Time;
use crate::peers::SendQueue;

/// One round of heartbeats at a time, which stands for all requests before it.
#[derive(Default)]
pub struct Receipts {
    /// The latest of those requests, and the heartbeat on each connection.
    round: Option<(u64, Vec<(SessionId, u64)>)>,
}

impl Receipts {
    /// The records that were pointed out up to this request must be queued already.
    pub fn ask(
        &mut self,
        request: u64,
        sessions: &mut BTreeMap<SessionId, PeerSession>,
        summary: &TableSummary,
        now: Time,
    ) {
        self.round.get_or_insert_with(|| {
            let prompt = sessions.iter_mut().filter(|(_, it)| it.is_subscribed && !it.is_late(now));
            (request, prompt.map(|(&id, session)| (id, session.beat(summary, now))).collect())
        });
    }

    /// A peer that is late, as one that has just crashed is, holds no flow up.
    pub fn collect(
        &mut self,
        sessions: &BTreeMap<SessionId, PeerSession>,
        queue: &SendQueue,
        now: Time,
    ) {
        let is_over = |(id, serial): &(SessionId, u64)| {
            sessions.get(id).is_none_or(|it| it.acknowledged() >= *serial || it.is_late(now))
        };
        if let Some((request, _)) = self.round.take_if(|(_, beats)| beats.iter().all(is_over)) {
            queue.give_receipts(request);
        }
    }
}
