//! Lists the connections, a slice of the tables at a time.

use std::net::SocketAddr;

use sidelane_api::messages::ConnectionRow;

use crate::conntrack::{BelongsTo, Feature, RawEntry, RecordKind, Shown, Tagged};
use crate::steer::sctp::SctpPath;
use crate::steer::{self, Context, EntrySubject, access};
use crate::table::{Cells, Meta};
use crate::wire::address::{Address, with_family};

/// The buckets that one step reads.
const SLICE: usize = 1024;

/// How far a walk through the tables has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    table: usize,
    bucket: usize,
}

impl Cursor {
    /// Visits the next slice of entries, unless their kind is not wanted. `None` at the end.
    pub(super) fn step(
        &mut self,
        cx: &Context,
        kinds: &[RecordKind],
        is_wanted: fn(RecordKind) -> bool,
        mut each: impl FnMut(RecordKind, Meta, Cells),
    ) -> Option<()> {
        let kind = *kinds.get(self.table)?;
        let table = cx.records.table(kind);
        let end = if is_wanted(kind) { table.buckets() } else { 0 };
        let buckets = self.bucket..end.min(self.bucket + SLICE);
        *self = match buckets.end < end {
            true => Self { bucket: buckets.end, ..*self },
            false => Self { table: self.table + 1, bucket: 0 },
        };
        table.for_each(buckets, &mut |meta, cells| each(kind, meta, cells));
        Some(())
    }
}

/// The next slice of the connections, which may be empty, or `None` at the end.
pub fn connections(
    cx: &Context,
    kinds: &[RecordKind],
    cursor: &mut Cursor,
) -> Option<Vec<ConnectionRow>> {
    let mut rows = Vec::new();
    visit_connections(cx, kinds, cursor, |row, _, _| rows.push(row))?;
    Some(rows)
}

pub(super) fn visit_connections(
    cx: &Context,
    kinds: &[RecordKind],
    cursor: &mut Cursor,
    mut each: impl FnMut(ConnectionRow, &EntrySubject, RawEntry),
) -> Option<()> {
    cursor.step(cx, kinds, RecordKind::lists_connections, |kind, meta, cells| {
        if let Some((subject, _)) = cx.subject(kind, meta)
            && let Some(shown) = kind.record_type().shown(&cells)
            && let Some(row) = with_family!(shown.client.address, |client| {
                row(cx, (kind, meta, &cells), &subject, &shown, client)
            })
        {
            each(row, &subject, RawEntry::new(kind, meta.owner(), cells));
        }
    })
}

fn row<A: Address>(
    cx: &Context,
    (kind, mut meta, cells): (RecordKind, Meta, &Cells),
    subject: &EntrySubject,
    shown: &Shown,
    client: A,
) -> Option<ConnectionRow> {
    let (frontend, client) = (subject.frontend?, Tagged { address: client, tag: shown.client.tag });
    let flow = client.flow_to(frontend.vip(), frontend.protocol);
    let egress = access::is_egress(kind, frontend, cells);
    // An entry may be left from before its service changed its mode, ports or prefixes.
    let listener = cx.tables.index.frontend_of(frontend.network, &flow);
    let is_served = listener.is_some_and(|it| it.id == frontend.id)
        || egress && subject.service.egress.is_some();
    (is_served && kind.serves(Feature::Tracking(frontend.tracking))).then_some(())?;
    access::check(cx, frontend, flow.source.into(), egress).ok()?;
    let (mut service, mut backend) = (subject.service, subject.backend);
    let mut nat_source = match shown.nat_source {
        Some(source) => {
            Some(source.narrow()?.flow_to(A::from_ip(subject.target()?)?, flow.protocol))
        }
        None => None,
    };
    // A path shows the state of its association, and the source of its leg.
    if kind.properties().belongs_to == BelongsTo::Association {
        let plan = steer::existing(cx, frontend, &flow, None).ok()??;
        ((service, backend), nat_source) = (cx.tables.backend(plan.backend)?, plan.translation());
        meta = SctpPath::new(cx, frontend, flow).known().ok()??.0;
    }
    Some(ConnectionRow {
        network: cx.tables.networks[frontend.network].config.name.clone(),
        service: service.config.name.clone(),
        protocol: frontend.protocol,
        client: flow.sender(),
        vip: SocketAddr::new(frontend.vip, flow.ports.destination()),
        backend: backend.name.clone(),
        state: frontend.lifetime.name_of(meta.state()).into(),
        idle_seconds: meta.age(cx.second),
        nat_source: nat_source.filter(|_| !egress).map(|to| to.sender()),
        egress,
    })
}
