//! Finds contradictions in a configuration that parsed.

mod access;
mod bgp;
mod conflicts;
mod egress;
mod health;
mod key;
mod locality;
mod networks;
mod problem;
mod reach;
mod service;
mod sync;

use std::collections::HashSet;
use std::fmt::Display;
use std::net::IpAddr;

pub use access::MAX_PREFIXES;
pub use conflicts::{conflicts, same_front};
pub use egress::ambiguous_egress;
pub use health::health_check;
pub use key::{KeyPath, KeyStep};
pub use locality::clients;
pub use networks::{attachments, networks};
pub use problem::{MOST_PROBLEMS, Problem, abridged, legible};
pub use reach::reach;
pub use service::service;
pub use sync::{check_peers, host_and_port};

use crate::config::{Config, Mac, Network, Service};
use crate::key;

pub const MAX_NETWORKS: usize = 4_000;
/// In one service.
pub const MAX_BACKENDS: usize = 65_535;
/// In one network, for each address family.
pub const MAX_NAT_ADDRESSES: usize = 256;
pub const MAX_CONNECTIONS: u64 = 1_000_000_000;

/// Checks a whole configuration.
pub fn config(config: &Config) -> Vec<Problem> {
    let mut found = Problems::default();
    settings(config, &mut found);
    ports(config, &mut found);
    let mut problems = found.0;
    problems.extend(networks(&config.networks));
    if !config.ports.is_empty() {
        let names: Vec<&str> = config.ports.iter().map(|port| port.name.as_str()).collect();
        problems.extend(attachments(&names, &config.networks));
    }
    problems.extend(services("services", &config.networks, &config.services));
    problems.extend(conflicts(&config.networks, config.services.iter()));
    problems.extend(reach(config));
    problems.extend(ambiguous_egress(&config.networks, config.services.iter()));
    problems.extend(access::unequal_quotas(config));
    problems
}

/// Checks each service by itself. Keys start with `list`.
pub fn services(list: &'static str, networks: &[Network], services: &[Service]) -> Vec<Problem> {
    let check = |(index, each)| {
        let own = service(networks, each).into_iter();
        own.map(move |problem| problem.under(key!({ list }[index])))
    };
    services.iter().enumerate().flat_map(check).take(MOST_PROBLEMS + 1).collect()
}

fn settings(config: &Config, found: &mut Problems) {
    if let Some(version) = config.version.filter(|&version| version != 1) {
        found.add(
            "version",
            format_args!("version {version} is not known to this release"),
            "write `version: 1`, or use the release that the file was written for",
        );
    }
    if !(1..=MAX_CONNECTIONS).contains(&config.connections()) {
        found.add(
            "connections",
            format_args!("a table cannot hold {} flows", config.connections()),
            format_args!("use 1 to {MAX_CONNECTIONS}; `tracking: false` makes a service stateless"),
        );
    }
    for (index, core) in repeats(&config.cores) {
        let cause = format_args!("core {core} is listed twice");
        found.add(key!(cores[index]), cause, "give each worker a core of its own");
    }
    if let Some(sync) = &config.sync {
        found.under("sync", |found| found.0.extend(check_peers(&sync.peers)));
    }
    locality::topology(&config.topology, found);
}

fn ports(config: &Config, found: &mut Problems) {
    for (index, port) in config.ports.iter().enumerate() {
        found.name(key!(ports[index].name), &port.name);
        if let Some(mtu) = port.mtu {
            found.mtu(key!(ports[index].mtu), mtu, false);
        }
        if port.device.trim().is_empty() {
            found.add(
                key!(ports[index].device),
                "the device is empty",
                "give a PCI address, a kernel interface or a DPDK vdev string",
            );
        }
    }
    for (index, name) in repeats(config.ports.iter().map(|port| &port.name)) {
        let cause = format_args!("two ports are named `{name}`");
        found.add(key!(ports[index].name), cause, "rename one");
    }
    for (index, device) in repeats(config.ports.iter().map(|port| &port.device)) {
        found.add(
            key!(ports[index].device),
            format_args!("two ports use the device `{device}`"),
            "keep one port, and tell its networks apart by `vlan`",
        );
    }
}

/// The problems found so far, and the checks that several kinds of entry share.
#[derive(Default)]
struct Problems(Vec<Problem>);

impl Problems {
    fn add(&mut self, key: impl Into<KeyPath>, cause: impl Display, remedy: impl Display) {
        if !self.is_full() {
            self.0.push(Problem::new(key, cause, remedy));
        }
    }

    /// Runs checks whose keys are relative to `parent`.
    fn under(&mut self, parent: impl Into<KeyPath> + Copy, checks: impl FnOnce(&mut Self)) {
        let before = self.0.len();
        checks(self);
        for problem in &mut self.0[before..] {
            problem.key = std::mem::take(&mut problem.key).under(parent);
        }
    }

    fn is_full(&self) -> bool {
        self.0.len() > MOST_PROBLEMS
    }

    fn name(&mut self, key: impl Into<KeyPath>, name: &str) {
        if name.trim().is_empty() {
            self.add(key, "the name is empty", "give a name");
        } else if name.contains(char::is_control) {
            self.add(key, format_args!("the name {name:?} holds a control character"), "remove it");
        }
    }

    fn mac(&mut self, key: impl Into<KeyPath>, mac: Option<Mac>) {
        if let Some(mac) = mac.filter(|mac| !mac.is_unicast()) {
            self.add(
                key,
                format_args!("{mac} is a zero, broadcast or multicast MAC address"),
                "give one interface's own address, whose first byte is even",
            );
        }
    }

    fn mtu(&mut self, key: impl Into<KeyPath>, mtu: u16, has_ipv6: bool) {
        let least = if has_ipv6 { 1280 } else { 576 };
        if !(least..=9216).contains(&mtu) {
            let cause = format_args!("an MTU of {mtu} is out of range");
            self.add(key, cause, "use 576 (with IPv6, 1280) to 9216");
        }
    }

    /// A service may have only `most` items under `key`.
    fn count(&mut self, key: impl Into<KeyPath>, items: &str, count: usize, most: usize) {
        if count > most {
            let cause = format_args!("there are {count} {items}");
            self.add(key, cause, format_args!("give a service at most {most}"));
        }
    }

    fn address(&mut self, key: impl Into<KeyPath>, address: IpAddr) {
        let canonical = address.to_canonical();
        if canonical.is_unspecified() {
            self.add(key, format_args!("{address} is no host's address"), "give a real address");
        } else if canonical != address {
            let cause = format_args!("{address} is an IPv4 address in IPv6 form");
            self.add(key, cause, format_args!("write {canonical}"));
        }
    }
}

/// The items that equal an earlier one, with their positions.
fn repeats<T: Clone + Eq + std::hash::Hash>(
    items: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = (usize, T)> {
    let mut seen = HashSet::new();
    items.into_iter().enumerate().filter(move |(_, item)| !seen.insert(item.clone()))
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// Whether the network has an address of its own in the family of `like`.
fn has_source(network: &Network, like: IpAddr) -> bool {
    network.addresses.iter().any(|own| own.addr().is_ipv4() == like.is_ipv4())
}

/// Offers the first few of `names` in a remedy.
fn one_of<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let first: Vec<&str> = names.by_ref().take(8).collect();
    format!("one of {}{}", first.join(", "), if names.next().is_some() { ", ..." } else { "" })
}
