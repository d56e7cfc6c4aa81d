//! A slow round through all entries. It makes the digests, refreshes the peers' copies of flows
//! that have fallen silent since they were told, and ends translations that can't work any more.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use sidelane_api::config::Mode;

use super::desk::{Desk, Sighting};
use super::names::digest_services;
use super::round::{Pace, Round, Step};
use super::wire::{Body, Record, Summary};
use crate::Time;

/// A lap takes this long, or longer to keep to the two rates.
const SHORTEST_LAP: Duration = Duration::from_secs(1);
const SLOTS_A_MS: u64 = 8000;
const RECORDS_A_MS: u64 = 100;
/// A timeout of fewer laps than this is too short to leave the refreshing of copies to the audit.
const BRIEF_LAPS: u32 = 6;
/// How long a silent peer's own address is believed to work.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(10);

pub struct Audit {
    round: Round,
    /// Of the last whole lap.
    pub summary: Summary,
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
        let (round, summary, addresses) = Default::default();
        Self {
            round,
            summary,
            is_fresh: false,
            flows: 0,
            records: 0,
            generation: 0,
            addresses,
            started: now,
        }
    }

    pub fn hear(&mut self, summary: &Summary, now: Time) {
        self.addresses.extend(summary.addresses.iter().map(|&address| (address, now)));
    }

    /// Does one step, if any is due.
    pub fn step(&mut self, desk: &mut Desk) -> bool {
        // Peers must hear of a new address before they get flows that are translated from it.
        if self.generation != desk.cx.tables.generation {
            let networks = desk.cx.tables.networks.iter();
            let own = networks.flat_map(|network| &network.config.addresses);
            self.summary.addresses = own.map(|address| address.addr()).collect();
        }
        let records = self.summary.records.max(self.records);
        let shortest_lap = SHORTEST_LAP.max(Duration::from_millis(records / RECORDS_A_MS));
        let pace = Pace { shortest_lap, slots_a_ms: SLOTS_A_MS };
        match self.round.next(&desk.books.ledgers, desk.cx.now, pace) {
            Step::NotDue => return false,
            Step::Slice(slice) => desk.survey(slice, |desk, sighting, record| {
                if self.is_stranded(desk, sighting, &record) {
                    desk.remove(sighting);
                } else if !record.state.is_closing() {
                    self.flows = self.flows.wrapping_add(sighting.subject.digest(&record.body));
                    self.records += 1;
                }
            }),
            Step::Finished => {
                let brief = BRIEF_LAPS * pace.period(&desk.books.ledgers);
                desk.books.brief_seconds = brief.as_secs() as u32;
                self.finish(desk);
            }
        }
        true
    }

    fn finish(&mut self, desk: &mut Desk) {
        let (tables, now) = (desk.cx.tables, desk.cx.now);
        self.is_fresh = true;
        self.summary.flows = std::mem::take(&mut self.flows);
        self.summary.records = std::mem::take(&mut self.records);
        if std::mem::replace(&mut self.generation, tables.generation) != tables.generation {
            self.summary.services = digest_services(tables);
        }
        self.addresses.retain(|_, heard| now.since(*heard) < ADDRESS_PATIENCE);
        desk.books.waiting.expire(now);
    }

    /// Whether replies go to the address of a replica that is gone. The client's packets would keep
    /// such an entry alive for ever, and itself from getting one that works.
    fn is_stranded(&self, desk: &Desk, sighting: &Sighting, record: &Record) -> bool {
        let (Body::Nat { source, .. } | Body::Leg { source, .. } | Body::LegReply { source, .. }) =
            record.body
        else {
            return false;
        };
        let service = sighting.subject.service;
        service.config.mode == Mode::FullNat
            && !desk.cx.tables.index.role(service.network, source.address).is_ours()
            && !self.addresses.contains_key(&source.address)
            && desk.cx.now.since(self.started) >= ADDRESS_PATIENCE
    }
}
