//! What a replica does when a message comes or time passes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::audit::Audit;
use super::batch::BatchWriter;
use super::catch_up::CatchUp;
use super::context::SyncContext;
use super::message::{SyncMessage, VERSION};
use super::receipts::Receipts;
use super::scan::{Lap, PacedScan, ScanPace, ScanStep};
use super::session::{OutgoingSnapshot, PeerSession, SendLane};
use super::{SessionId, SyncFault, SyncSettings};
use crate::Time;
use crate::peers::{Progress, ReloadRequest};

/// Of the search of the tables for changes.
const SEARCH: ScanPace = ScanPace { shortest_lap: Duration::from_millis(500), slots_a_ms: 32_000 };
const HURRIED_SEARCH: ScanPace =
    ScanPace { shortest_lap: Duration::from_millis(50), slots_a_ms: 64_000 };
/// The slices that one tick gives to each kind of work, so that SCTP's records never wait long.
const SLICES: usize = 16;
/// Unconfirmed flows that may be told. A second's worth can be saved up.
const UNCONFIRMED_A_MS: u64 = 50;
const MOST_ALLOWANCE: u64 = 1000 * UNCONFIRMED_A_MS;
/// After its snapshot a peer starts to attract traffic, with flows of any age in it.
const HURRY: Duration = Duration::from_secs(5);
/// A peer may have told only some of us of its last flows, so after its loss we tell each other.
/// That can wait until its traffic has found its new way.
const AFTER_LOSS: Duration = Duration::from_secs(1);

pub enum HandoverStage {
    NotAsked,
    Sending(Lap),
    /// With the heartbeat that followed the last record on each connection.
    Sent(BTreeMap<SessionId, u64>),
}

/// The connections to the peers, and the work that is under way for them.
pub struct SyncProtocol {
    pub settings: SyncSettings,
    pub sessions: BTreeMap<SessionId, PeerSession>,
    pub audit: Audit,
    pub catch_up: CatchUp,
    /// The snapshots that were sent because a peer's digest stayed different.
    pub repairs: u64,
    pub handover: HandoverStage,
    receipts: Receipts,
    scan: PacedScan,
    hurried_until: Time,
    /// When to send every peer a snapshot.
    resend: Option<Time>,
    ticked: Time,
}

impl SyncProtocol {
    pub fn new(settings: SyncSettings, start: ReloadRequest, now: Time) -> Self {
        Self {
            settings,
            sessions: BTreeMap::new(),
            audit: Audit::new(now),
            catch_up: CatchUp::new(start),
            repairs: 0,
            handover: HandoverStage::NotAsked,
            receipts: Receipts::default(),
            scan: PacedScan::default(),
            hurried_until: now,
            resend: None,
            ticked: now,
        }
    }

    pub fn close(&mut self, id: SessionId, now: Time) {
        let Some(session) = self.sessions.remove(&id) else { return };
        self.catch_up.note_closed(&session, now);
        if session.is_source {
            self.resend.get_or_insert(now + AFTER_LOSS);
        }
    }

    pub fn receive(
        &mut self,
        id: SessionId,
        bytes: &[u8],
        sync: &mut SyncContext,
    ) -> Result<(), SyncFault> {
        self.follow_request(sync);
        let (session, now) = (self.sessions.get_mut(&id).ok_or(SyncFault::Silent)?, sync.cx.now);
        session.heard = now;
        session.decoder.push(bytes);
        while let Some(message) = session.decoder.pop()? {
            match (message, session.peer) {
                (SyncMessage::Hello { oldest, newest, replica, clock }, None) => {
                    if replica == self.settings.id {
                        return Err(SyncFault::Itself);
                    } else if !(oldest..=newest).contains(&VERSION) {
                        return Err(SyncFault::Version { oldest, newest });
                    }
                    sync.local.clock.witness(clock, now);
                    session.peer = Some(replica);
                }
                (SyncMessage::Hello { .. }, _) | (_, None) => return Err(SyncFault::Garbled),
                (SyncMessage::Want, _) => {
                    session.is_subscribed = true;
                    session.start_snapshot();
                    (self.hurried_until, sync.local.is_hurried) = (now + HURRY, true);
                }
                (SyncMessage::Records(batch), _) => {
                    session.received += batch.records.len() as u64;
                    sync.import(batch)?;
                }
                (SyncMessage::Loaded, _) => session.note_loaded(),
                (SyncMessage::Heartbeat { serial, summary }, _) => {
                    self.audit.hear(&summary, now);
                    session.summary = Some(summary);
                    session.say(&SyncMessage::Ack { serial });
                }
                (SyncMessage::Ack { serial }, _) => session.acknowledge(serial, now)?,
            }
        }
        self.receipts.collect(&self.sessions, sync.cx.send_queue, now);
        Ok(())
    }

