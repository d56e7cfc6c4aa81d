//! Keeps the dataplane equal to the [`Table`].

use std::collections::{BTreeSet, HashSet};

use sidelane_api::client::{Client, Error};
use tracing::{debug, info, warn};

use super::peers::Replicas;
use super::ports::Ports;
use super::table::{Difference, Table};
use crate::model::Name;

pub struct Pusher {
    dataplane: Client,
    pub replicas: Replicas,
    /// `None` while we do not know what the dataplane has.
    pushed: Option<Pushed>,
    ports: Option<Ports>,
    complaint: String,
}

struct Pushed {
    instance: String,
    generation: u64,
    services: HashSet<Name>,
}

impl Pusher {
    pub fn new(dataplane: Client, replicas: Replicas) -> Self {
        Self { dataplane, replicas, pushed: None, ports: None, complaint: String::new() }
    }

    /// As the dataplane last told them. A table that was fitted to others is not pushed.
    pub fn ports(&self) -> Option<&Ports> {
        self.ports.as_ref()
    }

    pub async fn push(&mut self, table: &Table, difference: &Difference) {
        if difference.networks {
            self.pushed = None;
            self.check(table).await;
        } else if let Err(error) = self.change(table, &difference.services).await {
            self.fail(&error);
        }
    }

    /// Pushes everything if the dataplane has restarted, somebody else has changed it, or a
    /// push has failed.
    pub async fn check(&mut self, table: &Table) {
        if let Err(error) = self.replace_if_unknown(table).await {
            self.fail(&error);
        }
    }

    async fn change(&mut self, table: &Table, names: &BTreeSet<Name>) -> Result<(), Error> {
        let Some(pushed) = &mut self.pushed else { return Ok(()) };
        let changes = table.changes(names, |name| pushed.services.contains(name));
        if changes.put.is_empty() && changes.delete.is_empty() {
            return Ok(());
        }
        let applied = self.dataplane.change(changes).await?;
        debug!("pushed {} services", applied.services_changed);
        for name in names {
            if table.services.contains_key(name) {
                pushed.services.insert(name.clone());
            } else {
                pushed.services.remove(name);
            }
        }
        // A step of more than one is somebody else's change, which the next check then notices.
        pushed.generation = applied.generation.min(pushed.generation + 1);
        Ok(())
    }

    async fn replace_if_unknown(&mut self, table: &Table) -> Result<(), Error> {
        let status = self.dataplane.status().await?;
        // First, so that a new dataplane has its peers' flows before it attracts traffic.
        self.replicas.tell(&self.dataplane, &status).await?;
        let current = |it: &Pushed| {
            it.instance == status.instance && it.generation == status.tables.generation
        };
        if self.pushed.as_ref().is_some_and(current) {
            return Ok(());
        }
        self.ports = Some(Ports(self.dataplane.ports(None).await?));
        if self.ports != table.ports {
            return Ok(());
        }
        let services = table.services.values().cloned().collect();
        let applied = self.dataplane.replace(table.networks.clone(), services).await?;
        info!("pushed {} networks and {} services", table.networks.len(), table.services.len());
        self.complaint.clear();
        self.pushed = Some(Pushed {
            instance: status.instance,
            generation: applied.generation,
            services: table.services.keys().cloned().collect(),
        });
        Ok(())
    }

    fn fail(&mut self, error: &Error) {
        self.pushed = None;
        let complaint = error.to_string();
        if complaint != self.complaint {
            warn!("cannot configure the dataplane, and will keep trying: {complaint}");
            self.complaint = complaint;
        }
    }
}
