//! Records that name a service or backend of which this replica hasn't heard yet.

use std::collections::BTreeMap;
use std::time::Duration;

use super::message::{RecordOrigin, SyncRecord};
use crate::Time;

const MOST_RECORDS: usize = 1 << 16;
const MOST_ORIGINS: usize = 1 << 12;
/// Most that wait this long are of a backend that is gone, and not of one that is to come.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct PendingRecords {
    records: Vec<(SyncRecord, Time)>,
    /// Some records were given up, so a snapshot is needed if the origin becomes known.
    has_lost: bool,
}

impl PendingRecords {
    /// The records, older by the time that they have waited.
    pub fn records(self, now: Time) -> impl Iterator<Item = SyncRecord> {
        self.records.into_iter().map(move |(record, since)| {
            let waited = now.since(since).as_secs() as u32;
            SyncRecord { age: record.age.saturating_add(waited), ..record }
        })
    }
}

#[derive(Default)]
pub struct PendingImports {
    queues: BTreeMap<RecordOrigin, PendingRecords>,
    count: usize,
    /// Records were given up without a note of their origin.
    has_lost: bool,
}

impl PendingImports {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn push(&mut self, origin: &RecordOrigin, record: SyncRecord, now: Time) {
        if !self.queues.contains_key(origin) {
            if self.queues.len() == MOST_ORIGINS {
                self.has_lost = true;
                return;
            }
            self.queues.insert(origin.clone(), PendingRecords::default());
        }
        let queue = self.queues.get_mut(origin).expect("it was just made");
        if self.count < MOST_RECORDS {
            queue.records.push((record, now));
            self.count += 1;
        } else {
            queue.has_lost = true;
        }
    }

    /// Takes out the origins that have become known, and tells whether any records were lost that
    /// may be of use now.
    pub fn release(
        &mut self,
        is_known: impl Fn(&RecordOrigin) -> bool,
    ) -> (Vec<(RecordOrigin, PendingRecords)>, bool) {
        let known: Vec<_> = self.queues.extract_if(.., |origin, _| is_known(origin)).collect();
        self.count -= known.iter().map(|(_, queue)| queue.records.len()).sum::<usize>();
        let has_lost = known.iter().any(|(_, queue)| queue.has_lost);
        (known, std::mem::take(&mut self.has_lost) || has_lost)
    }

    pub fn expire(&mut self, now: Time) {
        for queue in self.queues.values_mut() {
            let old = queue.records.partition_point(|(_, at)| now.since(*at) > PATIENCE);
            if old > 0 {
                queue.records = queue.records.split_off(old);
                (queue.has_lost, self.count) = (true, self.count - old);
            }
        }
        if self.queues.len() == MOST_ORIGINS {
            self.queues.retain(|_, queue| !queue.records.is_empty());
            self.has_lost = true;
        }
    }
}
