//! The connection table as replication sees it, under one snapshot. This file finds what peers must
//! be told; `import` takes what they tell.

use sidelane_api::config::Protocol;

use super::clock::Clock;
use super::kinds::{self, REPORTED, SEARCHED};
use super::ledger::{Ledger, Note};
use super::names::{Directory, Parcel, Subject};
use super::round::Slice;
use super::waiting::Waiting;
use super::wire::{FLUSHED, Record};
use crate::address::family;
use crate::conntrack::RecordKind;
use crate::peers::SyncState;
use crate::steer::Context;
use crate::table::{Cells, Meta, State};

/// Most flows end sooner than this, and are never told.
const YOUTH_MS: u64 = 1000;
/// The hints that are followed in one go.
const HINTS: usize = 1024;

/// Whether an entry is to be told to the peers.
enum Due {
    Now,
    /// Even if it doesn't change meanwhile.
    Later,
    /// Unless it changes.
    No,
}

/// What replication keeps from one snapshot of the configuration to the next.
pub struct Books {
    /// Those of [`REPORTED`], then those of [`SEARCHED`].
    pub ledgers: Vec<Ledger>,
    pub clock: Clock,
    pub directory: Directory,
    /// Of the snapshot that `directory` describes.
    pub generation: u64,
    pub waiting: Waiting,
    /// Traffic is about to move, so young flows are told too.
    pub is_hurried: bool,
    /// This replica has been away. What it decides before it has heard from its peers, as for the
    /// packets that were queued meanwhile, is kept back and gives way.
    pub is_uninformed: bool,
    /// How many more unconfirmed flows may be told for now. A flood consists of them.
    pub allowance: u64,
    /// Entries with a shorter timeout than this can't wait for an audit to refresh them.
    pub brief_seconds: u32,
    /// Peers' records that found no room in the table.
    pub refused: u64,
    /// Peers' records that gave an open flow another backend than it has here.
    pub conflicts: u64,
    /// Records that would be of use now were given up.
    pub needs_snapshot: bool,
    /// Scratch space for the slots that a slice turns up.
    found: Vec<usize>,
}

impl Books {
    pub fn new(clock: Clock) -> Self {
        Self {
            ledgers: REPORTED.into_iter().chain(SEARCHED).map(Ledger::new).collect(),
            clock,
            directory: Directory::default(),
            generation: 0,
            waiting: Waiting::default(),
            is_hurried: false,
            is_uninformed: false,
            allowance: 0,
            brief_seconds: u32::MAX,
            refused: 0,
            conflicts: 0,
            needs_snapshot: false,
            found: Vec::new(),
        }
    }

    pub fn position(&self, kind: RecordKind) -> usize {
        self.ledgers.iter().position(|ledger| ledger.kind == kind).expect("the kind is replicated")
    }

    pub fn has_sctp(&self) -> bool {
        !self.ledgers[self.position(RecordKind::Tags)].metas.is_empty()
    }
}

/// A live entry.
pub struct Sighting<'a> {
    pub ledger: usize,
    pub slot: usize,
    pub meta: Meta,
    pub cells: Cells,
    pub subject: Subject<'a>,
    pub note: Note,
}

/// The books, and the snapshot that gives their ids a meaning, for the length of one call.
pub struct Desk<'a> {
    pub cx: Context<'a>,
    pub sync_state: &'a SyncState,
    pub books: &'a mut Books,
    /// For all peers.
    pub news: Parcel,
}

impl<'a> Desk<'a> {
    pub fn new(cx: Context<'a>, sync_state: &'a SyncState, books: &'a mut Books) -> Self {
        let mut desk = Self { cx, sync_state, books, news: Parcel::default() };
        if desk.books.generation != desk.cx.tables.generation {
            desk.follow_change();
        }
        desk
    }

