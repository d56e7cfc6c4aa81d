//! The configuration in force at one moment, to be read without holding up the balancer.

use std::collections::BTreeMap;
use std::sync::Arc;

use sidelane_api::config::{self, ClientPlace};

use crate::Balancer;
use crate::snapshot::{Clients, Service, Tables};

pub struct InForce {
    pub(crate) tables: Tables,
    /// Without their clients.
    pub(crate) networks: Arc<[config::Network]>,
    pub(crate) services: Arc<BTreeMap<String, Arc<Service>>>,
}

impl Balancer {
    pub fn in_force(&self) -> InForce {
        InForce {
            tables: self.tables().clone(),
            networks: self.networks.clone(),
            services: self.services.clone(),
        }
    }
}

impl InForce {
    /// The networks without their clients.
    pub fn links(&self) -> &[config::Network] {
        &self.networks
    }

    /// With their clients.
    pub fn networks(&self) -> Vec<config::Network> {
        self.networks.iter().map(|network| with_clients(network, &self.tables)).collect()
    }

    /// In the order of their names.
    pub fn services(&self) -> impl Iterator<Item = &config::Service> {
        self.services.values().map(|service| &service.config)
    }

    pub fn service(&self, name: &str) -> Option<&config::Service> {
        self.services.get(name).map(|service| &service.config)
    }
}

pub(crate) fn clients_of<'a>(network: &str, tables: &'a Tables) -> Option<&'a Clients> {
    tables.clients(tables.networks.named(network)?.id)
}

pub(crate) fn with_clients(network: &config::Network, tables: &Tables) -> config::Network {
    let known = clients_of(&network.name, tables).into_iter().flat_map(Clients::iter);
    let mut clients: Vec<_> = known
        .map(|(prefix, topology)| ClientPlace { prefix, topology: topology.clone() })
        .collect();
    clients.sort_unstable_by_key(|client| client.prefix);
    config::Network { clients, ..network.clone() }
}
