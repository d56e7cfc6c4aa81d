//! Lists the connections, a slice of the tables at a time.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use sidelane_api::config::Protocol;
use sidelane_api::messages::ConnectionRow;

use crate::conntrack::{RecordKind, Tagged};
use crate::steer::sctp::SctpPath;
use crate::steer::{self, Context};
use crate::table::{Meta, Table, Words};
use crate::wire::address::Address;

/// The buckets that one call of [`connections`] reads.
const SLICE: usize = 1024;

/// How far a listing of connections has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    table: usize,
    bucket: usize,
}

/// The next slice of the connections, which may be empty, or `None` at the end.
pub fn connections(
    cx: &Context,
    kinds: &[RecordKind],
    cursor: &mut Cursor,
) -> Option<Vec<ConnectionRow>> {
    let kind = *kinds.get(cursor.table)?;
    let end = cx.records.table(kind).buckets();
    let buckets = cursor.bucket..end.min(cursor.bucket + SLICE);
    let (v4, v6) = (cx.records.of::<Ipv4Addr>(), cx.records.of::<Ipv6Addr>());
    let rows = match kind {
        RecordKind::Flows(0) => Some(rows_of(cx, &v4.flows, &buckets, false)),
        RecordKind::Flows(_) => Some(rows_of(cx, &v6.flows, &buckets, false)),
        RecordKind::Nat(0) => Some(rows_of(cx, &v4.nat, &buckets, true)),
        RecordKind::Nat(_) => Some(rows_of(cx, &v6.nat, &buckets, true)),
        RecordKind::Paths(0) => Some(rows_of(cx, &v4.paths, &buckets, false)),
        RecordKind::Paths(_) => Some(rows_of(cx, &v6.paths, &buckets, false)),
        _ => None,
    };
    *cursor = match rows {
        Some(_) if buckets.end < end => Cursor { bucket: buckets.end, ..*cursor },
        _ => Cursor { table: cursor.table + 1, bucket: 0 },
    };
    Some(rows.unwrap_or_default())
}

fn rows_of<A: Address, V: Words>(
    cx: &Context,
    table: &Table<Tagged<A>, V>,
    buckets: &Range<usize>,
    is_nat: bool,
) -> Vec<ConnectionRow> {
    let row = |(client, meta, _): (Tagged<A>, Meta, V)| {
        let frontend = cx.live(meta).ok()??;
        let flow = client.flow_to(frontend.vip(), frontend.protocol);
        // An entry may be left from before its service changed its mode or ports.
        let suits_mode = frontend.protocol == Protocol::Sctp || is_nat == frontend.mode.is_nat();
        cx.tables
            .index
            .frontend_of(frontend.network, &flow)
            .filter(|current| suits_mode && current.id == frontend.id)?;
        let course = steer::existing(cx, frontend, &flow, None).ok()??;
        let (service, backend) = cx.tables.backend(course.backend)?;
        let meta = match frontend.protocol {
            Protocol::Sctp => SctpPath::new(cx, frontend, flow).known().ok()??.0,
            _ => meta,
        };
        Some(ConnectionRow {
            network: cx.tables.networks[frontend.network].config.name.clone(),
            service: service.config.name.clone(),
            protocol: frontend.protocol,
            client: flow.sender(),
            vip: SocketAddr::new(frontend.vip, flow.ports.destination()),
            backend: backend.name.clone(),
            state: frontend.lifetime.name_of(meta.state()).into(),
            idle_seconds: meta.age(cx.second),
            nat_source: course.translation().map(|to| to.sender()),
        })
    };
    table.entries(buckets.clone()).filter_map(row).collect()
}