    fn follow_change(&mut self) {
        let (tables, books) = (self.cx.tables, &mut *self.books);
        (books.generation, books.directory) = (tables.generation, Directory::new(tables));
        for service in tables.services.iter().flatten() {
            for frontend in &service.frontends {
                let family = family(frontend.vip);
                let mut needed = RecordKind::tracking(family, frontend.protocol, frontend.mode);
                needed.retain(|_| service.config.tracking());
                needed.extend(service.config.affinity.map(|_| RecordKind::Affinity(family)));
                for ledger in books.ledgers.iter_mut().filter(|each| needed.contains(&each.kind)) {
                    ledger.activate(kinds::table(self.cx.records, ledger.kind).count());
                }
            }
        }
        self.import_waiting();
    }

    /// Looks at what workers have pointed out. Returns whether there is more.
    pub fn follow_hints(&mut self) -> bool {
        for _ in 0..HINTS {
            let Some((kind, hash)) = self.cx.send_queue.next_hint() else { return false };
            let (ledger, table) = (self.books.position(kind), kinds::table(self.cx.records, kind));
            // A worker may have a newer snapshot, which is the first to need this table.
            self.books.ledgers[ledger].activate(table.count());
            table.reach(hash).into_iter().for_each(|slots| self.search((ledger, slots)));
        }
        true
    }

    /// Tells of entries that an operator has flushed. Returns whether there are more.
    pub fn tell_flushed(&mut self) -> bool {
        for _ in 0..HINTS {
            let Some((kind, meta, cells)) = self.cx.send_queue.next_flushed() else { return false };
            if let Some((subject, _)) = kinds::subject(&self.cx, kind, meta)
                && let Some(body) = kinds::body(self.cx.records, kind, &subject, &cells)
            {
                let version = self.books.clock.read(self.cx.now);
                let record =
                    Record { origin: 0, state: State::Closed, age: FLUSHED, version, body };
                self.news.add(&subject, record);
            }
        }
        true
    }

    /// Looks at the entries that have changed.
    pub fn search(&mut self, slice: Slice) {
        self.go_through(slice, true, |_, _| {});
    }

    /// Looks at all entries.
    pub fn review(&mut self, slice: Slice) {
        self.go_through(slice, false, |_, _| {});
    }

