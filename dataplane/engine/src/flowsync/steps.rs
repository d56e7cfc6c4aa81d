//! What a replica does when a message comes or time passes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::audit::Audit;
use super::catch_up::CatchUp;
use super::desk::Desk;
use super::kinds::REPORTED;
use super::names::Parcel;
use super::round::{Lap, Pace, Round, Step};
use super::session::{Lane, Session, Snapshot};
use super::wire::{Message, VERSION};
use super::{Fault, Link, Settings};
use crate::Time;
use crate::peers::{Progress, Request};

/// Of the search of the tables for changes.
const SEARCH: Pace = Pace { shortest_lap: Duration::from_millis(500), slots_a_ms: 32_000 };
const HURRIED_SEARCH: Pace = Pace { shortest_lap: Duration::from_millis(50), slots_a_ms: 64_000 };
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

pub enum Handover {
    NotAsked,
    Sending(Lap),
    /// With the heartbeat that followed the last record on each connection.
    Sent(BTreeMap<Link, u64>),
}

/// The connections to the peers, and the work that is under way for them.
pub struct Protocol {
    pub settings: Settings,
    pub sessions: BTreeMap<Link, Session>,
    pub audit: Audit,
    pub catch_up: CatchUp,
    /// The snapshots that were sent because a peer's digest stayed different.
    pub repairs: u64,
    pub handover: Handover,
    round: Round,
    hurried_until: Time,
    /// When to send every peer a snapshot.
    resend: Option<Time>,
    ticked: Time,
}

impl Protocol {
    pub fn new(settings: Settings, start: Request, now: Time) -> Self {
        Self {
            settings,
            sessions: BTreeMap::new(),
            audit: Audit::new(now),
            catch_up: CatchUp::new(start),
            repairs: 0,
            handover: Handover::NotAsked,
            round: Round::default(),
            hurried_until: now,
            resend: None,
            ticked: now,
        }
    }

    pub fn close(&mut self, link: Link, now: Time) {
        let Some(session) = self.sessions.remove(&link) else { return };
        self.catch_up.note_closed(&session, now);
        if session.is_source {
            self.resend.get_or_insert(now + AFTER_LOSS);
        }
    }

    pub fn receive(&mut self, link: Link, bytes: &[u8], desk: &mut Desk) -> Result<(), Fault> {
        self.follow_request(desk);
        let (session, now) = (self.sessions.get_mut(&link).ok_or(Fault::Silent)?, desk.cx.now);
        session.heard = now;
        session.decoder.push(bytes);
        while let Some(message) = session.decoder.pop()? {
            match (message, session.peer) {
                (Message::Hello { oldest, newest, replica, clock }, None) => {
                    if replica == self.settings.id {
                        return Err(Fault::Itself);
                    } else if !(oldest..=newest).contains(&VERSION) {
                        return Err(Fault::Version { oldest, newest });
                    }
                    desk.books.clock.witness(clock, now);
                    session.peer = Some(replica);
                }
                (Message::Hello { .. }, _) | (_, None) => return Err(Fault::Garbled),
                (Message::Want, _) => {
                    session.is_subscribed = true;
                    session.start_snapshot();
                    (self.hurried_until, desk.books.is_hurried) = (now + HURRY, true);
                }
                (Message::Records(batch), _) => {
                    session.received += batch.records.len() as u64;
                    desk.import(batch)?;
                }
                (Message::Loaded, _) => session.note_loaded(),
                (Message::Heartbeat { serial, summary }, _) => {
                    self.audit.hear(&summary, now);
                    session.summary = Some(summary);
                    session.say(&Message::Ack { serial });
                }
                (Message::Ack { serial }, _) => session.acknowledge(serial, now)?,
            }
        }
        Ok(())
    }

    pub fn broadcast(&mut self, desk: &mut Desk) {
        for frame in desk.news.take() {
            let subscribed = self.sessions.values_mut().filter(|session| session.is_subscribed);
            subscribed.for_each(|session| session.offer(&frame, self.settings.queue));
        }
    }

    /// Returns whether more is due already.
    pub fn tick(&mut self, desk: &mut Desk) -> bool {
        let now = desk.cx.now;
        let elapsed = now.millis_since(std::mem::replace(&mut self.ticked, now));
        desk.books.allowance =
            (desk.books.allowance + elapsed * UNCONFIRMED_A_MS).min(MOST_ALLOWANCE);
        if desk.sync_state.take_hurry() {
            self.hurried_until = now + HURRY;
        }
        desk.books.is_hurried =
            now < self.hurried_until || !matches!(self.handover, Handover::NotAsked);
        self.follow_request(desk);
        if desk.cx.tables.generation > 0 {
            self.subscribe(std::mem::take(&mut desk.books.needs_snapshot), now);
            let sync_state = &desk.sync_state;
            self.catch_up.judge(&self.sessions, &sync_state.rivals(), now);
            sync_state.report(self.catch_up.request(), self.catch_up.progress);
        }
        let expects_peers = self.catch_up.progress < Progress::Overdue;
        desk.cx.send_queue.set_has_peers(
            expects_peers || self.sessions.values().any(|session| session.is_source),
        );
        if self.resend.take_if(|due| *due <= now).is_some() {
            let subscribed = self.sessions.values_mut().filter(|session| session.is_subscribed);
            subscribed.for_each(Session::start_snapshot);
        }

        let half = self.settings.queue / 2;
        // A snapshot finds news too, and doesn't wait for room. After others, it would cause gaps.
        let mut is_behind = self.send_snapshots(desk);
        is_behind |= self.make_room(desk, half) && desk.tell_flushed();
        is_behind |= (0..SLICES).all(|_| self.make_room(desk, half) && self.search_step(desk));
        is_behind |= (0..SLICES).all(|_| self.make_room(desk, half) && self.audit.step(desk));
        is_behind |= (0..SLICES).all(|_| self.make_room(desk, half) && self.handover_step(desk));
        if std::mem::take(&mut self.audit.is_fresh) {
            self.compare_digests();
        }
        // SCTP's news has room beyond the rest, and comes last so as not to take theirs.
        is_behind |= self.make_room(desk, half + half / 2) && desk.follow_hints();
        self.broadcast(desk);
        for session in self.sessions.values_mut().filter(|session| session.is_beat_due(now)) {
            session.beat(&self.audit.summary, now);
        }
        is_behind
    }