    pub fn broadcast(&mut self, sync: &mut SyncContext) {
        for frame in sync.news.take() {
            let subscribed = self.sessions.values_mut().filter(|session| session.is_subscribed);
            subscribed.for_each(|session| session.offer(&frame, self.settings.queue));
        }
    }

    /// Returns whether more is due already.
    pub fn tick(&mut self, sync: &mut SyncContext) -> bool {
        let now = sync.cx.now;
        let elapsed = now.millis_since(std::mem::replace(&mut self.ticked, now));
        sync.local.allowance =
            (sync.local.allowance + elapsed * UNCONFIRMED_A_MS).min(MOST_ALLOWANCE);
        if sync.sync_state.take_hurry() {
            self.hurried_until = now + HURRY;
        }
        sync.local.is_hurried =
            now < self.hurried_until || !matches!(self.handover, HandoverStage::NotAsked);
        self.follow_request(sync);
        if sync.cx.tables.generation > 0 {
            self.subscribe(std::mem::take(&mut sync.local.needs_snapshot), now);
            let sync_state = &sync.sync_state;
            self.catch_up.judge(&self.sessions, &sync_state.rivals(), now);
            sync_state.report(self.catch_up.request, self.catch_up.progress);
        }
        let expects_peers = self.catch_up.progress < Progress::Overdue;
        sync.cx.send_queue.set_has_peers(
            expects_peers || self.sessions.values().any(|session| session.is_source),
        );
        if self.resend.take_if(|due| *due <= now).is_some() {
            let subscribed = self.sessions.values_mut().filter(|session| session.is_subscribed);
            subscribed.for_each(PeerSession::start_snapshot);
        }

        let half = self.settings.queue / 2;
        // A snapshot finds news too, and doesn't wait for room. After others, it would cause gaps.
        let mut is_behind = self.send_snapshots(sync);
        is_behind |= self.make_room(sync, half) && sync.tell_flushed();
        is_behind |= (0..SLICES).all(|_| self.make_room(sync, half) && self.search_step(sync));
        is_behind |= (0..SLICES).all(|_| self.make_room(sync, half) && self.audit.step(sync));
        is_behind |= (0..SLICES).all(|_| self.make_room(sync, half) && self.handover_step(sync));
        if std::mem::take(&mut self.audit.is_fresh) {
            self.compare_digests();
        }
        // SCTP's news has room beyond the rest, and comes last so as not to take theirs.
        let awaited = sync.cx.send_queue.awaited_receipt();
        let has_more_hints = self.make_room(sync, half + half / 2).then(|| sync.follow_hints());
        is_behind |= has_more_hints == Some(true);
        self.broadcast(sync);
        if let (Some(request), Some(false)) = (awaited, has_more_hints) {
            self.receipts.ask(request, &mut self.sessions, &self.audit.summary, now);
        }
        self.receipts.collect(&self.sessions, sync.cx.send_queue, now);
        for session in self.sessions.values_mut().filter(|session| session.is_beat_due(now)) {
            session.beat(&self.audit.summary, now);
        }
        is_behind
    }

    /// The election asks for the peers' flows when this replica has been away.
    fn follow_request(&mut self, sync: &mut SyncContext) {
        sync.local.needs_snapshot |= self.catch_up.follow(sync.sync_state.latest(), sync.cx.now);
        sync.local.is_uninformed = self.catch_up.is_uninformed(sync.cx.now)
            && matches!(self.handover, HandoverStage::NotAsked);
    }

    /// Asks each peer for its records on one connection. Two replicas that both dial have two.
    fn subscribe(&mut self, needs_snapshot: bool, now: Time) {
        let sources = self.sessions.values().filter(|session| session.is_source);
        let mut asked: Vec<_> = sources.map(|session| session.peer).collect();
        for session in self.sessions.values_mut().filter(|session| session.peer.is_some()) {
            if !asked.contains(&session.peer) || (session.is_source && needs_snapshot) {
                asked.push(session.peer);
                session.subscribe(&self.audit.summary, now);
            }
        }
    }

