//! Forgets connections at an operator's word, so that their next packets choose again.

use std::collections::HashSet;
use std::net::IpAddr;

use sidelane_api::filter::ConnectionFilter;

use super::connections::{Cursor, visit_connections};
use crate::conntrack::{BelongsTo, Body, RawEntry, RecordKind, Syncing};
use crate::steer::{Context, EntrySubject};
use crate::table::Meta;

/// How far a flush has come.
#[derive(Default)]
pub struct Flush {
    pub connections: u64,
    /// The first pass goes through the connections.
    listing: Cursor,
    /// An association goes whole: a tag or another path would bring back one that was flushed.
    associations: HashSet<u64>,
    /// The second pass removes those associations' entries from every table.
    purging: Cursor,
}

/// Does the next slice of a flush. Returns false at the end.
pub fn flush(
    cx: &Context,
    kinds: &[RecordKind],
    flush: &mut Flush,
    filter: &ConnectionFilter,
) -> bool {
    let Flush { connections, listing, associations, purging } = flush;
    let listed = visit_connections(cx, kinds, listing, |row, subject, entry| {
        if filter.admits(&row) {
            *connections += 1;
            forget_affinity(cx, subject, row.client.ip());
            match entry.kind.record_type().association(&entry.cells) {
                Some(id) => _ = associations.insert(id),
                None => {
                    remove(cx, &entry);
                    entry.twin(&subject.context()).inspect(|twin| remove(cx, twin));
                }
            }
        }
    });
    let has_more = listed.is_some() || purge(cx, kinds, purging, associations);
    cx.enter_changes();
    has_more
}

/// Removes the associations' entries from the next slice. Returns false at the end.
fn purge(cx: &Context, kinds: &[RecordKind], cursor: &mut Cursor, ids: &HashSet<u64>) -> bool {
    let is_of_associations = |kind: RecordKind| {
        matches!(kind.properties().belongs_to, BelongsTo::Association | BelongsTo::AssociationGroup)
    };
    let each = |kind: RecordKind, meta: Meta, cells| {
        if kind.record_type().association(&cells).is_some_and(|id| ids.contains(&id)) {
            remove(cx, &RawEntry::new(kind, meta.owner(), cells));
        }
    };
    !ids.is_empty() && cursor.step(cx, kinds, is_of_associations, each).is_some()
}

/// The client's affinity would lead the flow straight back to its backend.
fn forget_affinity(cx: &Context, subject: &EntrySubject, client: IpAddr) {
    let of_service = EntrySubject { frontend: None, ..*subject };
    of_service.entry_of(Body::Affinity { client }).inspect(|entry| remove(cx, entry));
}

/// Here, and with flow sync on the other replicas.
fn remove(cx: &Context, &RawEntry { kind, owner, ref cells }: &RawEntry) {
    if let Some((meta, cells)) = cx.records.table(kind).take(owner, cells) {
        cx.count(kind.lists_connections().then_some(meta), None);
        if kind.properties().syncing != Syncing::Never {
            cx.send_queue.note_flushed(kind, meta, cells);
        }
    }
}
