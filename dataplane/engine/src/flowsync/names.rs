//! Between this replica's ids and the names that all replicas share.

use std::net::IpAddr;

use rustc_hash::FxHashMap;
use sidelane_api::config::Protocol;

use super::message::RecordOrigin;
use crate::snapshot::{Frontend, Tables, Tracking};
use crate::steer::EntrySubject;
use crate::wire::transport::number;

/// Bits that are flipped in the protocol's number, for the further frontends of a VIP.
const INNER: u8 = 0x40;
const EGRESS: u8 = 0x80;

/// What all replicas know a frontend of a service by.
pub fn name_of(frontend: &Frontend) -> (IpAddr, u8) {
    let mark = match frontend.tracking {
        Tracking::Egress => EGRESS,
        _ if frontend.is_inner() => INNER,
        _ => 0,
    };
    (frontend.vip, number(frontend.protocol) ^ mark)
}

pub fn origin_of(subject: &EntrySubject) -> RecordOrigin {
    RecordOrigin {
        service: subject.service.config.name.clone(),
        association_group: subject.service.config.association_group.clone(),
        frontend: subject.frontend.map(name_of),
        backend: subject.backend.name.clone(),
        target: subject.target(),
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
