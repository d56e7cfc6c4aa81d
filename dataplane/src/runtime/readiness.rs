//! Whether this balancer could take over from another. A rolling update waits for that.

use sidelane_engine::election::LACKS_FLOWS;

use super::Dataplane;
use crate::ports::is_on;

impl Dataplane {
    /// Every reason why it is not ready.
    pub fn unready(&self) -> Vec<String> {
        let mut reasons = Vec::new();
        if self.ports.is_paused() {
            reasons.push("forwarding has been stopped; `start` it in the shell".into());
        }
        reasons.extend(self.obstacle().map(Into::into));
        if self.sync.as_ref().is_some_and(|sync| !sync.is_loaded()) {
            reasons.push(LACKS_FLOWS.into());
        }
        let balancer = self.balancer.lock();
        for port in &self.ports.facts {
            if port.link.queues() == 0 {
                reasons.push(format!("the link of port `{}` is down", port.name));
            }
            // Port by port, so that an update whose agent has lost one network goes no further.
            if !balancer.networks().iter().any(|network| is_on(network, &port.name)) {
                reasons.push(format!("port `{}` has been given no network yet", port.name));
            }
        }
        reasons.extend(self.failover.bgp.missing_sessions(balancer.networks()));
        reasons
    }
}
