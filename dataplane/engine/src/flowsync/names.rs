//! Between this replica's ids and the names that all replicas share.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rustc_hash::FxHashMap;
use sidelane_api::config::Protocol;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::message::{Body, RecordBatch, RecordOrigin, SyncMessage, SyncRecord};
use crate::snapshot::{Backend, Frontend, Service, Tables};
use crate::wire::address::family;
use crate::wire::transport::number;

/// The records of one frame.
const BATCH: usize = 2048;

/// What all replicas know a frontend of a service by.
fn name_of(frontend: &Frontend) -> (IpAddr, u8) {
    (frontend.vip, number(frontend.protocol))
}

/// What an entry's ids stand for here.
#[derive(Clone, Copy)]
pub struct EntrySubject<'a> {
    pub service: &'a Service,
    /// Absent for a record of the whole service.
    pub frontend: Option<&'a Frontend>,
    pub backend: &'a Backend,
}

impl EntrySubject<'_> {
    pub fn owner(&self) -> u32 {
        self.frontend.map_or(self.service.id, |frontend| frontend.id)
    }

    /// The backend's address, if flows are translated to it.
    pub fn target(&self) -> Option<IpAddr> {
        let frontend = self.frontend.filter(|frontend| frontend.mode.is_nat())?;
        self.backend.targets[family(frontend.vip)]?.address
    }

    fn origin(&self) -> RecordOrigin {
        RecordOrigin {
            service: self.service.config.name.clone(),
            association_group: self.service.config.association_group.clone(),
            frontend: self.frontend.map(name_of),
            backend: self.backend.name.clone(),
            target: self.target(),
        }
    }

    /// A record's part in the digest of flows.
    pub fn digest(&self, body: &Body) -> u64 {
        // The other records pass from frontend to frontend as an association uses its paths.
        let is_of_frontend =
            matches!(body, Body::Flow { .. } | Body::Nat { .. } | Body::Path { .. });
        let frontend = self.frontend.filter(|_| is_of_frontend).map(name_of);
        let mut buffer = [0; 128];
        let bytes = postcard::to_slice(&(frontend, body), &mut buffer).expect("bodies are short");
        xxh3_64_with_seed(bytes, xxh3_64_with_seed(self.backend.name.as_bytes(), 0))
    }
}

/// The services of one snapshot by name.
#[derive(Default)]
pub struct ServicesByName {
    services: FxHashMap<String, u32>,
    /// The scopes of association groups.
    groups: FxHashMap<String, u32>,
}

impl ServicesByName {
    pub fn new(tables: &Tables) -> Self {
        let mut names = Self::default();
        for service in tables.services.iter().flatten() {
            names.services.insert(service.config.name.clone(), service.id);
            let group = service.config.association_group.clone();
            names.groups.extend(group.map(|group| (group, service.scope)));
        }
        names
    }

    pub fn find<'a>(&self, tables: &'a Tables, origin: &RecordOrigin) -> Option<EntrySubject<'a>> {
        let service = tables.service(*self.services.get(&origin.service)?);
        let frontend = match origin.frontend {
            Some(wanted) if service.config.tracking() => {
                Some(service.frontends.iter().find(|each| name_of(each) == wanted)?)
            }
            None if service.config.affinity.is_some() => None,
            _ => return None,
        };
        let subject =
            EntrySubject { service, frontend, backend: service.backend_named(&origin.backend)? };
        (subject.target() == origin.target).then_some(subject)
    }

    /// A service that shares the origin's associations. This replica may be on only one of the
    /// networks that their paths take.
    pub fn find_in_group<'a>(
        &self,
        tables: &'a Tables,
        origin: &RecordOrigin,
    ) -> Option<EntrySubject<'a>> {
        let scope = *self.groups.get(origin.association_group.as_ref()?)?;
        tables.index.scope(scope).iter().map(|&id| tables.service(id)).find_map(|service| {
            let frontend = service.frontends.iter().find(|each| each.protocol == Protocol::Sctp)?;
            let backend = service.backend_named(&origin.backend)?;
            Some(EntrySubject { service, frontend: Some(frontend), backend })
        })
    }
}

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
            self.batch.origins.push(subject.origin());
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

/// A digest of what decides where new flows go.
pub fn digest_services(tables: &Tables) -> u64 {
    let digest = |service: &Service| {
        let config = &service.config;
        let mut vips = config.vips.clone();
        vips.sort();
        let ports = config
            .ports
            .iter()
            .map(|each| (number(each.protocol), each.port.first, each.port.last, each.target_port));
        let mut ports: Vec<_> = ports.collect();
        ports.sort();
        let backends = service.backends.iter().map(|backend| {
            let config = &config.backends[backend.position];
            let weight = if backend.takes_new_flows { config.weight() } else { 0 };
            (&backend.name, &config.addresses, weight, &config.group)
        });
        let groups = config.groups.iter().map(|group| (&group.name, group.weight.unwrap_or(1)));
        let facts = (
            (&config.name, vips, ports, config.mode.to_string(), config.hash.to_string()),
            (backends.collect::<Vec<_>>(), groups.collect::<BTreeSet<_>>()),
        );
        let bytes = postcard::to_extend(&facts, Vec::new()).expect("a vector can grow");
        xxh3_64_with_seed(&bytes, service.hash_seed)
    };
    tables.services.iter().flatten().fold(0, |sum, service| sum.wrapping_add(digest(service)))
}
