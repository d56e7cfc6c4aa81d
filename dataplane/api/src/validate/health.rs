//! Checks of a service's health check.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Problem, Problems, family, has_source};
use crate::config::{HealthCheck, Network, ProbeProtocol, Service, Span};
use crate::key;

const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(3600);
/// Answers are collected every few milliseconds.
const LEAST_TIMEOUT: Duration = Duration::from_millis(20);

/// The part of a service's problems that its health check has. Keys are relative to the service.
pub fn health_check(service: &Service, network: &Network) -> Vec<Problem> {
    let Some(check) = &service.health_check else { return Vec::new() };
    let mut found = Problems::default();
    timing(check, &mut found);
    port(service, check, &mut found);
    if check.protocol == ProbeProtocol::Arp {
        if let Some(backend) = service.backends.iter().find(|it| it.addresses.is_empty()) {
            found.add(
                key!(health_check.protocol),
                format_args!("backend `{}` has no address to ask for", backend.identity()),
                "give it one, or check with ping, tcp or sctp, which go to the VIP",
            );
        }
    } else {
        source(service, network, &mut found);
    }
    found.0
}

fn timing(check: &HealthCheck, found: &mut Problems) {
    let interval = Span(check.interval());
    if !INTERVALS.contains(&interval.0) {
        let cause = format_args!("{interval} is out of range");
        return found.add(key!(health_check.interval), cause, "use 50ms to 1h");
    }
    for (key, value, least) in
        [("timeout", check.timeout(), LEAST_TIMEOUT), ("jitter", check.jitter(), Duration::ZERO)]
    {
        if !(least..=interval.0).contains(&value) {
            found.add(
                key!(health_check.{key}),
                format_args!("{} is out of range", Span(value)),
                format_args!("use {} to {interval}, which is the interval", Span(least)),
            );
        }
    }
    for (key, count) in [("rise", check.rise()), ("fall", check.fall())] {
        if count == 0 {
            found.add(key!(health_check.{key}), "0 is no count of probes", "use 1 to 255");
        }
    }
}

fn port(service: &Service, check: &HealthCheck, found: &mut Problems) {
    let (key, protocol) = (key!(health_check.port), check.protocol);
    match (check.transport(), check.port) {
        (None, Some(_)) => {
            let cause = format_args!("{protocol} has no ports");
            found.add(key, cause, "remove it, or use tcp or sctp");
        }
        (Some(_), Some(0)) => found.add(key, "0 is not a port", "use 1 to 65535"),
        (Some(_), None) if check.default_port(&service.ports).is_none() => found.add(
            key,
            format_args!("service `{}` has no single {protocol} port to check", service.name),
            "give the `port` on which the backends listen, or check with ping or arp",
        ),
        _ => {}
    }
}

fn source(service: &Service, network: &Network, found: &mut Problems) {
    if let Some(&vip) = service.vips.iter().find(|&&vip| !has_source(network, vip)) {
        found.add(
            "health_check",
            format_args!("probes need an {} source on network `{}`", family(vip), network.name),
            "add one to the network's `addresses`, or check with arp",
        );
    }
}
