//! One connection to a peer. Records may go both ways on it, each way once they were asked for.

use std::collections::VecDeque;
use std::time::Duration;

use sidelane_api::messages::PeerRow;

use super::SyncFault;
use super::batch::RecordFrame;
use super::digest::digests;
use super::message::{Decoder, SyncMessage, TableSummary};
use super::repair::Repair;
use super::scan::Lap;
use crate::Time;

const HEARTBEAT: Duration = Duration::from_millis(500);
const PROMPT: Duration = Duration::from_millis(200);
const SILENCE: Duration = Duration::from_secs(5);
/// A peer that is this far behind does better to start again.
const LONGEST_LAG: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct OutgoingSnapshot {
    pub lap: Lap,
    /// Records were left out after the lap had begun.
    pub again: bool,
    /// The peer is known to need it, and is told of its end. A repair is only a precaution.
    pub is_owed: bool,
}

/// Each has its own room in the queue, so that neither can starve the other.
#[derive(Clone, Copy)]
pub enum SendLane {
    News,
    Snapshot,
}

#[derive(Default)]
pub struct PeerSession {
    pub decoder: Decoder,
    /// The peer's id, once it has said hello.
    pub peer: Option<u64>,
    pub summary: Option<TableSummary>,
    pub heard: Time,
    /// The peer has asked for our records on this connection.
    pub is_subscribed: bool,
    /// And we for its own.
    pub is_source: bool,
    /// While its snapshot is awaited, the heartbeat that went before our request.
    loading: Option<u64>,
    /// The one that is being sent.
    pub snapshot: Option<OutgoingSnapshot>,
    pub repair: Repair,
    queue: VecDeque<(SendLane, Vec<u8>)>,
    /// By lane.
    queued_bytes: [usize; 2],
    /// Of the last heartbeat that was sent.
    serial: u64,
    beat: Option<Time>,
    /// When the heartbeats that are not yet acknowledged were sent.
    unacknowledged: VecDeque<Time>,
    round_trip: Option<Duration>,
    pub sent: u64,
    pub received: u64,
    gaps: u64,
}

impl PeerSession {
    pub fn new(now: Time) -> Self {
        Self { heard: now, ..Self::default() }
    }

    pub fn say(&mut self, message: &SyncMessage) {
        self.push(SendLane::News, message.frame());
    }

    fn push(&mut self, lane: SendLane, frame: Vec<u8>) {
        self.queued_bytes[lane as usize] += frame.len();
        self.queue.push_back((lane, frame));
    }

    pub fn pop(&mut self) -> Option<Vec<u8>> {
        let (lane, frame) = self.queue.pop_front()?;
        self.queued_bytes[lane as usize] -= frame.len();
        Some(frame)
    }

    pub fn has_output(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn queued(&self, lane: SendLane) -> usize {
        self.queued_bytes[lane as usize]
    }

    pub fn send(&mut self, lane: SendLane, frame: &RecordFrame) {
        self.sent += frame.records as u64;
        self.push(lane, frame.bytes.clone());
    }

    /// Queues news if there is room. What a slow peer misses is made up for by a snapshot.
    pub fn offer(&mut self, frame: &RecordFrame, room: usize) {
        if self.queued(SendLane::News) < room {
            self.send(SendLane::News, frame);
        } else {
            self.gaps += u64::from(!self.snapshot.as_ref().is_some_and(|each| each.again));
            self.start_snapshot();
        }
    }

    pub fn start_snapshot(&mut self) {
        let snapshot = self.snapshot.take().filter(|snapshot| snapshot.is_owed);
        let again = snapshot.is_some();
        self.snapshot =
            Some(OutgoingSnapshot { again, is_owed: true, ..snapshot.unwrap_or_default() });
    }

    pub fn owes_snapshot(&self) -> bool {
        self.snapshot.as_ref().is_some_and(|snapshot| snapshot.is_owed)
    }

    /// Asks for a snapshot, and for all changes from now on.
    pub fn subscribe(&mut self, summary: &TableSummary, now: Time) {
        (self.is_source, self.loading) = (true, Some(self.beat(summary, now)));
        self.say(&SyncMessage::Want);
    }

    /// The end of an earlier snapshot comes before the answer to the heartbeat, and doesn't count.
    pub fn note_loaded(&mut self) {
        self.loading = self.loading.filter(|&serial| self.acknowledged() < serial);
    }

    pub fn is_loading(&self) -> bool {
        self.loading.is_some()
    }

    pub fn has_loaded(&self) -> bool {
        self.is_source && !self.is_loading()
    }

    pub fn is_beat_due(&self, now: Time) -> bool {
        self.peer.is_some() && self.beat.is_none_or(|then| now.since(then) >= HEARTBEAT)
    }

    /// Returns the heartbeat's serial number.
    pub fn beat(&mut self, summary: &TableSummary, now: Time) -> u64 {
        (self.serial, self.beat) = (self.serial + 1, Some(now));
        self.unacknowledged.push_back(now);
        self.say(&SyncMessage::Heartbeat { serial: self.serial, summary: summary.clone() });
        self.serial
    }

    pub fn acknowledged(&self) -> u64 {
        self.serial - self.unacknowledged.len() as u64
    }

    pub fn acknowledge(&mut self, serial: u64, now: Time) -> Result<(), SyncFault> {
        let is_next = serial == self.acknowledged() + 1;
        let sent = self.unacknowledged.pop_front().filter(|_| is_next).ok_or(SyncFault::Garbled)?;
        self.round_trip = Some(now.since(sent));
        Ok(())
    }

    /// Whether a heartbeat has gone unanswered for longer than a packet should wait.
    pub fn is_late(&self, now: Time) -> bool {
        self.unacknowledged.front().is_some_and(|&sent| now.since(sent) >= PROMPT)
    }

    fn lag(&self, now: Time) -> Option<Duration> {
        self.round_trip.max(self.unacknowledged.front().map(|&sent| now.since(sent)))
    }

    pub fn check(&self, now: Time) -> Result<(), SyncFault> {
        if now.since(self.heard) > SILENCE {
            Err(SyncFault::Silent)
        } else if self.lag(now) > Some(LONGEST_LAG) {
            Err(SyncFault::Slow)
        } else {
            Ok(())
        }
    }

    /// Adds this connection's part to its peer's row.
    pub fn report(&self, row: &mut PeerRow, now: Time) {
        (row.sent, row.received) = (row.sent + self.sent, row.received + self.received);
        row.gaps += self.gaps;
        if self.is_subscribed || row.lag_seconds.is_none() {
            row.lag_seconds = self.lag(now).map(|lag| lag.as_millis() as f64 / 1000.0);
        }
        if self.is_source || row.digests.is_none() {
            row.digests = self.summary.as_ref().map(digests);
        }
    }
}
