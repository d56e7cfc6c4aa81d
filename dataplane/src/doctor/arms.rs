//! What it costs a service's packets to get from one of its ports to the other.

use std::collections::BTreeSet;

use sidelane_api::config::{Config, Network};

use super::CheckResult;
use crate::ports::{PoolPlan, PortPlan, is_on};

/// One finding for each pair of ports that a service has its two arms on.
pub fn check(config: &Config, plans: &[PortPlan]) -> Vec<CheckResult> {
    let port_of = |network: Option<&Network>| {
        network.and_then(|network| plans.iter().position(|plan| is_on(network, &plan.name)))
    };
    let pairs = config.services.iter().filter_map(|service| {
        let front = port_of(service.network_in(&config.networks))?;
        let back = port_of(service.backend_network_in(&config.networks))?;
        (front != back).then_some([front.min(back), front.max(back)])
    });
    let pools = PoolPlan::all(plans);
    let finding = |ports: [usize; 2]| {
        let [one, other] = ports.map(|port| &plans[port]);
        let between = format!("between ports `{}` and `{}`", one.name, other.name);
        if let Some((near, far)) = one.numa_node.zip(other.numa_node).filter(|(a, b)| a != b) {
            let cause =
                format!("packets {between} go from NUMA node {near} to {far}, which is slow");
            return CheckResult::warning(
                "arms",
                cause,
                "use cards of one node, or two VLANs of one",
            );
        }
        let shares = pools.iter().any(|pool| ports.iter().all(|port| pool.ports.contains(port)));
        let how = if shares { "cross without a copy" } else { "may be copied" };
        CheckResult::ok("arms", format!("packets {between} {how}"))
    };
    pairs.collect::<BTreeSet<_>>().into_iter().map(finding).collect()
}
