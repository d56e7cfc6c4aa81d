//! Fits a ServiceNetwork's BGP to one balancer.

use sidelane_api::config::{Announce, Network};
use sidelane_api::key;
use sidelane_api::validate;

use crate::model::{Reason, Warning};

/// Leaves out the routers that this balancer can't reach, or else BGP, and tells of the first.
/// One wrong router must not cost the network its other sessions, or its forwarding.
pub fn fit(network: &mut Network, others: &[Network]) -> Option<Warning> {
    network.bgp.as_ref()?;
    let mut speakers: Vec<_> = others.iter().filter(|other| other.bgp.is_some()).cloned().collect();
    let (own, mut first) = (speakers.len(), None);
    while network.bgp.is_some() {
        speakers.push(network.clone());
        let Some(problem) = validate::networks(&speakers).into_iter().next() else { break };
        speakers.pop();
        let peer = problem.key.item_of(key!(networks[own].bgp.peers));
        let name = &network.name;
        let effect = match (peer, &mut network.bgp) {
            (Some((peer, _)), Some(bgp)) if bgp.peers.len() > 1 => {
                bgp.peers.remove(peer);
                format!("a BGP peer of ServiceNetwork {name} is left out")
            }
            _ => {
                (network.announce, network.bgp, first) = (Announce::None, None, None);
                format!("the VIPs of ServiceNetwork {name} are not announced")
            }
        };
        first.get_or_insert(Warning::new(
            Reason::BalancerCannotServe,
            format_args!("{effect}: {}", problem.cause),
            "give each balancer an address of its own beside the routers, or correct spec.bgp or \
             spec.routes",
        ));
    }
    first
}
