//! Finds backends that their service's packets can't reach.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use super::Findings;
use crate::config::{Config, IpNet, Mode, Network, Route, Service};

pub(super) fn backends(config: &Config, found: &mut Findings) {
    let subnets = Subnets::of(&config.networks);
    let placed = || {
        let services = config.services.iter().enumerate();
        services.filter_map(|(index, it)| Some((index, it, it.network_in(&config.networks)?)))
    };
    // By network: the balancer's addresses, and the service of each that is a VIP.
    let mut taken = HashMap::new();
    let mut fixed = HashSet::new();
    for network in &config.networks {
        let own = network.addresses.iter().map(IpNet::addr);
        let own = own.chain(network.nat_addresses.iter().copied());
        taken.extend(own.map(|address| ((&network.name, address), None)));
        fixed.extend(network.neighbors.iter().map(|it| (&network.name, it.address)));
    }
    for (_, service, network) in placed() {
        taken.extend(service.vips.iter().map(|&vip| ((&network.name, vip), Some(&service.name))));
    }
    for (index, service, network) in placed() {
        for (number, backend) in service.backends.iter().enumerate() {
            for (at, &address) in backend.addresses.iter().enumerate() {
                let key = format_args!("services[{index}].backends[{number}].addresses[{at}]");
                if let Some(owner) = taken.get(&(&network.name, address)) {
                    let cause = match owner {
                        Some(name) => format!("{address} is a VIP of service `{name}`"),
                        None => format!("{address} is the balancer's own address"),
                    };
                    found.add(key, cause, "give the address that the backend alone has");
                } else if let Some((prefix, other)) = subnets.find(address)
                    && !fixed.contains(&(&network.name, address))
                    && !reaches(service, network, address)
                {
                    let own = &network.name;
                    found.add(
                        key,
                        format_args!(
                            "{address} is in {prefix} of network `{other}`, but the packets of \
                             service `{}` stay on network `{own}`",
                            service.name
                        ),
                        format_args!(
                            "move the service to `{other}`, or add a route to `{own}` if the \
                             backend can be reached there"
                        ),
                    );
                }
            }
        }
    }
}

/// Two networks may use the same addresses, so one that names no subnet may have any.
fn reaches(service: &Service, network: &Network, backend: IpAddr) -> bool {
    let crosses_routers = !matches!(service.mode, Mode::Dsr | Mode::Dnat);
    let leads_there = |route: &Route| {
        route.to.contains(&backend)
            && (crosses_routers || route.via.is_none() || route.to.prefix_len() > 0)
    };
    network.addresses.iter().any(|own| own.contains(&backend))
        || network.addresses.iter().all(|own| own.addr().is_ipv4() != backend.is_ipv4())
        || network.routes.iter().any(leads_there)
}

/// The subnets of all networks, each with the name of one that has it.
struct Subnets<'a> {
    networks: HashMap<IpNet, &'a str>,
    lengths: BTreeSet<u8>,
}

impl<'a> Subnets<'a> {
    fn of(networks: &'a [Network]) -> Self {
        let subnets = networks.iter().flat_map(|network| {
            network.addresses.iter().map(|own| (own.trunc(), network.name.as_str()))
        });
        // Every link has the link-local prefix.
        let is_link_local =
            |subnet: &IpNet| matches!(subnet.addr(), IpAddr::V6(it) if it.is_unicast_link_local());
        let networks: HashMap<_, _> = subnets.filter(|(it, _)| !is_link_local(it)).collect();
        Self { lengths: networks.keys().map(IpNet::prefix_len).collect(), networks }
    }

    fn find(&self, address: IpAddr) -> Option<(IpNet, &'a str)> {
        let prefixes = self.lengths.iter().rev().filter_map(|&it| IpNet::new(address, it).ok());
        prefixes.map(|it| it.trunc()).find_map(|it| Some((it, *self.networks.get(&it)?)))
    }
}
