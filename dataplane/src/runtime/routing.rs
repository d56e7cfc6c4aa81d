//! Joins the thread named `bgp` to the engine.

use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Weak};

use sidelane_engine::Learned;

use super::Dataplane;
use crate::bgp::{self, Forwarder};

impl Dataplane {
    /// BIRD's files are kept beside `socket`.
    pub fn start_bgp(self: &Arc<Self>, socket: &Path) -> std::io::Result<()> {
        bgp::spawn(self.failover.bgp.clone(), Box::new(Arc::downgrade(self)), socket)
    }
}

impl Forwarder for Weak<Dataplane> {
    fn learn(&self, network: &str, learned: Option<Learned>) {
        if let Some(dataplane) = self.upgrade() {
            dataplane.balancer.lock().learn(network, learned, dataplane.clock.now());
        }
    }

    fn silent_neighbor(&self, network: &str, peer: IpAddr) -> Option<IpAddr> {
        self.upgrade()?.balancer.lock().silent_neighbor(network, peer)
    }
}
