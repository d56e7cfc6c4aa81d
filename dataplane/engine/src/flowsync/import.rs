//! Writing peers' records into the connection table, beside the workers.

use super::conflict::{Ruling, contested, merged_state, rule};
use super::context::{LiveEntry, SyncContext};
use super::message::{FLUSHED, RecordBatch, RecordOrigin, SyncRecord};
use super::shadow::PeerView;
use super::{SyncFault, clock};
use crate::conntrack::{BelongsTo, EntryContext, RawEntry};
use crate::steer::admission::NewEntry;
use crate::steer::affinity::AffinityEviction;
use crate::steer::{EntrySubject, Stop};
use crate::table::{Eviction, Meta, State, Written};

/// A worker that keeps changing the entry knows better, and its change will be told.
const ATTEMPTS: usize = 4;
/// Older than any timeout, and younger than where stamps wrap.
const OLDEST_SECONDS: u32 = 1_000_000;
/// What travel and rounding may take off an age.
const TRANSIT_SECONDS: u32 = 2;

/// A worker has changed the entry meanwhile.
struct Raced;

impl<'a> SyncContext<'a> {
    pub fn import(
        &mut self,
        RecordBatch { origins, records }: RecordBatch,
    ) -> Result<(), SyncFault> {
        let find = |origin| self.local.names.find(self.cx.tables, origin);
        let subjects: Vec<_> = origins.iter().map(|origin| (origin, find(origin))).collect();
        for record in records {
            let known = subjects.get(record.origin as usize);
            let &(origin, subject) =
                known.filter(|_| record.version >> clock::BITS == 0).ok_or(SyncFault::Garbled)?;
            self.local.clock.witness(record.version, self.cx.now);
            self.import_record(origin, subject, record);
        }
        Ok(())
    }

    /// Takes up the records whose service and backend have come.
    pub fn import_pending(&mut self) {
        let (tables, local) = (self.cx.tables, &mut *self.local);
        let (known, has_lost) =
            local.pending.release(|origin| local.names.find(tables, origin).is_some());
        local.needs_snapshot |= has_lost;
        for (origin, queue) in known {
            let subject = self.local.names.find(tables, &origin);
            for record in queue.records(self.cx.now) {
                self.import_record(&origin, subject, record);
            }
        }
    }

    fn import_record(
        &mut self,
        origin: &RecordOrigin,
        subject: Option<EntrySubject<'a>>,
        record: SyncRecord,
    ) {
        let is_of_group = record.body.properties().belongs_to == BelongsTo::AssociationGroup;
        let in_group = || self.local.names.find_in_group(self.cx.tables, origin);
        match subject.or_else(|| is_of_group.then(in_group)?) {
            Some(subject) if record.age == FLUSHED => _ = self.forget(&subject, &record),
            Some(subject) => _ = (0..ATTEMPTS).any(|_| self.merge(&subject, &record).is_ok()),
            None => self.local.pending.push(origin, record, self.cx.now),
        }
    }

    /// Removes the copy of an entry that was flushed, unless its flow has chosen again since.
    fn forget(&mut self, subject: &EntrySubject<'a>, record: &SyncRecord) -> Option<()> {
        let records = self.cx.records;
        let entry = subject.entry_of(record.body)?;
        let (shadow, table) = (self.local.position(entry.kind), records.table(entry.kind));
        self.local.shadows[shadow].activate(table.count());
        let own = self.look(shadow, table.locate(entry.owner, &entry.cells)?)?;
        let is_copy = own.cells == entry.cells && own.subject.backend.name == subject.backend.name;
        is_copy.then(|| self.remove(&own))?;
        records.remove_exactly(&entry.twin(&subject.context())?)
    }