    fn compare_digests(&mut self) {
        let is_idle = |each: &&mut PeerSession| each.is_subscribed && each.snapshot.is_none();
        for session in self.sessions.values_mut().filter(is_idle) {
            let Some(summary) = &session.summary else { continue };
            if session.repair.is_due(self.audit.summary.flows.wrapping_sub(summary.flows)) {
                session.snapshot = Some(OutgoingSnapshot::default());
                self.repairs += 1;
            }
        }
    }

    /// Queues the news so far, and tells whether more would fit. Changes are looked for only as fast
    /// as the fastest peer takes them. They stay in the table meanwhile, so a burst causes no gap.
    fn make_room(&mut self, sync: &mut SyncContext, room: usize) -> bool {
        self.broadcast(sync);
        let subscribed = self.sessions.values().filter(|session| session.is_subscribed);
        subscribed.map(|session| session.queued(SendLane::News)).min().unwrap_or(0) < room
    }

    fn search_step(&mut self, sync: &mut SyncContext) -> bool {
        let pace = if sync.local.is_hurried { HURRIED_SEARCH } else { SEARCH };
        let first = sync.local.reported;
        match self.scan.next(&sync.local.shadows[first..], sync.cx.now, pace) {
            ScanStep::Slice((shadow, slots)) => sync.search((first + shadow, slots)),
            ScanStep::Finished => {}
            ScanStep::NotDue => return false,
        }
        true
    }

    fn handover_step(&mut self, sync: &mut SyncContext) -> bool {
        match &mut self.handover {
            HandoverStage::Sending(lap) => match lap.next(&sync.local.shadows) {
                Some(slice) => sync.review(slice),
                // A gap or a new peer may have a snapshot under way, which has to end first.
                None => {
                    self.broadcast(sync);
                    if !self.sessions.values().any(PeerSession::owes_snapshot) {
                        let subscribed =
                            self.sessions.iter_mut().filter(|each| each.1.is_subscribed);
                        let beats = subscribed
                            .map(|(&id, each)| (id, each.beat(&self.audit.summary, sync.cx.now)));
                        self.handover = HandoverStage::Sent(beats.collect());
                    }
                    return false;
                }
            },
            HandoverStage::NotAsked | HandoverStage::Sent(_) => return false,
        }
        true
    }

    pub fn has_handed_over(&self) -> bool {
        let is_acknowledged = |(id, &serial): (&SessionId, &u64)| {
            self.sessions.get(id).is_none_or(|session| session.acknowledged() >= serial)
        };
        self.sessions.is_empty()
            || matches!(&self.handover, HandoverStage::Sent(beats) if beats.iter().all(is_acknowledged))
    }

    /// Returns whether any snapshot could go on at once.
    fn send_snapshots(&mut self, sync: &mut SyncContext) -> bool {
        let (room, mut is_behind) = (self.settings.queue / 4, false);
        for session in self.sessions.values_mut().filter(|session| session.snapshot.is_some()) {
            is_behind |= (0..SLICES)
                .all(|_| session.queued(SendLane::Snapshot) <= room && send_slice(session, sync));
            if sync.local.is_hurried && session.owes_snapshot() {
                self.hurried_until = sync.cx.now + HURRY;
            }
        }
        is_behind
    }
}

/// Sends one more slice of a snapshot. Returns false at its end.
fn send_slice(session: &mut PeerSession, sync: &mut SyncContext) -> bool {
    let Some(snapshot) = &mut session.snapshot else { return false };
    match snapshot.lap.next(&sync.local.shadows) {
        Some(slice) => {
            let mut writer = BatchWriter::default();
            sync.survey(slice, |_, live, record| writer.add(&live.subject, record));
            writer.take().iter().for_each(|frame| session.send(SendLane::Snapshot, frame));
        }
        None if snapshot.again => (snapshot.lap, snapshot.again) = Default::default(),
        None => {
            if session.snapshot.take().is_some_and(|snapshot| snapshot.is_owed) {
                session.say(&SyncMessage::Loaded);
            }
        }
    }
    session.snapshot.is_some()
}
