//! Keeps the dataplane equal to the [`Table`].

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use sidelane_api::client::{Client, Error};
use sidelane_api::messages::{Applied, ClientChanges};
use tracing::{debug, info, warn};

use super::peers::Replicas;
use super::ports::Ports;
use super::table::{Difference, Table};
use crate::metrics::METRICS;
use crate::model::{Name, keys};

/// The clients in one request, which keeps it well within the socket's limit.
const MOST_CLIENTS: usize = 100_000;

/// How often the ports' links are asked for.
const LINK_INTERVAL: Duration = Duration::from_secs(1);

/// Whether the dataplane forwards what it has been given.
#[derive(Clone, Default, PartialEq)]
pub struct Health {
    /// Why it does not have the table.
    pub failure: Option<String>,
    pub stopped: bool,
    /// Whether each port's link is up.
    pub links: Vec<(String, bool)>,
    pub shares_flows: bool,
}

impl Health {
    /// Why nothing is forwarded on a port. `None` names the only one.
    pub fn outage(&self, port: Option<&str>) -> Option<String> {
        if let Some(failure) = &self.failure {
            return Some(format!("its agent cannot configure the dataplane: {failure}"));
        } else if self.stopped {
            return Some(
                "an operator has stopped its forwarding; give `start` in its shell".into(),
            );
        }
        let (name, _) =
            self.links.iter().find(|(name, up)| !up && port.is_none_or(|it| it == name))?;
        Some(format!("the link of its port {name} is down; run `sidelane doctor` there"))
    }
}

pub struct Pusher {
    dataplane: Client,
    pub replicas: Replicas,
    /// `None` while we do not know what the dataplane has.
    pushed: Option<Pushed>,
    ports: Option<Ports>,
    pub knows_its_node: bool,
    pub health: Health,
    links_asked: Option<Instant>,
}

struct Pushed {
    instance: String,
    generation: u64,
    services: HashSet<Name>,
}

impl Pushed {
    /// A step of more than one is somebody else's change, which the next check then notices.
    fn step(&mut self, applied: Applied) {
        self.generation = applied.generation.min(self.generation + 1);
    }
}

impl Pusher {
    pub fn new(dataplane: Client, replicas: Replicas) -> Self {
        let (pushed, ports, knows_its_node, health, links_asked) = Default::default();
        Self { dataplane, replicas, pushed, ports, knows_its_node, health, links_asked }
    }

    /// As the dataplane last told them. A table that was fitted to others is not pushed.
    pub fn ports(&self) -> Option<&Ports> {
        self.ports.as_ref()
    }

    pub fn has_pushed(&self) -> bool {
        self.pushed.is_some()
    }

    pub async fn push(&mut self, table: &Table, difference: &Difference) {
        if difference.networks {
            self.pushed = None;
            self.check(table).await;
        } else if let Err(error) = self.change_clients(&difference.clients).await {
            self.fail(&error);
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

    async fn change_clients(&mut self, batches: &[ClientChanges]) -> Result<(), Error> {
        let Some(pushed) = &mut self.pushed else { return Ok(()) };
        for changes in batches {
            pushed.step(timed(self.dataplane.change_clients(changes)).await?);
        }
        Ok(())
    }

    async fn change(&mut self, table: &Table, names: &BTreeSet<Name>) -> Result<(), Error> {
        let Some(pushed) = &mut self.pushed else { return Ok(()) };
        let changes = table.changes(names, |name| pushed.services.contains(name));
        if changes.put.is_empty() && changes.delete.is_empty() {
            return Ok(());
        }
        let applied = timed(self.dataplane.change(changes)).await?;
        debug!("pushed {} services", applied.services_changed);
        for name in names {
            if table.services.contains_key(name) {
                pushed.services.insert(name.clone());
            } else {
                pushed.services.remove(name);
            }
        }
        pushed.step(applied);
        Ok(())
    }

    async fn replace_if_unknown(&mut self, table: &Table) -> Result<(), Error> {
        let status = self.dataplane.status().await?;
        // First, so that a new dataplane has its peers' flows before it attracts traffic.
        self.replicas.tell(&self.dataplane, &status).await?;
        let current = |it: &Pushed| {
            it.instance == status.instance && it.generation == status.tables.generation
        };
        (self.health.stopped, self.health.shares_flows) = (status.stopped, status.sync.is_some());
        if self.pushed.as_ref().is_some_and(current) {
            if self.links_asked.is_none_or(|time| time.elapsed() >= LINK_INTERVAL) {
                self.ask_for_ports().await?;
            }
            return Ok(());
        }
        self.knows_its_node = status.topology.contains_key(keys::HOSTNAME);
        self.ports = Some(self.ask_for_ports().await?);
        if self.ports != table.ports {
            return Ok(());
        }
        let services = table.services.values().cloned().collect();
        let (networks, more_clients) = table.networks_with_clients(MOST_CLIENTS);
        let applied = timed(self.dataplane.replace(networks, services)).await?;
        info!("pushed {} networks and {} services", table.networks.len(), table.services.len());
        self.health.failure = None;
        self.pushed = Some(Pushed {
            instance: status.instance,
            generation: applied.generation,
            services: table.services.keys().cloned().collect(),
        });
        self.change_clients(&more_clients).await
    }

    async fn ask_for_ports(&mut self) -> Result<Ports, Error> {
        let ports = self.dataplane.ports(None).await?;
        self.health.links = ports.iter().map(|port| (port.name.clone(), port.link_up)).collect();
        self.links_asked = Some(Instant::now());
        Ok(Ports(ports))
    }

    fn fail(&mut self, error: &Error) {
        self.pushed = None;
        METRICS.push_errors.inc();
        let complaint = error.to_string();
        if self.health.failure.as_ref() != Some(&complaint) {
            warn!("cannot configure the dataplane, and will keep trying: {complaint}");
            self.health.failure = Some(complaint);
        }
    }
}

async fn timed(push: impl Future<Output = Result<Applied, Error>>) -> Result<Applied, Error> {
    let began = Instant::now();
    push.await.inspect(|_| METRICS.push_seconds.observe(began.elapsed().as_secs_f64()))
}
