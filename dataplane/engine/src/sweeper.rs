//! Clears dead entries, a slice at a time. Lookups check entries themselves, so the sweep is what
//! makes ids safe to reuse, gives room back to its service, and keeps stamps from wrapping.

use std::ops::Range;
use std::time::Duration;

use crate::Time;
use crate::conntrack::{Expiry, LONGEST_TIMEOUT, RecordKind};
use crate::steer::{Context, access, association, limits};

const PERIOD: Duration = Duration::from_secs(20);
/// While a table is so full that dead entries may keep others from opening, or a service is near a
/// limit.
const HURRIED_PERIOD: Duration = Duration::from_secs(2);
/// While a replay's tables are nearly empty. A capture's days can pass in moments.
const LEISURELY_PERIOD: Duration = Duration::from_secs(6 * 60 * 60);
/// A sweep that has fallen behind catches up in slices of this many buckets, or in this many slices
/// if the tables are large.
const SLICE: usize = 1024;

pub struct Sweeper {
    is_live: bool,
    /// The tables that had spilled keys when the last round ended.
    spilled: Vec<RecordKind>,
    /// When this round started, and the oldest generation that was in use then.
    round: Option<(Time, u64)>,
    /// The buckets that this round has done, counted through all tables.
    done: usize,
    ticked: Option<Time>,
}

impl Sweeper {
    pub fn new(is_live: bool) -> Self {
        Self { is_live, spilled: Vec::new(), round: None, done: 0, ticked: None }
    }

    fn period(&self, cx: &Context) -> Duration {
        let (tables, capacity) = (cx.room.totals(), cx.room.capacity());
        match self.is_live {
            _ if cx.is_near_a_limit() => HURRIED_PERIOD,
            false if cx.tables.index.has_limits => PERIOD,
            true if tables.iter().any(|it| it.open > capacity - capacity / 16) => HURRIED_PERIOD,
            false if tables.iter().all(|it| it.flows() < capacity / 16) => LEISURELY_PERIOD,
            _ => PERIOD,
        }
    }

    /// Sweeps what is due. At the end of a round it returns a generation: no entry names an id
    /// that was retired up to then.
    pub fn tick(
        &mut self,
        cx: &Context,
        kinds: &[RecordKind],
        oldest_generation: u64,
    ) -> Option<u64> {
        let period = self.period(cx);
        let gap = cx.now.since(self.ticked.replace(cx.now).unwrap_or(cx.now));
        if gap >= if self.is_live { LEISURELY_PERIOD } else { period } {
            Self::sweep_after(cx, kinds, gap);
        }

        let (started, generation) = *self.round.get_or_insert((cx.now, oldest_generation));
        let (elapsed, period) = (u128::from(cx.now.millis_since(started)), period.as_millis());
        let total: usize = kinds.iter().map(|&kind| cx.records.table(kind).buckets()).sum();
        let due = (total as u128 * elapsed.min(period) / period) as usize;
        let slice = self.done..due.clamp(self.done, self.done + SLICE.max(total / SLICE));
        self.done = slice.end;

        let mut first = 0;
        for &kind in kinds.iter().filter(|_| !slice.is_empty()) {
            let table = cx.records.table(kind);
            let within = |bucket: usize| bucket.saturating_sub(first).min(table.buckets());
            let buckets = within(slice.start)..within(slice.end);
            sweep(cx, kind, buckets.clone(), false);
            if self.spilled.contains(&kind) {
                table.renew_marks(buckets, kind.keying());
            }
            first += table.buckets();
        }
        (self.done == total && elapsed >= period).then(|| {
            self.spilled = kinds.to_vec();
            self.spilled.retain(|&kind| cx.records.table(kind).age_marks());
            (self.round, self.done) = (None, 0);
            generation
        })
    }

    /// Sweeps everything at once, since the clock has leapt. After a leap beyond every timeout the
    /// stamps may have wrapped, and say nothing.
    fn sweep_after(cx: &Context, kinds: &[RecordKind], gap: Duration) {
        let are_all_dead = gap.as_secs() > LONGEST_TIMEOUT.into();
        // Entries with a fixed life are brief, and hold nobody's room.
        let can_wait = |kind: &RecordKind| {
            matches!(kind.properties().expiry, Expiry::Fixed(_)) && gap < 4 * LEISURELY_PERIOD
        };
        for &kind in kinds.iter().filter(|kind| !can_wait(kind)) {
            let buckets = 0..cx.records.table(kind).buckets();
            sweep(cx, kind, buckets, are_all_dead);
        }
    }
}

fn sweep(cx: &Context, kind: RecordKind, buckets: Range<usize>, are_all_dead: bool) {
    let expiry = kind.properties().expiry;
    let is_pressed = expiry == Expiry::ByState && cx.is_near_a_limit();
    let is_dead = |meta| {
        are_all_dead || cx.is_dead(expiry, meta) || is_pressed && limits::is_abandoned(cx, meta)
    };
    association::update(cx, kind, buckets.clone());
    if cx.tables.index.has_prefixes && kind.lists_connections() {
        cx.records.table(kind).for_each(buckets.clone(), &mut |meta, cells| {
            access::remove_if_shut_out(cx, kind, meta, cells);
        });
    }
    let removed = |meta| cx.count(kind.lists_connections().then_some(meta), None);
    cx.records.table(kind).sweep(buckets, &is_dead, &removed);
    cx.enter_changes();
}
