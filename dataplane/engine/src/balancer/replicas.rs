//! What changes for a balancer that shares its addresses with replicas.

use std::sync::Arc;

use super::Balancer;
use crate::election::{Candidate, Identity, NatSources};
use crate::snapshot::{Networks, Tables};

impl Balancer {
    /// From now on the claimant decides which VIPs and NAT addresses are answered for, and
    /// announces them. Call it before the first configuration.
    pub fn candidate(&mut self, identity: Identity) -> Candidate {
        self.announcer.leaves_shared = true;
        Candidate::new(self.publisher.reader(), self.shared.clone(), identity)
    }

    /// Limits the addresses from which new NAT flows get their ports. Old flows keep theirs.
    pub fn set_nat_sources(&mut self, sources: NatSources) {
        self.nat_sources = sources;
        let networks = Arc::new(self.with_nat_sources(Networks::clone(&self.tables().networks)));
        // No id comes or goes, so the generation stays.
        self.publisher.publish(Tables { networks, ..self.tables().clone() });
    }

    pub(crate) fn with_nat_sources(&self, mut networks: Networks) -> Networks {
        for network in networks.iter_mut() {
            network.limit_nat_sources(self.nat_sources.get(&network.config.name));
        }
        networks
    }
}
