//! A Service's further ports, who may reach it, and whom its pods may reach.

use k8s_openapi::api::core::v1::ServiceSpec;
use sidelane_api::config::{Egress, PortRange, Prefix, Protocol};

use super::{Labels, Reason, Warning, items, keys};

/// Each becomes several routes in every pod.
const MOST_PEERS: usize = 1000;
/// Each becomes several rules in every pod.
const MOST_RANGES: usize = 64;

pub fn unreadable(key: &str, remedy: impl std::fmt::Display) -> Warning {
    let cause = format_args!("the annotation {key} cannot be read");
    Warning::new(Reason::InvalidAnnotation, cause, remedy)
}

/// The entries of a list that can be read, and a warning of the first that can't. A slip in one must
/// not end the others' connections.
fn entries<T>(
    key: &str,
    text: &str,
    (most, example): (usize, &str),
    read: impl Fn(&str) -> Result<T, String>,
) -> (Vec<T>, Result<(), Warning>) {
    if !(1..=most).contains(&items(text).count()) {
        let remedy = format_args!("give 1 to {most} entries like {example}");
        return (Vec::new(), Err(unreadable(key, remedy)));
    }
    let (mut all, mut refusal) = (Vec::new(), Ok(()));
    for item in items(text) {
        match read(item) {
            Ok(entry) => all.push(entry),
            Err(why) => {
                let cause = format_args!("`{item}` in {key} cannot be read, and is left out");
                refusal = refusal.and(Err(Warning::new(Reason::InvalidAnnotation, cause, why)));
            }
        }
    }
    (all, refusal)
}

pub fn egress(key: &str, text: &str, egress: &mut Option<Egress>) -> Result<(), Warning> {
    let (to, refusal) = entries(key, text, (MOST_PEERS, "198.51.100.0/24"), prefix);
    *egress = (!to.is_empty()).then(|| Egress { to: in_order(to), source: Vec::new() });
    refusal
}

/// `None` lets every client in. As in Kubernetes, the field comes before the older annotation.
pub fn allow(annotations: &Labels, spec: &ServiceSpec) -> Result<Option<Vec<Prefix>>, Warning> {
    let field = spec.load_balancer_source_ranges.as_ref().filter(|ranges| !ranges.is_empty());
    let annotation = annotations.get(keys::SOURCE_RANGES).filter(|text| !text.trim().is_empty());
    let (key, read) = match (field, annotation) {
        (Some(list), _) => {
            ("spec.loadBalancerSourceRanges", prefixes(list.iter().map(|it| it.trim())))
        }
        (None, Some(text)) => (keys::SOURCE_RANGES, prefixes(items(text))),
        (None, None) => return Ok(None),
    };
    read.map(Some).map_err(|why| {
        let cause = format_args!("{key} cannot be read, so nothing is forwarded");
        Warning::new(Reason::InvalidAnnotation, cause, why)
    })
}

fn prefix(text: &str) -> Result<Prefix, String> {
    match text.parse::<Prefix>()?.0 {
        it if it.addr() == it.addr().to_canonical() => Ok(Prefix(it.trunc())),
        _ => Err(format!("`{text}` is IPv4 in IPv6 form; write it like 192.0.2.0/24")),
    }
}

fn prefixes<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<Prefix>, String> {
    texts.map(prefix).collect::<Result<_, _>>().map(in_order)
}

fn in_order(mut all: Vec<Prefix>) -> Vec<Prefix> {
    all.sort_unstable();
    all.dedup();
    all
}

pub fn port_ranges(
    key: &str,
    text: &str,
    ranges: &mut Vec<(Protocol, PortRange)>,
) -> Result<(), Warning> {
    let (all, refusal) = entries(key, text, (MOST_RANGES, "udp/10000-20000"), |item| {
        let (protocol, ports) = item.split_once('/').ok_or("write it like udp/10000-20000")?;
        Ok((protocol.to_lowercase().parse()?, ports.parse()?))
    });
    *ranges = merged(&all);
    refusal
}

/// In order, with those joined that overlap or follow each other.
pub fn merged(ports: &[(Protocol, PortRange)]) -> Vec<(Protocol, PortRange)> {
    let mut ports = ports.to_vec();
    ports.sort_unstable();
    ports.dedup_by(|(protocol, next), (its, kept)| {
        let joins = protocol == its && next.first <= kept.last.saturating_add(1);
        if joins {
            kept.last = kept.last.max(next.last);
        }
        joins
    });
    ports
}

/// Takes a port out of the range that has it.
pub fn cut_out(ranges: &mut Vec<(Protocol, PortRange)>, protocol: Protocol, port: u16) {
    if let Some(at) = ranges.iter().position(|it| it.0 == protocol && it.1.contains(port)) {
        let PortRange { first, last } = ranges[at].1;
        let below = (first < port).then(|| PortRange { first, last: port - 1 });
        let above = (port < last).then(|| PortRange { first: port + 1, last });
        ranges.splice(at..=at, below.into_iter().chain(above).map(|range| (protocol, range)));
    }
}
