//! Whether this balancer could take over from another. A rolling update waits for that.

use sidelane_api::config::Network;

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
        let sessions = self.presence.bgp.rows();
        for Network { name, .. } in balancer.networks().iter().filter(|it| it.bgp.is_some()) {
            if !sessions.iter().any(|row| &row.network == name && row.is_established()) {
                reasons
                    .push(format!("network `{name}` has no BGP session; see `sidelane show bgp`"));
            }
        }
        reasons
    }
}
