//! Finds backends whose egress can't be told apart.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use super::{Problem, Problems};
use crate::config::{IpNet, Mac, Network, Service};
use crate::key;

/// What a backend's packets are known by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sender {
    Address(IpAddr),
    Mac(Mac),
}

/// Keys start with `services[N]`, where N is the position of the later service of a pair. Like the
/// faults that `reach` finds, these depend on backends, and so don't hold up the socket.
pub fn ambiguous_egress<'a>(
    networks: &[Network],
    services: impl Iterator<Item = &'a Service>,
) -> Vec<Problem> {
    let services: Vec<&Service> = services.collect();
    let mut users = BTreeMap::<_, Vec<(usize, usize)>>::new();
    for (index, service) in services.iter().enumerate().filter(|(_, it)| it.egress.is_some()) {
        let Some(network) = service.backend_network_in(networks) else { continue };
        for (at, backend) in service.backends.iter().enumerate() {
            let mac = backend.mac.filter(|_| !service.mode.is_nat()).map(Sender::Mac);
            for sender in backend.addresses.iter().copied().map(Sender::Address).chain(mac) {
                users.entry((&network.name, sender)).or_default().push((index, at));
            }
        }
    }
    let (mut found, mut compared) = (Problems::default(), HashSet::new());
    for ((_, sender), users) in users {
        let pairs = users.iter().enumerate().flat_map(|(count, later)| {
            users[..count].iter().map(move |earlier| (*earlier, *later))
        });
        for ((first, first_at), (second, at)) in pairs {
            let (one, other) = (services[first], services[second]);
            let name = || other.backends[at].identity();
            if found.is_full() {
                return found.0;
            } else if let (Sender::Mac(mac), true) = (sender, first == second) {
                found.add(
                    key!(services[second].backends[at].mac),
                    format_args!(
                        "backends `{}` and `{}` both have {mac}, by which their egress is known",
                        one.backends[first_at].identity(),
                        name()
                    ),
                    "give each a MAC of its own, or use a NAT mode",
                );
            } else if first != second
                && compared.insert((first, second))
                && let Some(prefix) = contested_prefix(networks, one, other)
            {
                found.add(
                    key!(services[second].egress.to),
                    format_args!(
                        "backend `{}` could reach {prefix} as service `{}` or as `{}`",
                        name(),
                        one.name,
                        other.name
                    ),
                    "give the two services different prefixes, or the same network and source",
                );
            }
        }
    }
    found.0
}

/// A prefix that both services' backends may reach, where it matters which they do it as.
fn contested_prefix(networks: &[Network], one: &Service, other: &Service) -> Option<IpNet> {
    let network = |service: &Service| service.network_in(networks).map(|it| &it.name);
    // The routes of their networks tell the paths of an association apart.
    let is_one_group =
        one.association_group.is_some() && one.association_group == other.association_group;
    // Without NAT a backend says which it means, by sending from that VIP.
    let names_its_vip = !one.mode.is_nat()
        && !other.mode.is_nat()
        && !one.vips.iter().any(|vip| other.vips.contains(vip));
    if is_one_group || names_its_vip {
        return None;
    }
    let differs = [false, true].map(|ipv4| {
        (network(one), one.egress_source(ipv4)) != (network(other), other.egress_source(ipv4))
    });
    let mut all = Vec::new();
    for (side, service) in [one, other].into_iter().enumerate() {
        all.extend(service.egress.iter().flat_map(|it| &it.to).map(|it| (it.0.trunc(), side)));
    }
    all.retain(|(prefix, _)| differs[usize::from(prefix.addr().is_ipv4())]);
    // In this order a prefix comes after those that contain it.
    all.sort_unstable();
    let mut widest: [Option<IpNet>; 2] = [None; 2];
    all.into_iter().find_map(|(prefix, side)| {
        let is_within = |wider: Option<IpNet>| wider.is_some_and(|it| it.contains(&prefix));
        if !is_within(widest[side]) {
            widest[side] = Some(prefix);
        }
        is_within(widest[1 - side]).then_some(prefix)
    })
}
