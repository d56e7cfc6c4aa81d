//! A configuration with the ids that it was given, as it is stored. Later releases must read this.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sidelane_api::config;
use sidelane_api::messages::ClientChanges;

use crate::compile::{Change, Compiler, Drains, Error, Inheritance, RunningConfig, ServiceIds};
use crate::snapshot::Service;

/// A change, or everything as a change from nothing. It is written with the text of each service
/// for `S`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Saved<S = Option<SavedService>> {
    /// All of them, if any has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) networks: Option<Vec<SavedNetwork>>,
    /// The changes to the clients that `networks` has. The first release saved neither.
    #[serde(default)]
    pub(super) clients: Option<Vec<ClientChanges>>,
    /// All of them, if any has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) drains: Option<Drains>,
    /// By name. `None` removes one.
    pub(super) services: BTreeMap<String, S>,
    /// Entries may have scopes that no service has any more.
    pub(super) last_scope: u32,
}

impl Saved {
    /// Adds the next change.
    pub fn extend(&mut self, change: Self) {
        if change.networks.is_some() {
            (self.networks, self.clients) = (change.networks, None);
        }
        if let Some(clients) = change.clients {
            self.clients.get_or_insert_default().extend(clients);
        }
        self.drains = change.drains.or(self.drains.take());
        self.last_scope = change.last_scope;
        for (name, service) in change.services {
            match service {
                Some(_) => self.services.insert(name, service),
                None => self.services.remove(&name),
            };
        }
    }

    /// Makes up for what the first release didn't save, from the file that it had applied last.
    /// Returns whether there was anything.
    pub fn complete_from(&mut self, file: &config::Config) -> bool {
        if self.clients.is_some() || file.networks.is_empty() {
            return false;
        }
        let of_file = file.networks.iter().map(|network| ClientChanges {
            network: network.name.clone(),
            put: network.clients.clone(),
            delete: Vec::new(),
        });
        self.clients = Some(of_file.filter(|changes| !changes.put.is_empty()).collect());
        let in_file: BTreeMap<_, _> = file.services.iter().map(|it| (&it.name, it)).collect();
        let drains = self.drains.insert(Drains::default());
        for SavedService { config, .. } in self.services.values().flatten() {
            drains.follow(in_file.get(&config.name).copied(), config);
        }
        drains.iter().next().is_some() || self.clients.iter().flatten().next().is_some()
    }

    /// Has a new compiler build all of it, with the ids that it had.
    pub(crate) fn compile(
        mut self,
        compiler: &mut Compiler,
        base: &RunningConfig,
    ) -> Result<Change, Error> {
        let (mut networks, mut services) = (Vec::new(), Vec::new());
        let mut inheritance = Inheritance { last_scope: self.last_scope, ..Inheritance::default() };
        for SavedNetwork { id, config } in self.take_networks() {
            inheritance.networks.insert(config.name.clone(), id);
            networks.push(config);
        }
        for SavedService { ids, config } in self.services.into_values().flatten() {
            inheritance.services.insert(config.name.clone(), ids);
            services.push(config);
        }
        compiler.restore(base, networks, services, self.drains.unwrap_or_default(), inheritance)
    }

    /// With their clients as they were last.
    fn take_networks(&mut self) -> Vec<SavedNetwork> {
        let mut networks = self.networks.take().unwrap_or_default();
        let mut changes = BTreeMap::<_, Vec<_>>::new();
        for change in self.clients.take().unwrap_or_default() {
            changes.entry(change.network.clone()).or_default().push(change);
        }
        for SavedNetwork { config, .. } in &mut networks {
            let by_prefix = |client: config::ClientPlace| (client.prefix.trunc(), client);
            let mut clients: BTreeMap<_, _> = config.clients.drain(..).map(by_prefix).collect();
            for ClientChanges { put, delete, .. } in
                changes.remove(&config.name).unwrap_or_default()
            {
                delete.iter().for_each(|prefix| _ = clients.remove(&prefix.trunc()));
                clients.extend(put.into_iter().map(by_prefix));
            }
            config.clients = clients.into_values().collect();
        }
        networks
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SavedNetwork {
    pub id: u32,
    pub config: config::Network,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedService {
    pub ids: ServiceIds,
    pub config: config::Service,
}

impl SavedService {
    pub fn new(service: &Service) -> Self {
        Self { ids: ServiceIds::of(service), config: service.config.clone() }
    }
}
