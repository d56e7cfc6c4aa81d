//! Checks between services.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Problem, Problems, repeats};
use crate::config::{Network, PortRange, Service};
use crate::key;

/// Checks the services against each other. Keys start with `services[N]`, where N is the
/// position of the later service of a conflicting pair.
pub fn conflicts<'a>(
    networks: &[Network],
    services: impl Iterator<Item = &'a Service>,
) -> Vec<Problem> {
    let services: Vec<&Service> = services.collect();
    let mut found = Problems::default();
    for (index, name) in repeats(services.iter().map(|service| &service.name)) {
        found.add(
            key!(services[index].name),
            format_args!("two services are named `{name}`"),
            "rename one; names are unique across all networks",
        );
    }
    frontends(networks, &services, &mut found);
    association_groups(&services, &mut found);
    found.0
}

/// Whether two versions of a service are the same in all that [`conflicts`] looks at.
pub fn same_front(one: &Service, other: &Service) -> bool {
    (&one.network, &one.vips, &one.ports, one.mode, &one.association_group)
        == (&other.network, &other.vips, &other.ports, other.mode, &other.association_group)
        && one.backend_network == other.backend_network
}

fn frontends(networks: &[Network], services: &[&Service], found: &mut Problems) {
    let only_network = if let [only] = networks { Some(&only.name) } else { None };
    let mut users = BTreeMap::<_, Vec<usize>>::new();
    for (index, service) in services.iter().enumerate() {
        let Some(network) = service.network.as_ref().or(only_network) else { continue };
        // Clients reach the VIPs on the backends' network too, and replies are known by them there.
        for network in [network].into_iter().chain(&service.backend_network) {
            for vip in &service.vips {
                users.entry((network, vip)).or_default().push(index);
            }
        }
    }
    let (mut reported, mut compared) = (HashSet::new(), HashSet::new());
    for ((network, vip), mut users) in users {
        users.dedup();
        // Services that share many VIPs have the same ports on each.
        if users.len() < 2 || found.is_full() || !compared.insert(users.clone()) {
            continue;
        }
        let claims = users.iter().flat_map(|&user| {
            let ports = services[user].ports.iter().enumerate();
            ports.map(move |(at, port)| (port.protocol, port.port, (user, at)))
        });
        for ((first, first_at), (second, at)) in overlaps(claims) {
            if first == second || !reported.insert((first, second)) {
                continue;
            }
            let port = services[second].ports[at];
            let shared = port.port.first.max(services[first].ports[first_at].port.first);
            found.add(
                key!(services[second].ports[at]),
                format_args!(
                    "services `{}` and `{}` both take {} port {shared} of {vip} on network `{network}`",
                    services[first].name, services[second].name, port.protocol
                ),
                match [first, second].map(|at| services[at].backend_network.as_ref()) {
                    behind if behind.contains(&Some(network)) => {
                        "a VIP is served on `backend_network` too, so give one of them another \
                         VIP, port or `backend_network`"
                    }
                    _ => "give one of them another VIP or port",
                },
            );
        }
    }
}

fn association_groups(services: &[&Service], found: &mut Problems) {
    let mut founders = HashMap::new();
    for (index, service) in services.iter().enumerate() {
        let Some(group) = &service.association_group else { continue };
        let first = *founders.entry(group).or_insert(service);
        if first.mode != service.mode && (first.mode.is_nat() || service.mode.is_nat()) {
            found.add(
                key!(services[index].mode),
                format_args!(
                    "in association group `{group}`, `{}` uses {} and `{}` uses {}",
                    first.name, first.mode, service.name, service.mode
                ),
                "give all of a group's services the same NAT mode, or none a NAT mode",
            );
        }
    }
}

/// Pairs of owners, the lesser first, whose port ranges overlap within one `Space`. Every range
/// that overlaps another is in at least one pair.
pub(super) fn overlaps<Space: Ord + Copy, Owner: Ord + Copy>(
    claims: impl Iterator<Item = (Space, PortRange, Owner)>,
) -> Vec<(Owner, Owner)> {
    let mut claims: Vec<_> = claims.collect();
    claims.sort_unstable();
    let mut pairs = Vec::new();
    let mut furthest: Option<(Space, u16, Owner)> = None;
    for (space, range, owner) in claims {
        if let Some((_, last, other)) = furthest.filter(|&(known, ..)| known == space) {
            if range.first <= last {
                pairs.push((owner.min(other), owner.max(other)));
            }
            if range.last <= last {
                continue;
            }
        }
        furthest = Some((space, range.last, owner));
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlaps_agrees_with_comparing_every_pair() {
        let ranges = (1..5).flat_map(|first| (first..5).map(move |last| PortRange { first, last }));
        let all: Vec<(bool, PortRange)> = ranges.flat_map(|r| [(false, r), (true, r)]).collect();
        for number in 0..all.len().pow(3) {
            let claims = [0, 1, 2].map(|place| all[number / all.len().pow(place) % all.len()]);
            let collide = |a: usize, b: usize| {
                let ((space, range), (other_space, other)) = (claims[a], claims[b]);
                a != b
                    && space == other_space
                    && (1..5).any(|p| range.contains(p) && other.contains(p))
            };
            let pairs = overlaps((0..3).map(|owner| (claims[owner].0, claims[owner].1, owner)));
            assert!(pairs.iter().all(|&(a, b)| a < b && collide(a, b)), "{claims:?}");
            for owner in 0..3 {
                let named = pairs.iter().any(|&(a, b)| a == owner || b == owner);
                assert_eq!(named, (0..3).any(|other| collide(owner, other)), "{claims:?}");
            }
        }
    }
}
