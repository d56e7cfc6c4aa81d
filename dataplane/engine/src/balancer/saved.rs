//! A configuration with the ids that it was given, as it is stored. Later releases must read this.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use sidelane_api::config::{self, Protocol};

use crate::snapshot::Service;

/// A change, or everything as a change from nothing.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Saved {
    /// All of them, if any has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) networks: Option<Vec<SavedNetwork>>,
    /// By name. `None` removes one.
    pub(super) services: BTreeMap<String, Option<SavedService>>,
    /// Entries may have scopes that no service has any more.
    pub(super) last_scope: u32,
}

impl Saved {
    /// Adds the next change.
    pub fn extend(&mut self, change: Self) {
        self.networks = change.networks.or(self.networks.take());
        self.last_scope = change.last_scope;
        for (name, service) in change.services {
            match service {
                Some(_) => self.services.insert(name, service),
                None => self.services.remove(&name),
            };
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SavedNetwork {
    pub id: u32,
    pub config: config::Network,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SavedService {
    pub ids: ServiceIds,
    pub config: config::Service,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceIds {
    pub service: u32,
    pub scope: u32,
    pub frontends: Vec<(IpAddr, Protocol, u32)>,
    pub backends: BTreeMap<String, u32>,
}

impl SavedService {
    pub fn new(service: &Service) -> Self {
        let ids = ServiceIds {
            service: service.id,
            scope: service.scope,
            frontends: service.frontends.iter().map(|it| (it.vip, it.protocol, it.id)).collect(),
            backends: service.backends.iter().map(|it| (it.name.clone(), it.id)).collect(),
        };
        Self { ids, config: service.config.clone() }
    }
}
