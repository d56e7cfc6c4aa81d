//! The digests by which replicas see whether they agree. Every release must work them out alike.

use std::collections::BTreeSet;

use sidelane_api::messages::Digests;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::message::TableSummary;
use super::names::name_of;
use crate::conntrack::Body;
use crate::snapshot::{Service, Tables};
use crate::steer::EntrySubject;
use crate::wire::transport::number;

/// A record's part in the digest of flows.
pub fn digest_record(subject: &EntrySubject, body: &Body) -> u64 {
    // The other records pass from frontend to frontend as an association uses its paths.
    let frontend = subject.frontend.filter(|_| body.properties().is_connection).map(name_of);
    let mut buffer = [0; 128];
    let bytes = postcard::to_slice(&(frontend, body), &mut buffer).expect("bodies are short");
    xxh3_64_with_seed(bytes, xxh3_64_with_seed(subject.backend.name.as_bytes(), 0))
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

pub fn digests(summary: &TableSummary) -> Digests {
    Digests {
        services: format!("{:016x}", summary.services),
        flows: format!("{:016x}", summary.flows),
        records: summary.records,
    }
}
