//! Checks of a service's `allow`, `egress`, `limits` and `quota`.

use std::collections::HashMap;
use std::net::IpAddr;

use super::{KeyStep, Problem, Problems, family, repeats};
use crate::config::{Config, Egress, Prefix, Service};
use crate::key;

pub const MAX_PREFIXES: usize = 100_000;

/// Keys are relative to the service.
pub fn service(service: &Service, found: &mut Problems) {
    prefixes(key!(allow), service.allow.as_deref().unwrap_or_default(), found);
    if let Some(settings) = &service.egress {
        egress(service, settings, found);
    }
    let limits = service.limits.unwrap_or_default();
    let rate = limits.new_per_second.map(u64::from);
    for (key, limit) in [("connections", limits.connections), ("new_per_second", rate)] {
        if limit == Some(0) {
            let remedy = "give 1 or more, or leave it out for no limit";
            found.add(key!(limits.{key}), "0 would refuse every flow", remedy);
        }
    }
    if let Some(quota) = &service.quota {
        found.name(key!(quota.name), &quota.name);
    }
    let needs_tracking = [
        ("egress", service.egress.is_some()),
        ("limits", service.limits.is_some()),
        ("quota", service.quota.is_some()),
    ];
    for (key, _) in needs_tracking.iter().filter(|(_, is_set)| *is_set && !service.tracking()) {
        let cause = format_args!("`{key}` needs the connection table");
        found.add(*key, cause, format_args!("remove `tracking: false` or `{key}`"));
    }
}

/// Finds quotas with more than one size. The socket takes those: a size is changed one service at
/// a time, and in Kubernetes it may come from each service's own backend network.
pub fn unequal_quotas(config: &Config) -> Vec<Problem> {
    let (mut found, mut firsts) = (Problems::default(), HashMap::new());
    for (index, service) in config.services.iter().enumerate() {
        let Some(quota) = &service.quota else { continue };
        let Some(network) = service.network_in(&config.networks) else { continue };
        let first = firsts.entry((&network.name, &quota.name));
        let (other, size) = *first.or_insert((&service.name, quota.connections));
        if size != quota.connections {
            found.add(
                key!(services[index].quota.connections),
                format_args!(
                    "quota `{}` has {} connections here and {size} in service `{other}`",
                    quota.name, quota.connections
                ),
                "give both the same number, or each a quota with a name of its own",
            );
        }
    }
    found.0
}

fn prefixes(key: &[KeyStep], list: &[Prefix], found: &mut Problems) {
    found.count(key, "prefixes", list.len(), MAX_PREFIXES);
    found.under(key, |found| {
        for (index, Prefix(prefix)) in list.iter().enumerate() {
            if let IpAddr::V6(address) = prefix.network()
                && let Some(ipv4) = address.to_ipv4_mapped()
            {
                found.add(
                    &[KeyStep::Index(index)][..],
                    format_args!("{prefix} is an IPv4 prefix in IPv6 form"),
                    format_args!("write {ipv4}/{}", prefix.prefix_len() - 96),
                );
            }
        }
    });
}

fn egress(service: &Service, egress: &Egress, found: &mut Problems) {
    if egress.to.is_empty() {
        let remedy = "give the peers' prefixes, or remove `egress`";
        found.add(key!(egress.to), "there is no prefix", remedy);
    }
    prefixes(key!(egress.to), &egress.to, found);
    for wanted in ["IPv4", "IPv6"] {
        if let Some(index) = egress.to.iter().position(|it| family(it.0.addr()) == wanted)
            && service.vips.iter().all(|&vip| family(vip) != wanted)
        {
            found.add(
                key!(egress.to[index]),
                format_args!("there is no {wanted} VIP from which to reach {}", egress.to[index]),
                "add one to `vips`, or remove the prefix",
            );
        }
    }
    for (index, source) in egress.source.iter().enumerate() {
        if !service.vips.contains(source) {
            let cause = format_args!("{source} is no VIP of service `{}`", service.name);
            found.add(key!(egress.source[index]), cause, "add it to `vips`, or give one of those");
        }
    }
    for (index, name) in repeats(egress.source.iter().map(|&source| family(source))) {
        let cause = format_args!("there are two {name} sources");
        found.add(key!(egress.source[index]), cause, "keep one of each family");
    }
}
