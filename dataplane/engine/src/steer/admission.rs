//! Which entries give way to a new flow, and which flows are kept for good.
//!
//! An open flow never gives way. So the limit is on opening: in a full table, the flows of a service
//! that has more than its share stay unproven, and take turns in the room that is left.

use std::cell::Cell;

use super::Context;
use crate::conntrack::{Side, Signal, Usage};
use crate::snapshot::Frontend;
use crate::table::{Entry, Eviction, Meta, State, Words};

/// An entry that was seen in this second or the last gives way only to a smaller service, so that a
/// flow can be confirmed even in a flood.
pub const PROTECTED_SECONDS: u32 = 2;
/// More flows than a thread opens before it enters them in the accounts.
const UNENTERED: u64 = 256;

impl Context<'_> {
    /// The entry after one more packet from that side.
    #[inline(always)]
    pub fn advance(&self, frontend: &Frontend, meta: Meta, from: Side, signal: Signal) -> Meta {
        let next = frontend.lifetime.advance(meta, from, signal, self.second);
        let is_admitted = || match meta.state() {
            // It was open, and a stray RST must not cost it its place.
            State::Reset => self.readmits(frontend),
            _ => self.admits(frontend),
        };
        if !meta.state().is_open() && next.state().is_open() && !is_admitted() {
            return self.stamp(frontend, meta.backend(), meta.state());
        }
        next
    }

    #[inline(always)]
    pub fn admits(&self, frontend: &Frontend) -> bool {
        self.room.total(frontend).open + UNENTERED < self.room.capacity() || {
            self.enter_changes();
            self.room.admits(&self.tables.index.sharers, frontend)
        }
    }

    /// Whether a connection that has been admitted once may have another open entry.
    pub fn readmits(&self, frontend: &Frontend) -> bool {
        self.admits(frontend) || self.room.readmits(frontend)
    }

    /// Keeps the accounts of a table of connections, in which `after` has replaced `before`.
    #[inline(always)]
    pub fn count(&self, before: Option<Meta>, after: Option<Meta>) {
        let class = |meta: Meta| (meta.owner(), meta.state());
        if before.map(class) != after.map(class) {
            before.inspect(|&meta| self.room.count(&self.counters.room, meta, -1));
            after.inspect(|&meta| self.room.count(&self.counters.room, meta, 1));
        }
    }

    /// [`Entry::update`], for a connection's entry.
    #[inline(always)]
    pub fn update<K: Words, V: Words>(&self, entry: &Entry<K, V>, meta: Meta) -> bool {
        entry.update(meta).then(|| self.count(Some(entry.meta), Some(meta))).is_some()
    }

    /// [`Entry::replace`], for a connection's entry.
    pub fn replace<K: Words, V: Words>(&self, entry: &Entry<K, V>, meta: Meta, value: V) -> bool {
        entry.replace(meta, value).then(|| self.count(Some(entry.meta), Some(meta))).is_some()
    }

    /// [`Entry::remove`], for a connection's entry.
    pub fn remove<K: Words, V: Words>(&self, entry: &Entry<K, V>) -> bool {
        entry.remove().then(|| self.count(Some(entry.meta), None)).is_some()
    }

    /// Lets other threads see what this one has counted.
    #[inline(always)]
    pub fn enter_changes(&self) {
        self.room.enter(&self.counters.room);
    }
}

/// The order in which entries give way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EvictionRank {
    Dead,
    Closed,
    /// Unproven, and of a service that takes more than is its due.
    Excess,
    Unproven,
    /// Just closed, or perhaps over.
    Ending,
    Stays,
}

/// A record of a frontend's that looks for room.
pub struct NewEntry<'a> {
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    /// Whether it goes in a table of connections, and not in one of their further records.
    is_connection: bool,
    /// An unproven entry has stood in its way.
    is_in_flood: Cell<bool>,
}

