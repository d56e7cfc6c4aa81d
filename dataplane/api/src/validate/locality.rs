//! Checks of where things stand, and of the rules that use it.

use std::collections::HashSet;

use super::service::TIMEOUTS;
use super::{Problem, Problems, repeats};
use crate::config::{ClientPlace, Locality, Service, Topology, UnknownClient};
use crate::key;

/// In one service. A new flow may try them all.
const MAX_RULES: usize = 8;

/// Checks a network's clients. Keys start with `list`.
pub fn clients(list: &'static str, clients: &[ClientPlace]) -> Vec<Problem> {
    let mut found = Problems::default();
    for (index, client) in clients.iter().enumerate() {
        found.under(key!({ list }[index]), |found| topology(&client.topology, found));
        let address = client.prefix.addr();
        if address.to_canonical() != address {
            found.address(key!({ list }[index].prefix), address);
        }
    }
    for (index, prefix) in repeats(clients.iter().map(|client| client.prefix.trunc())) {
        let cause = format_args!("{prefix} is listed twice");
        found.add(key!({ list }[index].prefix), cause, "give it all its labels at once");
    }
    found.0
}

pub(super) fn topology(topology: &Topology, found: &mut Problems) {
    for (label, value) in topology {
        found.name("topology", label);
        // Kubernetes lets a label's value be empty.
        if !value.is_empty() {
            found.name("topology", value);
        }
    }
}

pub(super) fn service(service: &Service, found: &mut Problems) {
    if let Some(timeout) = service.affinity {
        if !TIMEOUTS.contains(&timeout.0) {
            found.add("affinity", format_args!("{timeout} is out of range"), "use 1s to 5d");
        }
        if !service.tracking() {
            let cause = "affinity is kept in the connection table";
            found.add("affinity", cause, "remove `tracking: false`, or use `hash: source` instead");
        }
    }
    found.count("locality", "rules", service.locality.len(), MAX_RULES);
    for (index, each) in service.locality.iter().enumerate().take(MAX_RULES) {
        match service.locality.len() {
            1 => found.under("locality", |found| rule(service, each, found)),
            _ => found.under(key!(locality[index]), |found| rule(service, each, found)),
        }
    }
}

fn rule(service: &Service, rule: &Locality, found: &mut Problems) {
    found.name("key", &rule.key);
    let vips: HashSet<_> = service.vips.iter().collect();
    for (index, vip) in rule.vips.iter().enumerate().filter(|(_, vip)| !vips.contains(vip)) {
        let cause = format_args!("{vip} is not a VIP of service `{}`", service.name);
        let remedy = "name some of its `vips`, or none for all";
        found.add(key!(vips[index]), cause, remedy);
    }
    if rule.external && rule.unknown != UnknownClient::Here {
        let cause = "the rule is for clients of unknown place, and gives them none";
        found.add("external", cause, "add `unknown: here`");
    }
}
