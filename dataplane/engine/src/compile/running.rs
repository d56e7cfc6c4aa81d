//! The configuration that runs at one moment, to be read without holding up the balancer.

use std::collections::BTreeMap;
use std::sync::Arc;

use sidelane_api::config;

use super::pools::PoolBuilder;
use super::with_clients;
use crate::conntrack::RecordKind;
use crate::snapshot::{Service, Tables};

pub struct RunningConfig {
    pub(crate) tables: Tables,
    /// Without their clients.
    pub(crate) networks: Arc<[config::Network]>,
    pub(crate) services: Arc<BTreeMap<String, Arc<Service>>>,
    /// The tables of records that any service has needed so far.
    pub(crate) kinds: Vec<RecordKind>,
    pub(super) pools: PoolBuilder,
    /// No entry names an id that was retired up to this generation of the configuration.
    pub(super) swept: u64,
}

impl RunningConfig {
    pub fn networks_without_clients(&self) -> &[config::Network] {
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

    pub(super) fn has(&self, service: &config::Service) -> bool {
        self.service(&service.name) == Some(service)
    }
}
