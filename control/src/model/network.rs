//! A ServiceNetwork.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use sidelane_api::config::{Announce, Bgp, Route};

use super::{Name, Notice, Reason, bgp, has_family, is_routable};
use crate::cluster::objects;

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceNetwork {
    pub name: String,
    pub created: Option<Timestamp>,
    pub attachments: Vec<Name>,
    pub vip_pools: Vec<IpNet>,
    /// `None` believes every address.
    pub pod_subnets: Option<Vec<IpNet>>,
    pub namespaces: Vec<String>,
    pub nat_pools: Vec<IpNet>,
    pub routes: Vec<Route>,
    pub announce: Announce,
    pub bgp: Option<Bgp>,
    pub vlan: Option<u16>,
    pub mtu: Option<u16>,
    /// What was left out of it. Each of its Services shows these.
    pub notices: Vec<Notice>,
}

impl ServiceNetwork {
    pub fn admits(&self, namespace: &str) -> bool {
        self.namespaces.iter().any(|granted| granted == namespace)
    }

    pub fn believes(&self, address: IpAddr) -> bool {
        let within = |subnets: &Vec<IpNet>| subnets.iter().any(|net| net.contains(&address));
        self.pod_subnets.as_ref().is_none_or(within)
    }

    /// Whether a Service may have this address as a VIP.
    pub fn offers(&self, address: IpAddr) -> bool {
        is_routable(address)
            && self.vip_pools.iter().any(|pool| pool.contains(&address))
            && !self.nat_pools.iter().any(|pool| pool.contains(&address))
            && !self.routes.iter().any(|route| route.via == Some(address))
    }
}

/// A pool's addresses from `start` on, less those that are often a subnet's own or its broadcast
/// address. A pool is part of a subnet whose size we do not know.
pub fn pool_addresses(pool: IpNet, start: IpAddr) -> impl Iterator<Item = IpAddr> {
    let range: ipnet::IpAddrRange = match (start, pool.broadcast()) {
        (IpAddr::V4(start), IpAddr::V4(end)) => ipnet::Ipv4AddrRange::new(start, end).into(),
        (IpAddr::V6(start), IpAddr::V6(end)) => ipnet::Ipv6AddrRange::new(start, end).into(),
        _ => unreachable!("{start} is not of the family of {pool}"),
    };
    let single = pool.prefix_len() == pool.max_prefix_len();
    range.filter(move |address| match address {
        IpAddr::V4(address) => single || !matches!(address.octets()[3], 0 | 255),
        IpAddr::V6(address) => single || address.to_bits() as u64 != 0,
    })
}

impl From<objects::ServiceNetwork> for ServiceNetwork {
    fn from(object: objects::ServiceNetwork) -> Self {
        let (name, spec) = (object.metadata.name.unwrap_or_default(), object.spec);
        let mut notices = Vec::new();
        let mut left_out = |what: String, remedy: &str| {
            let cause = format_args!("{what} of ServiceNetwork {name} is left out");
            notices.push(Notice::new(Reason::InvalidNetwork, cause, remedy));
        };
        let mut prefixes = |field: &str, list: &[String]| -> Vec<IpNet> {
            let mut read = |text: &String| {
                let prefix = text.parse::<IpNet>().ok().map(|prefix| prefix.trunc());
                let usable =
                    prefix.filter(|prefix| is_routable(prefix.addr()) || field == "podSubnets");
                if usable.is_none() {
                    left_out(format!("`{text}` in {field}"), "write a prefix like 192.0.2.0/28");
                }
                usable
            };
            list.iter().filter_map(&mut read).collect()
        };
        let vip_pools = prefixes("vipPools", &spec.vip_pools);
        let nat_pools = prefixes("natPools", &spec.nat_pools);
        let pod_subnets = prefixes("podSubnets", &spec.pod_subnets);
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
        let announce = spec.announce.and_then(|word| word.parse().ok()).unwrap_or_default();
        let (announce, bgp) = bgp::read(announce, spec.bgp, &mut left_out);
        let attachments: Vec<_> =
            spec.attachments.iter().map(|text| Name::parse(text, "default")).collect();
        let homes = || attachments.iter().map(|each| each.namespace.to_string()).collect();
        Self {
            name,
            created: object.metadata.creation_timestamp.map(|time| time.0),
            namespaces: spec.namespaces.unwrap_or_else(homes),
            attachments,
            vip_pools,
            pod_subnets: (!spec.pod_subnets.is_empty()).then_some(pod_subnets),
            nat_pools,
            routes,
            announce,
            bgp,
            vlan: spec.vlan,
            mtu: spec.mtu,
            notices,
        }
    }
}

fn route(written: &objects::Route) -> Option<Route> {
    let to = written.to.parse::<IpNet>().ok()?.trunc();
    let via = written.via.as_deref().map(str::parse::<IpAddr>).transpose().ok()?;
    let usable = |via: IpAddr| has_family([via.to_canonical()], to.addr()) && !via.is_unspecified();
    via.is_none_or(|via| usable(via) && via == via.to_canonical()).then_some(Route { to, via })
}