impl<'a> NewEntry<'a> {
    #[inline(always)]
    pub fn connection(cx: &'a Context<'a>, frontend: &'a Frontend) -> Self {
        Self { cx, frontend, is_connection: true, is_in_flood: Cell::new(false) }
    }

    #[inline(always)]
    pub fn record(cx: &'a Context<'a>, frontend: &'a Frontend) -> Self {
        Self { cx, frontend, is_connection: false, is_in_flood: Cell::new(false) }
    }

    fn is_within_share(&self, frontend: &Frontend) -> bool {
        self.cx.room.is_within_share(&self.cx.tables.index.sharers, frontend, Usage::flows)
    }

    fn is_crowded(&self) -> bool {
        self.cx.room.total(self.frontend).flows() > self.cx.room.capacity()
    }

    fn rank(&self, meta: Meta) -> EvictionRank {
        let (cx, state) = (self.cx, meta.state());
        let owner = match cx.live(meta) {
            Ok(Some(owner)) => owner,
            Ok(None) => return EvictionRank::Dead,
            Err(_) => return EvictionRank::Stays,
        };
        let is_old = meta.age(cx.second) >= PROTECTED_SECONDS;
        match state {
            State::Confirmed | State::Adopted => EvictionRank::Stays,
            State::Closed if is_old => EvictionRank::Closed,
            State::Closed
                if owner.service == self.frontend.service
                    || self.is_within_share(self.frontend) =>
            {
                EvictionRank::Ending
            }
            State::New | State::Opening if self.is_crowded() => self.of_unproven(owner, is_old),
            State::ClientFinished | State::ServerFinished if owner.lifetime.sees_answers => {
                EvictionRank::Stays
            }
            State::Reset | State::ClientFinished | State::ServerFinished => self.of_ending(owner),
            _ => EvictionRank::Stays,
        }
    }

    /// Such connections may be alive, but short ones leave so many that they can't all be kept.
    fn of_ending(&self, owner: &Frontend) -> EvictionRank {
        let (room, sharers) = (self.cx.room, &self.cx.tables.index.sharers);
        let held = |usage: Usage| usage.flows() + usage.ending;
        let gives_way = held(room.total(owner)) > room.capacity()
            && 2 * room.of_service(owner).ending > room.share(sharers, owner)
            && (owner.service == self.frontend.service
                || !room.is_within_share(sharers, owner, held));
        if gives_way { EvictionRank::Ending } else { EvictionRank::Stays }
    }

    fn of_unproven(&self, owner: &Frontend, is_old: bool) -> EvictionRank {
        self.is_in_flood.set(true);
        let flows = |frontend| self.cx.room.of_service(frontend).flows();
        if owner.service != self.frontend.service {
            if self.is_within_share(owner) {
                return EvictionRank::Stays;
            } else if self.is_within_share(self.frontend) || flows(owner) > 2 * flows(self.frontend)
            {
                return EvictionRank::Excess;
            }
        }
        if is_old { EvictionRank::Unproven } else { EvictionRank::Stays }
    }
}

impl Eviction for NewEntry<'_> {
    /// The ranks depend on the accounts.
    fn before_search(&self) {
        self.cx.enter_changes();
    }

    fn worth(&self, meta: Meta) -> u32 {
        // Among equals, the one that has been silent longest.
        ((self.rank(meta) as u32 + 1) << Meta::SEEN_BITS) - 1 - meta.age(self.cx.second)
    }

    fn evicts(&self, meta: Meta) -> bool {
        self.rank(meta) != EvictionRank::Stays
    }

    fn evicted(&self, meta: Meta) {
        self.cx.counters.evicted.add((self.cx.live(meta) != Ok(None)).into());
        if self.is_connection {
            self.cx.count(Some(meta), None);
        }
    }

    /// A flood is turned away at its first window, which keeps that cheap.
    fn spills(&self, meta: Meta) -> bool {
        !self.is_in_flood.get() || meta.state().is_open() || self.is_within_share(self.frontend)
    }
}
