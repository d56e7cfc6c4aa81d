//! A slow scan through all entries. It makes the digests, refreshes the peers' copies of flows
//! that have fallen silent since they were told, and ends translations that can't work any more.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use sidelane_api::config::Mode;

use super::context::{LiveEntry, SyncContext};
use super::digest::{digest_record, digest_services};
use super::message::{SyncRecord, TableSummary};
use super::scan::{PacedScan, ScanPace, ScanStep};
use crate::Time;

/// A lap takes this long, or longer to keep to the two rates.
const SHORTEST_LAP: Duration = Duration::from_secs(1);
const SLOTS_A_MS: u64 = 8000;
const RECORDS_A_MS: u64 = 100;
/// A timeout of fewer laps than this is too short to leave the refreshing of copies to the audit.
const BRIEF_LAPS: u32 = 6;
/// How long a silent peer's own address is believed to work.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Audit {
    scan: PacedScan,
    /// Of the last whole lap.
    pub summary: TableSummary,
    /// A lap has ended since this was last cleared.
    pub is_fresh: bool,
    /// This lap's digest and count so far.
    flows: u64,
    records: u64,
    /// Of the snapshot that the summary describes.
    generation: u64,
    /// When each of the peers' own addresses was last heard of.
    addresses: BTreeMap<IpAddr, Time>,
    started: Time,
}

impl Audit {
    pub fn new(now: Time) -> Self {
        Self { started: now, ..Self::default() }
    }

    pub fn hear(&mut self, summary: &TableSummary, now: Time) {
        self.addresses.extend(summary.addresses.iter().map(|&address| (address, now)));
    }

    /// Does one step, if any is due.
    pub fn step(&mut self, sync: &mut SyncContext) -> bool {
        // Peers must hear of a new address before they get flows that are translated from it.
        if self.generation != sync.cx.tables.generation {
            let networks = sync.cx.tables.networks.iter();
            let own = networks.flat_map(|network| &network.config.addresses);
            self.summary.addresses = own.map(|address| address.addr()).collect();
        }
        let records = self.summary.records.max(self.records);
        let shortest_lap = SHORTEST_LAP.max(Duration::from_millis(records / RECORDS_A_MS));
        let pace = ScanPace { shortest_lap, slots_a_ms: SLOTS_A_MS };
        match self.scan.next(&sync.local.shadows, sync.cx.now, pace) {
            ScanStep::NotDue => return false,
            ScanStep::Slice(slice) => sync.survey(slice, |sync, live, record| {
                if self.is_stranded(sync, live, &record) {
                    sync.remove(live);
                } else if !record.state.is_closing() {
                    self.flows =
                        self.flows.wrapping_add(digest_record(&live.subject, &record.body));
                    self.records += 1;
                }
            }),
            ScanStep::Finished => {
                let brief = BRIEF_LAPS * pace.period(&sync.local.shadows);
                sync.local.brief_seconds = brief.as_secs() as u32;
                self.finish(sync);
            }
        }
        true
    }

    fn finish(&mut self, sync: &mut SyncContext) {
        let (tables, now) = (sync.cx.tables, sync.cx.now);
        self.is_fresh = true;
        self.summary.flows = std::mem::take(&mut self.flows);
        self.summary.records = std::mem::take(&mut self.records);
        if std::mem::replace(&mut self.generation, tables.generation) != tables.generation {
            self.summary.services = digest_services(tables);
        }
        self.addresses.retain(|_, heard| now.since(*heard) < ADDRESS_PATIENCE);
        sync.local.pending.expire(now);
    }

    /// Whether replies go to the address of a replica that is gone. The client's packets would keep
    /// such an entry alive for ever, and itself from getting one that works.
    fn is_stranded(&self, sync: &SyncContext, live: &LiveEntry, record: &SyncRecord) -> bool {
        let Some(source) = record.body.nat_source() else {
            return false;
        };
        let service = live.subject.service;
        service.config.mode == Mode::FullNat
            && !sync.cx.tables.index.role(service.backend_network, source.address).is_ours()
            && !self.addresses.contains_key(&source.address)
            && sync.cx.now.since(self.started) >= ADDRESS_PATIENCE
    }
}
