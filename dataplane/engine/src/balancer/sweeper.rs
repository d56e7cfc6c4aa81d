//! Clears dead entries, a slice at a time. Lookups check entries themselves, so the sweep is only
//! what makes ids safe to reuse and keeps stamps from wrapping.

use std::time::Duration;

use crate::Time;
use crate::records::Kind;
use crate::steer::{Context, affinity, fragment};
use crate::table::Meta;

/// A sweep that has fallen behind catches up in slices of this many buckets, or in this many slices
/// if the tables are large.
const SLICE: usize = 1024;

pub struct Sweeper {
    period: Duration,
    /// The tables that any service has needed so far.
    pub kinds: Vec<Kind>,
    /// When this round started, and the oldest generation that was in use then.
    round: Option<(Time, u64)>,
    /// The buckets that this round has done, counted through all tables.
    done: usize,
}

impl Sweeper {
    pub fn new(period: Duration) -> Self {
        Self { period, kinds: Vec::new(), round: None, done: 0 }
    }

    /// Sweeps what is due. At the end of a round it returns a generation: no entry names an id
    /// that was retired up to then.
    pub fn tick(&mut self, cx: &Context, oldest_generation: u64) -> Option<u64> {
        let (started, generation) = *self.round.get_or_insert((cx.now, oldest_generation));
        let (elapsed, period) = (u128::from(cx.now.millis_since(started)), self.period.as_millis());
        let total: usize = self.kinds.iter().map(|&kind| cx.records.table(kind).buckets()).sum();
        let due = (total as u128 * elapsed.min(period) / period) as usize;
        let slice = self.done..due.clamp(self.done, self.done + SLICE.max(total / SLICE));
        self.done = slice.end;

        let mut first = 0;
        for &kind in &self.kinds {
            let table = cx.records.table(kind);
            let within = |bucket: usize| bucket.saturating_sub(first).min(table.buckets());
            table.sweep(within(slice.start)..within(slice.end), &|meta| is_dead(cx, kind, meta));
            first += table.buckets();
        }
        (self.done == total && elapsed >= period).then(|| {
            (self.round, self.done) = (None, 0);
            generation
        })
    }
}

pub fn is_dead(cx: &Context, kind: Kind, meta: Meta) -> bool {
    match kind {
        Kind::Fragments(_) => fragment::has_expired(meta, cx.second),
        Kind::Affinity(_) => !affinity::is_live(cx, meta),
        _ => cx.live(meta) == Ok(None),
    }
}
