//! Packs records into frames.

use rustc_hash::FxHashMap;

use super::message::{RecordBatch, SyncMessage, SyncRecord};
use super::names::origin_of;
use crate::steer::EntrySubject;

/// The records of one frame.
const BATCH: usize = 2048;

/// Records on their way into frames, all from one snapshot.
#[derive(Default)]
pub struct BatchWriter {
    batch: RecordBatch,
    /// Positions in the batch's origins, by the ids of frontend and backend.
    positions: FxHashMap<(Option<u32>, u32), u32>,
    frames: Vec<RecordFrame>,
}

pub struct RecordFrame {
    pub bytes: Vec<u8>,
    pub records: usize,
}

impl BatchWriter {
    pub fn add(&mut self, subject: &EntrySubject, record: SyncRecord) {
        let ids = (subject.frontend.map(|frontend| frontend.id), subject.backend.id);
        let origin = *self.positions.entry(ids).or_insert_with(|| {
            self.batch.origins.push(origin_of(subject));
            self.batch.origins.len() as u32 - 1
        });
        self.batch.records.push(SyncRecord { origin, ..record });
        if self.batch.records.len() == BATCH {
            self.seal();
        }
    }

    fn seal(&mut self) {
        let (records, batch) = (self.batch.records.len(), std::mem::take(&mut self.batch));
        self.positions.clear();
        self.frames.push(RecordFrame { bytes: SyncMessage::Records(batch).frame(), records });
    }

    pub fn take(&mut self) -> Vec<RecordFrame> {
        if !self.batch.records.is_empty() {
            self.seal();
        }
        std::mem::take(&mut self.frames)
    }
}
