//! Works out a network's [`Addressing`] from its attachments and its balancers' reports.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use sidelane_api::config::Announce;

use super::allocation::VipAllocator;
use crate::index::Index;
use crate::model::addressing::{Addressing, SubnetSource};
use crate::model::network::ServiceNetwork;
use crate::model::range::{Range, union};
use crate::model::{IpFamily, family, is_routable};

/// Of each family, on a flat network. There, VIPs go to the replicas that have a NAT address.
const MOST_NAT_ADDRESSES: usize = 4;
/// Under BGP every replica takes flows, and needs one.
const MOST_ROUTED_NAT_ADDRESSES: usize = 64;
/// From the end of each pool.
const MOST_SEARCHED: usize = 1 << 16;

pub type Families = BTreeSet<IpFamily>;

pub fn of(index: &Index, network: &ServiceNetwork) -> Addressing {
    let attachments = network.attachments.iter().filter(|it| index.belongs_to(it, network));
    let ipams: Vec<_> = attachments.filter_map(|name| index.ipams.get(name)).collect();
    let gateways: BTreeSet<_> = ipams.iter().flat_map(|it| &it.gateways).copied().collect();
    let ranges = union(ipams.iter().flat_map(|it| &it.ranges).copied());
    let old = &network.addressing;
    let (pod_subnets, pod_subnets_from) = match &network.pod_subnets {
        Some(given) => (given.clone(), Some(SubnetSource::Spec)),
        None if !ipams.is_empty() && ipams.iter().all(|it| !it.ranges.is_empty()) => {
            (ranges, Some(SubnetSource::Ipam))
        }
        // Endpoints stay as they are while no balancer runs.
        None if old.pod_subnets_from == Some(SubnetSource::Balancers)
            && index.reports_on(&network.name).next().is_none() =>
        {
            (old.pod_subnets.clone(), old.pod_subnets_from)
        }
        None => (ranges, None),
    };
    let gateways = Vec::from_iter(gateways);
    let mut addressing =
        Addressing { pod_subnets, pod_subnets_from, gateways, ..Addressing::default() };
    index
        .reports_on(&network.name)
        .for_each(|(_, report)| addressing.add_balancer(&report.addresses));
    // They carry connections, so they stay even if a slip takes them out of the pools.
    if network.nat_pools.is_empty() {
        let kept = old.nat_addresses.iter().filter(|&&it| is_on_every_link(index, network, it));
        addressing.nat_addresses.extend(kept);
    }
    addressing
}

/// Gives a network without `natPools` sources for `full-nat` that outlive a replica, from the end
/// of its open pools. Returns the families of which it has too few.
pub fn add_nat_addresses(
    index: &Index,
    network: &ServiceNetwork,
    allocator: &VipAllocator,
    wanted: &Families,
    addressing: &mut Addressing,
) -> Families {
    let mut lacking = Families::new();
    for &name in wanted.iter().filter(|_| network.nat_pools.is_empty()) {
        let replicas = index.reports_on(&network.name).filter(|(balancer, report)| {
            balancer.report.shares_flows
                && report.addresses.iter().any(|it| family(it.addr()) == name)
        });
        let replicas = replicas.count();
        let (least, most) = match network.announce {
            Announce::Arp => (replicas.min(1), replicas.min(MOST_NAT_ADDRESSES)),
            _ => (replicas, replicas.min(MOST_ROUTED_NAT_ADDRESSES)),
        };
        let pools =
            union(network.pools.open.iter().copied().filter(|it| family(it.first()) == name));
        // Beyond what is needed, a small pool is better spent on VIPs.
        let size = pools.iter().fold(0, |sum, pool| pool.size().saturating_add(sum));
        let most = most.min(least.max(usize::try_from(size / 4).unwrap_or(usize::MAX)));
        let had = addressing.nat_addresses.iter().filter(|&&it| family(it) == name).count();
        let link = index.reports_on(&network.name).flat_map(|(_, report)| &report.addresses);
        let link = union(link.map(|&own| Range::from(own)));
        let near =
            pools.iter().rev().flat_map(|pool| link.iter().filter_map(|it| pool.overlap(*it)));
        let is_free = |&address: &IpAddr| {
            is_routable(address)
                && network.pools.is_open(address)
                && network.reserved_as(address).is_none()
                && !addressing.gateways.contains(&address)
                && !addressing.balancer_addresses.contains(&address)
                && allocator.is_unused(index, network, address)
                && is_on_every_link(index, network, address)
        };
        let free = near.flat_map(|range| range.hosts().rev().take(MOST_SEARCHED)).filter(is_free);
        let new: Vec<_> = free.take(most.saturating_sub(had)).collect();
        lacking.extend((had + new.len() < least).then_some(name));
        addressing.nat_addresses.extend(new);
    }
    addressing.nat_addresses.sort_unstable();
    lacking
}

/// Backends of `full-nat` get no routes from us, so they can answer only an address beside the
/// balancer's own.
fn is_on_every_link(index: &Index, network: &ServiceNetwork, address: IpAddr) -> bool {
    let is_host = |own: &IpNet| {
        own.contains(&address)
            && address != own.network()
            && (address.is_ipv6() || address != own.broadcast())
    };
    index.reports_on(&network.name).all(|(_, report)| {
        let mut alike =
            report.addresses.iter().filter(|it| family(it.addr()) == family(address)).peekable();
        alike.peek().is_none() || alike.any(is_host)
    })
}