    fn merge(&mut self, subject: &EntrySubject<'a>, record: &SyncRecord) -> Result<(), Raced> {
        let (records, second) = (self.cx.records, self.cx.second);
        let Some(entry) = subject.entry_of(record.body) else { return Ok(()) };
        let stamp = second.wrapping_sub(record.age.min(OLDEST_SECONDS).into());
        let meta = Meta::new(subject.owner(), subject.backend.id, record.state, stamp);
        if self.cx.subject(entry.kind, meta).is_none() {
            return Ok(());
        }
        let copy = PeerView { version: record.version, stamp, is_told: true, is_used: false };

        let (shadow, table) = (self.local.position(entry.kind), records.table(entry.kind));
        self.local.shadows[shadow].activate(table.count());
        let slot = table.locate(entry.owner, &entry.cells);
        let old = slot.and_then(|slot| table.read(slot)).map(|(meta, _)| meta);
        let own = slot.and_then(|slot| self.look(shadow, slot));
        let Some((own_record, mut own)) = own.and_then(|own| Some((self.record(&own)?, own)))
        else {
            // An entry that names what only a newer snapshot has is newer than the record.
            if old.is_some_and(|old| self.cx.live(old) == Err(Stop::Stale)) {
                return Ok(());
            }
            return self.write(subject, record, &entry, old, meta, copy);
        };

        let (own_backend, backend) = (&own.subject.backend.name, &subject.backend.name);
        let both_are_open = !own_record.state.is_closing() && !record.state.is_closing();
        self.local.conflicts += u64::from(both_are_open && own_backend != backend);
        match rule((&own_record, own_backend), own.view, (record, backend)) {
            Ruling::Keep => Ok(()),
            Ruling::Insist if both_are_open && self.is_tentative(&own) => {
                self.write(subject, record, &entry, Some(own.meta), meta, copy)
            }
            Ruling::Take => self.write(subject, record, &entry, Some(own.meta), meta, copy),
            Ruling::Agree => {
                self.agree(&own, record, merged_state(&own_record, record), &entry, copy)
            }
            Ruling::Insist => {
                self.insist(&mut own, record);
                Ok(())
            }
            Ruling::Contest => self.contest(&own, contested(own_record), record),
        }
    }

    fn is_tentative(&self, own: &LiveEntry) -> bool {
        self.local.is_uninformed && !own.view.is_told
    }

    fn insist(&mut self, own: &mut LiveEntry, against: &SyncRecord) {
        own.view.version = own.view.version.max(against.version);
        self.tell(own);
    }

    /// Takes the later stamp and the further state.
    fn agree(
        &mut self,
        own: &LiveEntry<'a>,
        record: &SyncRecord,
        state: State,
        entry: &RawEntry,
        copy: PeerView,
    ) -> Result<(), Raced> {
        let second = self.cx.second;
        // A record that comes back in a snapshot seems younger by its time on the way.
        let is_echo = own.view.is_told && record.version == own.view.version;
        if is_echo
            && state == own.meta.state()
            && own.meta.age(second) <= record.age.saturating_add(TRANSIT_SECONDS)
        {
            return Ok(());
        }
        let age = record.age.min(own.meta.age(second));
        let meta = own.meta.restamped(state, second.wrapping_sub(age.into()));
        let knew_later = own.view.is_told && own.view.age(second) < record.age;
        let view = PeerView {
            version: record.version.max(own.view.version),
            stamp: if knew_later { own.view.stamp } else { copy.stamp },
            is_told: true,
            is_used: own.view.is_used,
        };
        if meta == own.meta {
            self.local.shadows[own.shadow].set(own.slot, meta, view);
        } else {
            self.write(&own.subject, record, entry, Some(own.meta), meta, view)?;
        }
        // The peers know the flow from the sender alone, in an earlier state than it has here.
        if !own.view.is_told
            && meta.state() != record.state
            && let Some(mut own) = self.look(own.shadow, own.slot)
        {
            self.tell(&mut own);
        }
        Ok(())
    }