    /// Looks at all entries, and gives those that peers know of to `each`.
    pub fn survey(&mut self, slice: Slice, mut each: impl FnMut(&Self, &Sighting<'a>, Record)) {
        self.go_through(slice, false, |desk, sighting| {
            if let Some(record) = desk.record(sighting).filter(|_| sighting.note.is_told) {
                each(desk, sighting, record);
            }
        });
    }

    fn go_through(
        &mut self,
        (ledger, slots): Slice,
        only_changed: bool,
        mut each: impl FnMut(&Self, &Sighting<'a>),
    ) {
        let mut found = std::mem::take(&mut self.books.found);
        let Ledger { kind, metas, .. } = &self.books.ledgers[ledger];
        kinds::table(self.cx.records, *kind).visit(
            slots,
            only_changed.then_some(metas),
            &mut found,
        );
        for &slot in &found {
            if let Some(sighting) = self.look(ledger, slot) {
                each(self, &sighting);
            }
        }
        self.books.found = found;
    }

    /// Reads a slot, brings the ledger up to date with it, and tells the peers if that is due.
    pub fn look(&mut self, ledger: usize, slot: usize) -> Option<Sighting<'a>> {
        let (kind, second) = (self.books.ledgers[ledger].kind, self.cx.second);
        let (meta, cells) = kinds::table(self.cx.records, kind).read(slot)?;
        let (subject, timeout) = kinds::subject(&self.cx, kind, meta)?;
        let (before, mut note) = self.books.ledgers[ledger].get(slot);
        let was_reopened = before.state().is_closing() && !meta.state().is_closing();
        if !before.is_same_entry(meta) || was_reopened {
            let version = self.books.clock.after(note.version, meta.age(second), self.cx.now);
            note = Note { version, ..Note::default() };
        }
        note.is_used |= meta != before;

        let due = if note.is_told {
            let is_decision = (before.backend(), before.state()) != (meta.backend(), meta.state());
            let patience = if timeout < self.books.brief_seconds { 0 } else { timeout / 3 };
            let is_copy_stale = note.age(second) > meta.age(second).max(patience);
            if is_decision || is_copy_stale { Due::Now } else { Due::No }
        } else {
            self.first_telling(kind, &subject, meta, note)
        };
        let mut sighting = Sighting { ledger, slot, meta, cells, subject, note };
        match due {
            Due::Now => self.tell(&mut sighting),
            Due::No if meta == before => {}
            Due::No => self.books.ledgers[ledger].set(slot, meta, note),
            // With a stamp that it doesn't have, the entry turns up in the next search again.
            Due::Later => {
                let unlike = meta.restamped(meta.state(), second.wrapping_add(2));
                self.books.ledgers[ledger].set(slot, unlike, note);
            }
        }
        Some(sighting)
    }

    /// When a flow that peers don't know of is to be told. It takes its share of the allowance.
    fn first_telling(
        &mut self,
        kind: RecordKind,
        subject: &Subject,
        meta: Meta,
        note: Note,
    ) -> Due {
        let books = &mut *self.books;
        let protocol = subject.frontend.map(|frontend| frontend.protocol);
        let is_connection = matches!(protocol, Some(Protocol::Tcp | Protocol::Sctp));
        let is_young = books.clock.read(self.cx.now) < note.version + YOUTH_MS;
        let sees_answers = subject.frontend.is_some_and(|frontend| frontend.lifetime.sees_answers);
        let may_have_ended =
            meta.state() == State::Reset || meta.state().is_closing() && !sees_answers;
        let silence = u64::from(meta.age(self.cx.second)) * 1000;
        let has_lasted = books.clock.read(self.cx.now) > note.version + silence + 2 * YOUTH_MS;
        match meta.state() {
            // A handshake that has gone through here is no packet from the queue.
            state if books.is_uninformed && !(state == State::Confirmed && is_connection) => {
                Due::Later
            }
            _ if REPORTED.contains(&kind) => Due::Now,
            State::Closed => Due::No,
            // Most such connections have ended. One that hasn't goes on sending.
            _ if may_have_ended && !has_lasted => Due::No,
            State::New | State::Opening if protocol == Some(Protocol::Tcp) && !books.is_hurried => {
                Due::No
            }
            _ if is_young && protocol.is_some() && !books.is_hurried => Due::Later,
            State::New | State::Opening if books.allowance == 0 => Due::Later,
            State::New | State::Opening => {
                books.allowance -= 1;
                Due::Now
            }
            _ => Due::Now,
        }
    }

    /// Gives the entry a new version, and sends it to all peers.
    pub fn tell(&mut self, sighting: &mut Sighting) {
        let (now, second, note) = (self.cx.now, self.cx.second, &mut sighting.note);
        let age = sighting.meta.age(second);
        note.version = self.books.clock.after(note.version, age, now);
        (note.stamp, note.is_told) = (second.wrapping_sub(age.into()), true);
        self.books.ledgers[sighting.ledger].set(sighting.slot, sighting.meta, *note);
        if let Some(record) = self.record(sighting) {
            self.news.add(&sighting.subject, record);
        }
    }

    pub fn record(&self, sighting: &Sighting) -> Option<Record> {
        let Sighting { ledger, meta, cells, subject, note, .. } = sighting;
        let body = kinds::body(self.cx.records, self.books.ledgers[*ledger].kind, subject, cells)?;
        let age = meta.age(self.cx.second);
        Some(Record { origin: 0, state: meta.state(), age, version: note.version, body })
    }

    pub fn remove(&self, sighting: &Sighting) {
        let kind = self.books.ledgers[sighting.ledger].kind;
        if kinds::table(self.cx.records, kind).remove(sighting.slot, sighting.meta) {
            self.cx.count(kind.lists_connections().then_some(sighting.meta), None);
            self.cx.enter_changes();
        }
    }
}
