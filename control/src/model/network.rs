//! A ServiceNetwork.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use sidelane_api::config::{Announce, Bgp, Route};

use super::addressing::Addressing;
use super::bgp::announcement;
use super::objects;
use super::pools::{Pools, RestrictedPool};
use super::range::{Range, within};
use super::selector::Selector;
use super::{Labels, Name, Reason, Warning, has_family, is_routable};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceNetwork {
    pub name: String,
    pub created: Option<Timestamp>,
    pub attachments: Vec<Name>,
    pub pools: Pools,
    /// `None` leaves them to `addressing`.
    pub pod_subnets: Option<Vec<Range>>,
    pub namespaces: Vec<String>,
    pub namespace_selector: Option<Selector>,
    pub nat_pools: Vec<Range>,
    /// The ServiceNetworks whose Services may have VIPs here.
    pub backend_networks: Vec<String>,
    pub gateway_addresses: Vec<IpAddr>,
    pub quota: objects::Quota,
    pub routes: Vec<Route>,
    pub announce: Announce,
    pub bgp: Option<Bgp>,
    pub vlan: Option<u16>,
    pub mtu: Option<u16>,
    /// What was left out of it. Each of its Services shows these.
    pub warnings: Vec<Warning>,
    pub addressing: Addressing,
    pub stored: Stored,
}

/// What only the writer of its status needs. A change to it concerns no Service.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    pub generation: Option<i64>,
    pub status: Value,
}

impl ServiceNetwork {
    /// `labels` are the namespace's, if it is known.
    pub fn admits(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        self.namespaces.iter().any(|granted| granted == namespace)
            || self.namespace_selector.as_ref().zip(labels).is_some_and(|(it, all)| it.matches(all))
    }

    /// Where endpoints may be. `None` while no balancer has told its subnets, and so none forwards:
    /// each agent adds its own to its copy of `addressing`.
    pub fn believed(&self) -> Option<&[Range]> {
        let found = self.addressing.pod_subnets_from.map(|_| &self.addressing.pod_subnets);
        self.pod_subnets.as_ref().or(found).map(Vec::as_slice)
    }

    pub fn believes(&self, address: IpAddr) -> bool {
        self.believed().is_none_or(|subnets| within(subnets, address))
    }

    pub fn is_nat_source(&self, address: IpAddr) -> bool {
        within(&self.nat_pools, address) || self.addressing.nat_addresses.contains(&address)
    }

    /// What an address is, if it is the network's own and so neither a VIP nor an endpoint.
    pub fn reserved_as(&self, address: IpAddr) -> Option<&'static str> {
        let mut routers = self.bgp.iter().flat_map(|bgp| &bgp.peers);
        if self.routes.iter().any(|route| route.via == Some(address))
            || routers.any(|peer| peer.address == address)
            || self.addressing.gateways.contains(&address)
            || self.gateway_addresses.contains(&address)
        {
            Some("a gateway")
        } else if self.addressing.balancer_addresses.binary_search(&address).is_ok() {
            Some("a balancer's address")
        } else {
            self.is_nat_source(address).then_some("a balancer's NAT address")
        }
    }

    /// Whether a namespace may have this address as a VIP. `asked` is whether it names it.
    pub fn offers(&self, address: IpAddr, namespace: &str, asked: bool) -> bool {
        is_routable(address)
            && self.pools.offer(address, namespace, asked)
            && self.reserved_as(address).is_none()
    }
}

impl From<objects::ServiceNetwork> for ServiceNetwork {
    fn from(object: objects::ServiceNetwork) -> Self {
        let (name, spec) = (object.metadata.name.unwrap_or_default(), object.spec);
        let mut warnings = Vec::new();
        let mut left_out = |what: String, remedy: &str| {
            let cause = format_args!("{what} of ServiceNetwork {name} is left out");
            warnings.push(Warning::new(Reason::InvalidNetwork, cause, remedy));
        };
        let mut ranges = |field: &str, list: &[String]| -> Vec<Range> {
            let read = |text: &String| {
                let usable = text.parse::<Range>().and_then(|range| {
                    let is_usable = is_routable(range.first()) || field == "podSubnets";
                    is_usable.then_some(range).ok_or("use unicast addresses, like 192.0.2.0/28")
                });
                usable.map_err(|remedy| left_out(format!("`{text}` in {field}"), remedy)).ok()
            };
            list.iter().filter_map(read).collect()
        };
        let open = ranges("vipPools", &spec.vip_pools);
        let restricted = spec.restricted_pools.into_iter().map(|pool| RestrictedPool {
            ranges: ranges("restrictedPools", &pool.addresses),
            namespaces: pool.namespaces,
            on_request: pool.on_request,
        });
        let pools = Pools { open, restricted: restricted.collect() };
        let nat_pools = ranges("natPools", &spec.nat_pools);
        let pod_subnets = ranges("podSubnets", &spec.pod_subnets);
        let mut routes = Vec::<Route>::new();
        for written in &spec.routes {
            match route(written) {
                Some(route) if routes.iter().all(|other| other.to != route.to) => {
                    routes.push(route)
                }
                _ => left_out(
                    format!("a route to {}", written.to),
                    "give each prefix one route, with a gateway of its own family",
                ),
            }
        }
        let gateway_addresses = gateways(&spec.gateway_addresses, &mut left_out);
        let announce = spec.announce.and_then(|word| word.parse().ok()).unwrap_or_default();
        let (announce, bgp) = announcement(announce, spec.bgp, &mut left_out);
        let attachments: Vec<_> =
            spec.attachments.iter().map(|text| Name::parse(text, "default")).collect();
        let homes = attachments.iter().filter(|_| spec.namespace_selector.is_none());
        let homes = homes.map(|each| each.namespace.to_string()).collect();
        let mut addressing = Addressing::deserialize(&object.status).unwrap_or_default();
        addressing.balancer_addresses.sort_unstable();
        Self {
            name,
            created: object.metadata.creation_timestamp.map(|time| time.0),
            namespaces: spec.namespaces.unwrap_or(homes),
            namespace_selector: spec.namespace_selector.and_then(Selector::from_object),
            attachments,
            pools,
            pod_subnets: (!spec.pod_subnets.is_empty()).then_some(pod_subnets),
            nat_pools,
            backend_networks: spec.backend_networks,
            gateway_addresses,
            quota: spec.quota,
            routes,
            announce,
            bgp,
            vlan: spec.vlan,
            mtu: spec.mtu,
            warnings,
            addressing,
            stored: Stored { generation: object.metadata.generation, status: object.status },
        }
    }
}

fn gateways(written: &[String], left_out: &mut impl FnMut(String, &str)) -> Vec<IpAddr> {
    let mut all = Vec::new();
    for text in written {
        let is_usable = |it: &IpAddr| {
            !(it.is_unspecified() || it.is_multicast() || it.is_loopback() || all.contains(it))
        };
        match text.parse::<IpAddr>().ok().map(|address| address.to_canonical()).filter(is_usable) {
            Some(address) => all.push(address),
            None => left_out(
                format!("`{text}` in gatewayAddresses"),
                "list unicast addresses, once each",
            ),
        }
    }
    all
}

fn route(written: &objects::Route) -> Option<Route> {
    let to = written.to.parse::<IpNet>().ok()?.trunc();
    let via = written.via.as_deref().map(str::parse::<IpAddr>).transpose().ok()?;
    let usable = |via: IpAddr| has_family([via.to_canonical()], to.addr()) && !via.is_unspecified();
    via.is_none_or(|via| usable(via) && via == via.to_canonical()).then_some(Route { to, via })
}