    /// Marks a tag as one that two associations have, here and on all peers.
    fn contest(
        &mut self,
        own: &LiveEntry<'a>,
        marked: SyncRecord,
        other: &SyncRecord,
    ) -> Result<(), Raced> {
        let entry = own.subject.entry_of(marked.body).ok_or(Raced)?;
        self.write(&own.subject, &marked, &entry, Some(own.meta), own.meta, own.view)?;
        let mut own = self.look(own.shadow, own.slot).ok_or(Raced)?;
        self.insist(&mut own, other);
        Ok(())
    }

    /// Replaces `old`, if there is one, and enters the new entry in its shadow.
    fn write(
        &mut self,
        subject: &EntrySubject,
        record: &SyncRecord,
        entry: &RawEntry,
        old: Option<Meta>,
        meta: Meta,
        view: PeerView,
    ) -> Result<(), Raced> {
        if let Some(reply) = entry.twin(&subject.context())
            && !self.reserve(subject, &reply, record, meta)?
        {
            return Ok(());
        }
        if let Some((slot, meta)) = self.put(subject, entry, old, meta)? {
            let shadow = self.local.position(entry.kind);
            self.local.shadows[shadow].set(slot, meta, view);
        }
        Ok(())
    }

    /// The slot and its word, or `None` if the table has no room.
    fn put(
        &mut self,
        subject: &EntrySubject,
        entry: &RawEntry,
        old: Option<Meta>,
        meta: Meta,
    ) -> Result<Option<(usize, Meta)>, Raced> {
        let (cx, is_connection) = (&self.cx, entry.kind.lists_connections());
        let eviction: &dyn Eviction = match subject.frontend {
            Some(frontend) if is_connection => &NewEntry::connection(cx, frontend),
            Some(frontend) => &NewEntry::record(cx, frontend),
            None => &AffinityEviction(cx),
        };
        let replaced = |before| {
            if is_connection {
                cx.count(before, Some(meta));
            }
        };
        let table = self.cx.records.table(entry.kind);
        let written = table.write(entry.owner, old, (meta, &entry.cells), eviction, &replaced);
        cx.enter_changes();
        match written {
            Written::At(slot, meta) => Ok(Some((slot, meta))),
            Written::Raced => Err(Raced),
            Written::Full => {
                self.local.refused += 1;
                Ok(None)
            }
        }
    }

    /// Takes a NAT port for a peer's flow. Replicas that were cut off from each other may have given
    /// it to two flows, of which the later keeps it.
    fn reserve(
        &mut self,
        subject: &EntrySubject,
        reply: &RawEntry,
        record: &SyncRecord,
        meta: Meta,
    ) -> Result<bool, Raced> {
        let records = self.cx.records;
        let replies = records.table(reply.kind);
        let held = replies.locate(reply.owner, &reply.cells).and_then(|slot| replies.read(slot));
        let context_of = |holder: Meta| EntryContext { owner: holder.owner(), ..subject.context() };
        if let Some((holder, cells)) = held
            && (holder.owner(), cells) != (meta.owner(), reply.cells)
            && let Some(twin) = reply.kind.record_type().twin(&cells, &context_of(holder))
            && let Some(slot) = records.table(twin.kind).locate(twin.owner, &twin.cells)
            && let Some(mut rival) = self.look(self.local.position(twin.kind), slot)
            && (rival.cells, rival.meta.backend()) == (twin.cells, holder.backend())
            && let Some(rival_record) = self.record(&rival)
        {
            let claim =
                |of: &SyncRecord| (of.state.is_open(), !of.state.has_ended(), of.version, of.body);
            let gives_way = self.is_tentative(&rival) && !record.state.has_ended();
            if claim(&rival_record) > claim(record) && !gives_way {
                if !rival.view.is_told {
                    self.tell(&mut rival);
                }
                return Ok(false);
            }
            self.remove(&rival);
        }
        Ok(self.put(subject, reply, held.map(|(holder, _)| holder), meta)?.is_some())
    }
}
