//! Forgets connections at an operator's word, so that their next packets choose again.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use sidelane_api::config::Protocol;
use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::ConnectionRow;

use super::{Cursor, connections};
use crate::conntrack::RecordKind;
use crate::steer::{self, Context, affinity, nat};
use crate::table::{Entry, Meta, Place, Table, Words};
use crate::wire::address::{Address, with_family};
use crate::wire::transport::{Flow, Ports};

/// The buckets that one call reads.
const SLICE: usize = 4096;

/// How far a flush has come.
#[derive(Default)]
pub struct Flush {
    pub connections: u64,
    /// The first pass goes through the connections.
    listing: Cursor,
    /// An association goes whole: a tag or another path would bring back one that was flushed.
    associations: HashSet<u64>,
    /// The second pass removes those associations' entries from every table.
    table: usize,
    bucket: usize,
}

/// Does the next slice of a flush. Returns false at the end.
pub fn flush(
    cx: &Context,
    kinds: &[RecordKind],
    flush: &mut Flush,
    filter: &ConnectionFilter,
) -> bool {
    if let Some(rows) = connections(cx, kinds, &mut flush.listing) {
        for row in rows.iter().filter(|row| filter.admits(row)) {
            let done = with_family!(row.client.ip(), |client| forget(cx, row, client, flush));
            flush.connections += u64::from(done.is_some());
        }
        cx.enter_changes();
        return true;
    }
    let Some(&kind) = kinds.get(flush.table).filter(|_| !flush.associations.is_empty()) else {
        return false;
    };
    let (records, end) = (cx.records, cx.records.table(kind).buckets());
    let slice = flush.bucket..end.min(flush.bucket + SLICE);
    (flush.table, flush.bucket) =
        if slice.end < end { (flush.table, slice.end) } else { (flush.table + 1, 0) };
    let purge = Purge { cx, kind, slice, associations: &flush.associations };
    match kind {
        RecordKind::Paths(0) => purge.of(&records.of::<Ipv4Addr>().paths, |_, it| it.id),
        RecordKind::Paths(_) => purge.of(&records.of::<Ipv6Addr>().paths, |_, it| it.id),
        RecordKind::Tags => purge.of(&records.tags, |_, claim| claim.association.id),
        RecordKind::Addresses => purge.of(&records.addresses, |_, claim| claim.association.id),
        RecordKind::Legs => purge.of(&records.legs, |(id, _), _| id),
        RecordKind::LegReplies => purge.of(&records.leg_replies, |_, (_, id)| id),
        _ => {}
    }
    cx.enter_changes();
    true
}

struct Purge<'a> {
    cx: &'a Context<'a>,
    kind: RecordKind,
    slice: Range<usize>,
    associations: &'a HashSet<u64>,
}

impl Purge<'_> {
    fn of<K: Words, V: Words>(self, table: &Table<K, V>, id: fn(K, V) -> u64) {
        for (key, meta, value) in table.entries(self.slice) {
            if self.associations.contains(&id(key, value)) {
                let place = table.place(self.kind.keying().owner(meta), key);
                remove_everywhere(self.cx, self.kind, table, place);
            }
        }
    }
}

fn forget<A: Address>(
    cx: &Context,
    row: &ConnectionRow,
    source: A,
    flush: &mut Flush,
) -> Option<()> {
    let flow = Flow {
        source,
        destination: A::from_ip(row.vip.ip())?,
        ports: Ports::new(row.client.port(), row.vip.port()),
        protocol: row.protocol,
    };
    let network = cx.tables.networks.named(&row.network)?.id;
    let frontend = cx.tables.index.frontend_of(network, &flow)?;
    // The client's affinity would lead the flow straight back to its backend.
    let own = cx.records.of::<A>();
    remove_everywhere(
        cx,
        RecordKind::Affinity(A::FAMILY),
        &own.affinity,
        affinity::place(cx, frontend.service, source),
    );
    if row.protocol == Protocol::Sctp {
        flush
            .associations
            .insert(cx.records.of().paths.place_of(frontend.id, &flow).find()?.value.id);
    } else if let Some(translated) = steer::existing(cx, frontend, &flow, None).ok()??.translation()
    {
        remove_everywhere(
            cx,
            RecordKind::Nat(A::FAMILY),
            &own.nat,
            cx.records.of().nat.place_of(frontend.id, &flow),
        );
        remove(nat::reply_place(cx, network, &translated));
    } else {
        let place = cx.records.of().flows.place_of(frontend.id, &flow);
        remove_everywhere(cx, RecordKind::Flows(A::FAMILY), &own.flows, place);
    }
    Some(())
}

/// Here, and with flow sync on the other replicas.
fn remove_everywhere<K: Words, V: Words>(
    cx: &Context,
    kind: RecordKind,
    table: &Table<K, V>,
    place: Place<K, V>,
) {
    let key = place.key();
    if let Some((meta, value)) = remove(place) {
        cx.count(kind.lists_connections().then_some(meta), None);
        cx.send_queue.note_flushed(kind, meta, table.to_cells(key, value));
    }
}

fn remove<K: Words, V: Words>(place: Place<K, V>) -> Option<(Meta, V)> {
    std::iter::from_fn(|| place.find()).find(Entry::remove).map(|entry| (entry.meta, entry.value))
}
