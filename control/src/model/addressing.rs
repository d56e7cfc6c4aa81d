//! The part of a ServiceNetwork's status that the other roles act on.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::range::{Range, union};

/// What the controller has found out about a network, or chosen for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Addressing {
    pub pod_subnets: Vec<Range>,
    /// `None` while `pod_subnets` wait for a balancer's report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_subnets_from: Option<SubnetSource>,
    pub gateways: Vec<IpAddr>,
    pub balancer_addresses: Vec<IpAddr>,
    /// The sources of `full-nat` that are taken from the pools, for want of `natPools`.
    pub nat_addresses: Vec<IpAddr>,
    /// Every role then acts as if the network were gone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub uninstalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SubnetSource {
    Spec,
    #[serde(rename = "IPAM")]
    Ipam,
    /// And the IPAM of those attachments that have any.
    Balancers,
}

impl Addressing {
    pub fn add_balancer(&mut self, addresses: &[IpNet]) {
        self.balancer_addresses.extend(addresses.iter().map(IpNet::addr));
        self.balancer_addresses.sort_unstable();
        self.balancer_addresses.dedup();
        if *self.pod_subnets_from.get_or_insert(SubnetSource::Balancers) == SubnetSource::Balancers
        {
            let subnets = addresses.iter().map(|&own| own.into());
            self.pod_subnets = union(self.pod_subnets.drain(..).chain(subnets));
        }
    }
}
