//! Fits a ServiceNetwork's BGP to one balancer.

use sidelane_api::config::{Announce, Network};
use sidelane_api::validate;

use crate::model::{Notice, Reason};

/// Leaves out the routers that this balancer can't reach, or else BGP, and tells of the first.
/// One wrong router must not cost the network its other sessions, or its forwarding.
pub fn fit(network: &mut Network, others: &[Network]) -> Option<Notice> {
    network.bgp.as_ref()?;
    let mut speakers: Vec<_> = others.iter().filter(|other| other.bgp.is_some()).cloned().collect();
    let (own_key, mut first) = (format!("networks[{}].", speakers.len()), None);
    while network.bgp.is_some() {
        speakers.push(network.clone());
        let Some(problem) = validate::networks(&speakers).into_iter().next() else { break };
        speakers.pop();
        let key = problem.key.strip_prefix(&own_key).and_then(|key| key.strip_prefix("bgp.peers["));
        let peer = key.and_then(|key| key.split_once(']')?.0.parse::<usize>().ok());
        let name = &network.name;
        let effect = match (peer, &mut network.bgp) {
            (Some(peer), Some(bgp)) if bgp.peers.len() > 1 => {
                bgp.peers.remove(peer);
                format!("a BGP peer of ServiceNetwork {name} is left out")
            }
            _ => {
                (network.announce, network.bgp, first) = (Announce::None, None, None);
                format!("the VIPs of ServiceNetwork {name} are not announced")
            }
        };
        first.get_or_insert(Notice::new(
            Reason::BalancerCannotServe,
            format_args!("{effect}: {}", problem.cause),
            "give each balancer an address of its own beside the routers, or correct spec.bgp or \
             spec.routes",
        ));
    }
    first
}
