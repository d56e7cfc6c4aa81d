//! Finds the entries that peers must be told of, by comparing the tables with their shadows.

use sidelane_api::config::Protocol;

use super::context::{LiveEntry, SyncContext};
use super::message::{FLUSHED, SyncRecord};
use super::scan::Slice;
use super::shadow::{PeerView, Shadow};
use crate::conntrack::{RecordKind, Syncing};
use crate::steer::EntrySubject;
use crate::table::{Meta, State};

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

impl<'a> SyncContext<'a> {
    /// Looks at what workers have pointed out. Returns whether there is more.
    pub fn follow_hints(&mut self) -> bool {
        for _ in 0..HINTS {
            let Some((kind, hash)) = self.cx.send_queue.next_hint() else { return false };
            let (shadow, table) = (self.local.position(kind), self.cx.records.table(kind));
            // A worker may have a newer snapshot, which is the first to need this table.
            self.local.shadows[shadow].activate(table.count());
            table.reach(hash).into_iter().for_each(|slots| self.search((shadow, slots)));
        }
        true
    }

    /// Tells of entries that an operator has flushed. Returns whether there are more.
    pub fn tell_flushed(&mut self) -> bool {
        for _ in 0..HINTS {
            let Some((kind, meta, cells)) = self.cx.send_queue.next_flushed() else { return false };
            if let Some((subject, _)) = self.cx.subject(kind, meta)
                && let Some(body) = subject.body_of(kind, &cells)
            {
                let version = self.local.clock.read(self.cx.now);
                let record =
                    SyncRecord { origin: 0, state: State::Closed, age: FLUSHED, version, body };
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
    pub fn survey(
        &mut self,
        slice: Slice,
        mut each: impl FnMut(&Self, &LiveEntry<'a>, SyncRecord),
    ) {
        self.go_through(slice, false, |sync, live| {
            if let Some(record) = sync.record(live).filter(|_| live.view.is_told) {
                each(sync, live, record);
            }
        });
    }

    fn go_through(
        &mut self,
        (shadow, slots): Slice,
        only_changed: bool,
        mut each: impl FnMut(&Self, &LiveEntry<'a>),
    ) {
        let mut found = std::mem::take(&mut self.local.found);
        let Shadow { kind, metas, .. } = &self.local.shadows[shadow];
        self.cx.records.table(*kind).visit(slots, only_changed.then_some(metas), &mut found);
        for &slot in &found {
            if let Some(live) = self.look(shadow, slot) {
                each(self, &live);
            }
        }
        self.local.found = found;
    }

    /// Reads a slot, brings its shadow up to date, and tells the peers if that is due.
    pub fn look(&mut self, shadow: usize, slot: usize) -> Option<LiveEntry<'a>> {
        let (kind, second) = (self.local.shadows[shadow].kind, self.cx.second);
        let (meta, cells) = self.cx.records.table(kind).read(slot)?;
        let (subject, timeout) = self.cx.subject(kind, meta)?;
        let (before, mut view) = self.local.shadows[shadow].get(slot);
        let was_reopened = before.state().is_closing() && !meta.state().is_closing();
        if !before.is_same_entry(meta) || was_reopened {
            let version = self.local.clock.after(view.version, meta.age(second), self.cx.now);
            view = PeerView { version, ..PeerView::default() };
        }
        view.is_used |= meta != before;

        let due = if view.is_told {
            let is_decision = (before.backend(), before.state()) != (meta.backend(), meta.state());
            let patience = if timeout < self.local.brief_seconds { 0 } else { timeout / 3 };
            let is_copy_stale = view.age(second) > meta.age(second).max(patience);
            if is_decision || is_copy_stale { Due::Now } else { Due::No }
        } else {
            self.first_telling(kind, &subject, meta, view)
        };
        let mut live = LiveEntry { shadow, slot, meta, cells, subject, view };
        match due {
            Due::Now => self.tell(&mut live),
            Due::No if meta == before => {}
            Due::No => self.local.shadows[shadow].set(slot, meta, view),
            // With a stamp that it doesn't have, the entry turns up in the next search again.
            Due::Later => {
                let unlike = meta.restamped(meta.state(), second.wrapping_add(2));
                self.local.shadows[shadow].set(slot, unlike, view);
            }
        }
        Some(live)
    }

    /// When a flow that peers don't know of is to be told. It takes its share of the allowance.
    fn first_telling(
        &mut self,
        kind: RecordKind,
        subject: &EntrySubject,
        meta: Meta,
        view: PeerView,
    ) -> Due {
        let local = &mut *self.local;
        let protocol = subject.frontend.map(|frontend| frontend.protocol);
        let is_connection = matches!(protocol, Some(Protocol::Tcp | Protocol::Sctp));
        let is_young = local.clock.read(self.cx.now) < view.version + YOUTH_MS;
        let sees_answers = subject.frontend.is_some_and(|frontend| frontend.lifetime.sees_answers);
        let may_have_ended =
            meta.state() == State::Reset || meta.state().is_closing() && !sees_answers;
        let silence = u64::from(meta.age(self.cx.second)) * 1000;
        let has_lasted = local.clock.read(self.cx.now) > view.version + silence + 2 * YOUTH_MS;
        match meta.state() {
            // A handshake that has gone through here is no packet from the queue.
            state if local.is_uninformed && !(state == State::Confirmed && is_connection) => {
                Due::Later
            }
            _ if kind.properties().syncing == Syncing::Reported => Due::Now,
            State::Closed => Due::No,
            // Most such connections have ended. One that hasn't goes on sending.
            _ if may_have_ended && !has_lasted => Due::No,
            State::New | State::Opening if protocol == Some(Protocol::Tcp) && !local.is_hurried => {
                Due::No
            }
            _ if is_young && protocol.is_some() && !local.is_hurried => Due::Later,
            State::New | State::Opening if local.allowance == 0 => Due::Later,
            State::New | State::Opening => {
                local.allowance -= 1;
                Due::Now
            }
            _ => Due::Now,
        }
    }

    /// Gives the entry a new version, and sends it to all peers.
    pub fn tell(&mut self, live: &mut LiveEntry) {
        let (now, second, view) = (self.cx.now, self.cx.second, &mut live.view);
        let age = live.meta.age(second);
        view.version = self.local.clock.after(view.version, age, now);
        (view.stamp, view.is_told) = (second.wrapping_sub(age.into()), true);
        self.local.shadows[live.shadow].set(live.slot, live.meta, *view);
        if let Some(record) = self.record(live) {
            self.news.add(&live.subject, record);
        }
    }
}
