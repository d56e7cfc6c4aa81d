//! A worker's side of the captures. Without one, each of these calls is a test of a flag.

use std::sync::Arc;

use sidelane_engine::{Time, Worker};

use super::session::{CaptureSession, Outgoing, WorkerTurn};
use super::{Captures, MOST_CAPTURES};
use crate::dpdk::{Clock, Mbuf};

/// What all captures together may ask of a worker that is behind, in runs of a filter. Beyond it
/// packets pass unseen, so that they cost it only a small part of its time.
const WORK_A_MILLISECOND: i64 = 2000;
/// How much of that can be saved up.
const SAVED_MILLISECONDS: i64 = 20;
/// Every driver gives this many packets at once if it has them, so a shorter burst has emptied
/// its queue. After a turn with only such bursts, the worker has time for another like it.
const BACKLOG: usize = 32;
const WORK_A_SHORT_BURST: i64 = 8 * BACKLOG as i64;

pub struct WorkerCaptures {
    captures: Arc<Captures>,
    worker: usize,
    clock: Clock,
    #[expect(
        clippy::vec_box,
        reason = "the boxes come and go through queues, and are freed elsewhere"
    )]
    sessions: Vec<Box<CaptureSession>>,
    turn: WorkerTurn,
    millis: u64,
    /// Whether a burst of this turn may have left packets waiting.
    is_behind: bool,
}

impl WorkerCaptures {
    pub fn new(captures: Arc<Captures>, worker: usize, clock: Clock) -> Self {
        let sessions = Vec::with_capacity(MOST_CAPTURES);
        let turn = WorkerTurn::default();
        Self { captures, worker, clock, sessions, turn, millis: 0, is_behind: false }
    }

    #[inline(always)]
    fn is_on(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// Call it at the top of each turn.
    #[inline(always)]
    pub fn follow(&mut self, engine: &mut Worker<Mbuf>, millis: u64) {
        if self.is_on() || !self.captures.new[self.worker].is_empty() {
            self.catch_up(engine, millis);
        }
    }

    #[cold]
    fn catch_up(&mut self, engine: &mut Worker<Mbuf>, millis: u64) {
        for session in self.sessions.extract_if(.., |session| session.is_abandoned()) {
            let _ = self.captures.ended[self.worker].push(session);
        }
        if self.sessions.len() < MOST_CAPTURES {
            self.sessions.extend(self.captures.new[self.worker].pop());
        }
        engine.trace().is_on = self.is_on();
        let passed = millis.saturating_sub(std::mem::replace(&mut self.millis, millis)) as i64;
        let budget = self.turn.budget + passed * WORK_A_MILLISECOND;
        self.turn.budget = budget.min(SAVED_MILLISECONDS * WORK_A_MILLISECOND);
        if !std::mem::take(&mut self.is_behind) {
            self.turn.budget = self.turn.budget.max(WORK_A_SHORT_BURST);
        }
    }

    /// Before the engine gets a burst.
    #[inline(always)]
    pub fn received(&mut self, port: usize, burst: &[Mbuf]) {
        if self.is_on() {
            self.is_behind |= burst.len() >= BACKLOG;
            self.each(|session, turn| session.received(turn, port, burst));
        }
    }

    /// After it has, with the frames to be sent.
    #[inline(always)]
    pub fn processed(&mut self, engine: &mut Worker<Mbuf>, port: usize, out: &[Mbuf]) {
        if self.is_on() && engine.trace().notes().is_empty() {
            self.turn.generation = engine.generation();
            let out = Outgoing { frames: out, engine };
            self.each(|session, turn| session.forwarded(turn, port, out));
        }
        self.take_notes(engine, out);
    }

    /// After anything else that may have sent or dropped a packet.
    #[inline(always)]
    pub fn take_notes(&mut self, engine: &mut Worker<Mbuf>, out: &[Mbuf]) {
        if self.is_on() && !engine.trace().notes().is_empty() {
            self.turn.generation = engine.generation();
            engine.translate_drops(Time::from_millis(self.millis));
            let out = Outgoing { frames: out, engine };
            self.each(|session, turn| session.noted(turn, out.engine.notes(), out));
            engine.trace().clear();
        }
    }

    /// For frames that are sent unprompted.
    pub fn generated(&mut self, port: usize, frames: &[Mbuf]) {
        if self.is_on() {
            self.each(|session, turn| session.generated(turn, port, frames));
        }
    }

    #[cold]
    #[inline(never)]
    fn each(&mut self, mut step: impl FnMut(&mut CaptureSession, &mut WorkerTurn)) {
        self.turn.cycles = self.clock.cycles();
        // Whoever comes first may use up the budget, so they take turns at that.
        self.sessions.rotate_left(1);
        self.sessions.iter_mut().for_each(|session| step(session, &mut self.turn));
    }
}
