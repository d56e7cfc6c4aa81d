//! Which of a Service's peers its pods can reach, and from which VIP.

use std::net::IpAddr;

use sidelane_api::config::{Egress, Prefix};

use crate::compute::members::Resolved;
use crate::model::primary;
use crate::model::{IpFamily, Reason, Warning, family, keys};

/// `vips` are those that are served, and `gateways` the gateway addresses of the pods' network.
pub fn of(
    resolved: &Resolved,
    vips: &[IpAddr],
    gateways: &[IpAddr],
    warnings: &mut Vec<Warning>,
) -> Option<Egress> {
    let settings = resolved.spec.forwarding.as_ref()?;
    let (asked, network) = (settings.options.egress.as_ref()?, &resolved.access.network()?.name);
    let wants_a_grant = settings.load_balancer.is_some() || !settings.external_ips.is_empty();
    // A tenant may choose its cluster IP, so peers on another network must see only pooled VIPs.
    let may_be_source = |vip: &IpAddr| {
        !settings.cluster_ips.contains(vip) || !wants_a_grant && !resolved.has_two_arms()
    };
    let mut egress = Egress::default();
    for name in IpFamily::BOTH {
        let peers: Vec<_> = asked.to.iter().filter(|it| family(it.0.addr()) == name).collect();
        let Some(first) = peers.first() else { continue };
        let mut lacks = |what: &str, remedy: &str| {
            let cause = format_args!("{} to {first} needs an {name} {what}", keys::EGRESS);
            warnings.push(Warning::new(Reason::NotHonoured, cause, remedy));
        };
        let is_source = |vip: &IpAddr| family(*vip) == name && may_be_source(vip);
        let is_waiting = wants_a_grant && resolved.service.grant().is_none();
        if gateways.iter().all(|&gateway| family(gateway) != name) {
            let remedy =
                format!("ask the administrator to add one to the gatewayAddresses of {network}");
            lacks("gateway address", &remedy);
        } else if let Some(source) = vips.iter().copied().find(is_source) {
            egress.to.extend(peers.iter().copied());
            egress.source.push(source);
        } else if !is_waiting && !resolved.vips().iter().any(is_source) {
            let remedy = "use type LoadBalancer with that family, or remove the prefix";
            lacks("VIP from a pool", remedy);
        }
    }
    let is_lost = |to: &&Prefix| primary::swallows(to.0, &settings.cluster_ips);
    warnings.extend(egress.to.iter().find(is_lost).map(|to| {
        Warning::new(
            Reason::NotHonoured,
            format_args!(
                "{to} in {} holds the cluster's own addresses, so a socket that binds no address \
                 does not use it",
                keys::EGRESS
            ),
            "name the peers by narrower prefixes",
        )
    }));
    (!egress.to.is_empty()).then_some(egress)
}