    /// The claimant asks for the peers' flows when this replica has been away.
    fn follow_request(&mut self, desk: &mut Desk) {
        desk.books.needs_snapshot |= self.catch_up.follow(desk.sync_state.latest(), desk.cx.now);
        desk.books.is_uninformed =
            self.catch_up.is_uninformed(desk.cx.now) && matches!(self.handover, Handover::NotAsked);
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
        let is_idle = |each: &&mut Session| each.is_subscribed && each.snapshot.is_none();
        for session in self.sessions.values_mut().filter(is_idle) {
            let Some(summary) = &session.summary else { continue };
            if session.repair.is_due(self.audit.summary.flows.wrapping_sub(summary.flows)) {
                session.snapshot = Some(Snapshot::default());
                self.repairs += 1;
            }
        }
    }

    /// Queues the news so far, and tells whether more would fit. Changes are looked for only as fast
    /// as the fastest peer takes them. They stay in the table meanwhile, so a burst causes no gap.
    fn make_room(&mut self, desk: &mut Desk, room: usize) -> bool {
        self.broadcast(desk);
        let subscribed = self.sessions.values().filter(|session| session.is_subscribed);
        subscribed.map(|session| session.queued(Lane::News)).min().unwrap_or(0) < room
    }

    fn search_step(&mut self, desk: &mut Desk) -> bool {
        let pace = if desk.books.is_hurried { HURRIED_SEARCH } else { SEARCH };
        let searched = &desk.books.ledgers[REPORTED.len()..];
        match self.round.next(searched, desk.cx.now, pace) {
            Step::Slice((ledger, slots)) => desk.search((REPORTED.len() + ledger, slots)),
            Step::Finished => {}
            Step::NotDue => return false,
        }
        true
    }

    fn handover_step(&mut self, desk: &mut Desk) -> bool {
        match &mut self.handover {
            Handover::Sending(lap) => match lap.next(&desk.books.ledgers) {
                Some(slice) => desk.review(slice),
                // A gap or a new peer may have a snapshot under way, which has to end first.
                None => {
                    self.broadcast(desk);
                    if !self.sessions.values().any(Session::owes_snapshot) {
                        let subscribed =
                            self.sessions.iter_mut().filter(|each| each.1.is_subscribed);
                        let beats = subscribed.map(|(&link, each)| {
                            (link, each.beat(&self.audit.summary, desk.cx.now))
                        });
                        self.handover = Handover::Sent(beats.collect());
                    }
                    return false;
                }
            },
            Handover::NotAsked | Handover::Sent(_) => return false,
        }
        true
    }

    pub fn has_handed_over(&self) -> bool {
        let is_acknowledged = |(link, &serial): (&Link, &u64)| {
            self.sessions.get(link).is_none_or(|session| session.acknowledged() >= serial)
        };
        self.sessions.is_empty()
            || matches!(&self.handover, Handover::Sent(beats) if beats.iter().all(is_acknowledged))
    }

    /// Returns whether any snapshot could go on at once.
    fn send_snapshots(&mut self, desk: &mut Desk) -> bool {
        let (room, mut is_behind) = (self.settings.queue / 4, false);
        for session in self.sessions.values_mut().filter(|session| session.snapshot.is_some()) {
            is_behind |= (0..SLICES)
                .all(|_| session.queued(Lane::Snapshot) <= room && send_slice(session, desk));
            if desk.books.is_hurried && session.owes_snapshot() {
                self.hurried_until = desk.cx.now + HURRY;
            }
        }
        is_behind
    }
}

/// Sends one more slice of a snapshot. Returns false at its end.
fn send_slice(session: &mut Session, desk: &mut Desk) -> bool {
    let Some(snapshot) = &mut session.snapshot else { return false };
    match snapshot.lap.next(&desk.books.ledgers) {
        Some(slice) => {
            let mut parcel = Parcel::default();
            desk.survey(slice, |_, sighting, record| parcel.add(&sighting.subject, record));
            parcel.take().iter().for_each(|frame| session.send(Lane::Snapshot, frame));
        }
        None if snapshot.again => (snapshot.lap, snapshot.again) = Default::default(),
        None => {
            if session.snapshot.take().is_some_and(|snapshot| snapshot.is_owed) {
                session.say(&Message::Loaded);
            }
        }
    }
    session.snapshot.is_some()
}
