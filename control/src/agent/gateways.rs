//! Fits a ServiceNetwork's gateway addresses to one balancer.

use sidelane_api::config::Network;
use sidelane_api::{key, validate};

use crate::model::{Reason, Warning};

/// Leaves out those that this balancer can't have, and tells of the first. A wrong one must not
/// cost the network the Services that need none.
pub fn fit(network: &mut Network) -> Option<Warning> {
    let mut first = None;
    while !network.gateway_addresses.is_empty() {
        let problems = validate::networks(std::slice::from_ref(network));
        let refused = problems.iter().find_map(|problem| {
            Some((problem.key.item_of(key!(networks[0].gateway_addresses))?.0, problem))
        });
        let Some((at, problem)) = refused else { break };
        network.gateway_addresses.remove(at);
        first.get_or_insert(Warning::new(
            Reason::BalancerCannotServe,
            format_args!("a gateway address is left out: {}", problem.cause),
            "give spec.gatewayAddresses free addresses of the balancers' subnet, outside IPAM's ranges",
        ));
    }
    first
}
