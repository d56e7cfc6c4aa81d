//! How full the tables are, by a sample of their live entries.

use std::cell::Cell;

use sidelane_api::messages::TableRow;

use crate::conntrack::RecordKind;
use crate::steer::Context;

/// The hash spreads entries evenly, so a table's start stands for all of it. Reading ends after
/// this many entries, which tell within 2% or so, or after this many buckets.
const ENOUGH_ENTRIES: u64 = 4096;
const ENOUGH_BUCKETS: usize = 1 << 16;
const STEP: usize = 1024;

/// One row for each table in use.
pub fn fill(cx: &Context, kinds: &[RecordKind]) -> Vec<TableRow> {
    let row = |&kind: &RecordKind| {
        let (table, live) = (cx.records.table(kind), Cell::new(0));
        let (all, mut read) = (table.buckets(), 0);
        while read < all.min(ENOUGH_BUCKETS) && live.get() < ENOUGH_ENTRIES {
            let slice = read..all.min(read + STEP);
            read = slice.end;
            // Removing is left to the sweeper, so that asking changes nothing.
            table.inspect(slice, &|meta| {
                live.set(live.get() + u64::from(!cx.is_dead(kind.properties().expiry, meta)));
            });
        }
        TableRow {
            name: kind.name(),
            entries: live.get() * all as u64 / read as u64,
            is_estimate: read < all,
            capacity: table.capacity() as u64,
        }
    };
    kinds.iter().filter(|kind| kind.properties().is_saved).map(row).collect()
}
