//! Checks of where things stand, and of the rules that use it.

use std::collections::HashSet;
use std::fmt::Display;

use super::service::TIMEOUTS;
use super::{Findings, Problem, repeats};
use crate::config::{ClientPlace, Locality, Service, Topology, UnknownClient};

/// In one service. A new flow may try them all.
const MAX_RULES: usize = 8;

/// Checks a network's clients. Keys start with `list`.
pub fn clients(list: &str, clients: &[ClientPlace]) -> Vec<Problem> {
    let mut found = Findings::default();
    for (index, client) in clients.iter().enumerate() {
        topology(format_args!("{list}[{index}].topology"), &client.topology, &mut found);
        let address = client.prefix.addr();
        if address.to_canonical() != address {
            found.address(format_args!("{list}[{index}].prefix"), address);
        }
    }
    for (index, prefix) in repeats(clients.iter().map(|client| client.prefix.trunc())) {
        let cause = format_args!("{prefix} is listed twice");
        found.add(format_args!("{list}[{index}].prefix"), cause, "give it all its labels at once");
    }
    found.0
}

pub(super) fn topology(key: impl Display, topology: &Topology, found: &mut Findings) {
    for (label, value) in topology {
        found.name(&key, label);
        // Kubernetes lets a label's value be empty.
        if !value.is_empty() {
            found.name(&key, value);
        }
    }
}

pub(super) fn service(service: &Service, found: &mut Findings) {
    if let Some(timeout) = service.affinity {
        if !TIMEOUTS.contains(&timeout.0) {
            found.add("affinity", format_args!("{timeout} is out of range"), "use 1s to 5d");
        }
        if !service.tracking() {
            let cause = "affinity is kept in the connection table";
            found.add("affinity", cause, "remove `tracking: false`, or use `hash: source` instead");
        }
    }
    if service.locality.len() > MAX_RULES {
        let cause = format_args!("there are {} rules", service.locality.len());
        found.add("locality", cause, format_args!("give a service at most {MAX_RULES}"));
    }
    for (index, each) in service.locality.iter().enumerate().take(MAX_RULES) {
        match service.locality.len() {
            1 => rule("locality", service, each, found),
            _ => rule(&format!("locality[{index}]"), service, each, found),
        }
    }
}

fn rule(at: &str, service: &Service, rule: &Locality, found: &mut Findings) {
    found.name(format_args!("{at}.key"), &rule.key);
    let vips: HashSet<_> = service.vips.iter().collect();
    for (index, vip) in rule.vips.iter().enumerate().filter(|(_, vip)| !vips.contains(vip)) {
        let cause = format_args!("{vip} is not a VIP of service `{}`", service.name);
        let remedy = "name some of its `vips`, or none for all";
        found.add(format_args!("{at}.vips[{index}]"), cause, remedy);
    }
    if rule.external && rule.unknown != UnknownClient::Here {
        let cause = "the rule is for clients of unknown place, and gives them none";
        found.add(format_args!("{at}.external"), cause, "add `unknown: here`");
    }
}
