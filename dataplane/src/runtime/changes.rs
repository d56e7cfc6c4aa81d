//! Changes to a running balancer, whether they come by signal or through the socket.

use std::path::Path;

use sidelane_api::config::{Config, Network, Service};
use sidelane_api::load::Source;
use sidelane_api::messages::{Applied, ClientChanges, ServiceChanges};
use sidelane_api::validate::Problem;
use sidelane_engine::{Balancer, Error};

use super::{Dataplane, replication};
use crate::ports::{Facts, Filters, is_on};

/// What it means when a new configuration leaves out a setting that is fixed at start.
#[derive(Clone, Copy, PartialEq)]
pub enum Omitted {
    /// An agent knows nothing of cores and ports.
    Keeps,
    /// The file is the whole truth, and the next start would read it so.
    IsDefault,
}

type Amended = Result<Config, Vec<Problem>>;

impl Dataplane {
    /// Replaces the networks and services, all or nothing.
    pub fn apply(&self, config: Config, omitted: Omitted) -> Result<Applied, Error> {
        let mut problems = changed_settings(&self.settings, &config, omitted);
        problems.extend(oversized(&self.ports.facts, &config.networks));
        refuse(problems)?;
        let mut balancer = self.balancer.lock();
        let applied = balancer.replace(config.networks, config.services, self.clock.now())?;
        self.follow_peers(config.sync);
        self.set_filters(&balancer);
        Ok(applied)
    }

    pub fn change(&self, changes: ServiceChanges) -> Result<Applied, Error> {
        let mut balancer = self.balancer.lock();
        let keeps_its_vips = |new: &Service| {
            let old = balancer.service_config(&new.name);
            old.is_some_and(|old| (&old.network, &old.vips) == (&new.network, &new.vips))
        };
        let vips_stay = changes.delete.is_empty() && changes.put.iter().all(keeps_its_vips);
        let applied = balancer.change(changes, self.clock.now())?;
        if !vips_stay {
            self.set_filters(&balancer);
        }
        Ok(applied)
    }

    pub fn change_clients(&self, changes: ClientChanges) -> Result<Applied, Error> {
        self.balancer.lock().change_clients(changes, self.clock.now())
    }

    fn set_filters(&self, balancer: &Balancer) {
        for (index, port) in self.ports.facts.iter().enumerate() {
            let networks: Vec<_> =
                balancer.networks().iter().filter(|each| is_on(each, &port.name)).collect();
            // Only a card filters multicast, so no other port costs a walk through the services.
            let services = balancer.service_configs().take_while(|_| port.is_card);
            self.ports.set_filters(index, Filters::new(port.mac, &networks, services));
        }
    }

    /// Reads the file again, and logs what came of it. `amend` applies the command line to it.
    pub fn reload(&self, path: &Path, amend: impl Fn(Config) -> Amended) {
        match self.apply_file(path, amend) {
            Ok(Some(Applied { generation, services_changed, .. })) => {
                tracing::info!(generation, services_changed, "reloaded {}", path.display());
            }
            Ok(None) => tracing::info!("the file has no networks; those from the socket stay"),
            Err(error) => tracing::error!("not reloaded, and nothing has changed:\n{error}"),
        }
    }

    /// `None` if the file leaves the tables to the socket.
    fn apply_file(
        &self,
        path: &Path,
        amend: impl Fn(Config) -> Amended,
    ) -> anyhow::Result<Option<Applied>> {
        let source = Source::file(path)?;
        let config = amend(source.config()?).map_err(|problems| source.locate(problems))?;
        let mut file_has_tables = self.file_has_tables.lock();
        let outcome = if !*file_has_tables && config.networks.is_empty() {
            refuse(changed_settings(&self.settings, &config, Omitted::IsDefault)).map(|()| {
                self.follow_peers(config.sync);
                None
            })
        } else {
            self.apply_from_file(config, Omitted::IsDefault)
                .inspect(|_| *file_has_tables = true)
                .map(Some)
        };
        outcome.map_err(|error| match error {
            Error::Invalid(problems) => source.locate(problems).into(),
            other => other.into(),
        })
    }
}

fn refuse(problems: Vec<Problem>) -> Result<(), Error> {
    if problems.is_empty() { Ok(()) } else { Err(Error::Invalid(problems)) }
}

fn changed_settings(running: &Config, new: &Config, omitted: Omitted) -> Vec<Problem> {
    let spin = |config: &Config| config.spin.unwrap_or(false);
    let version = new.version.filter(|&version| version != 1).map(|version| {
        Problem::new("version", format_args!("version {version} is not known"), "write 1")
    });
    [
        ("hash_seed", new.hash_seed.is_some(), new.hash_seed() == running.hash_seed()),
        ("connections", new.connections.is_some(), new.connections() == running.connections()),
        ("cores", !new.cores.is_empty(), new.cores == running.cores),
        ("spin", new.spin.is_some(), spin(new) == spin(running)),
        ("huge_pages", new.huge_pages.is_some(), new.huge_pages == running.huge_pages),
        ("eal", !new.eal.is_empty(), new.eal == running.eal),
        ("ports", !new.ports.is_empty(), new.ports == running.ports),
        ("topology", !new.topology.is_empty(), new.topology == running.topology),
        (
            "sync",
            new.sync.is_some(),
            replication::fixed_part(new) == replication::fixed_part(running),
        ),
    ]
    .into_iter()
    .filter(|&(_, given, same)| !same && (given || omitted == Omitted::IsDefault))
    .map(|(key, ..)| {
        let cause = "this is fixed at start, and differs from what the balancer runs with";
        Problem::new(key, cause, "put it back, or restart the balancer")
    })
    .chain(version)
    .collect()
}

/// The networks whose frames their port can't carry.
fn oversized(ports: &[Facts], networks: &[Network]) -> Vec<Problem> {
    let problem = |(index, network): (usize, &Network)| {
        let port = ports.iter().find(|port| is_on(network, &port.name))?;
        let mtu = network.mtu.filter(|&mtu| mtu > port.mtu)?;
        let remedy = if port.is_kernel_interface {
            "lower it, or raise the interface's MTU and restart the balancer"
        } else {
            "lower it, or set the port's `mtu` and restart the balancer"
        };
        let cause = format!("port `{}` has an MTU of {}, less than {mtu}", port.name, port.mtu);
        Some(Problem::new(format_args!("networks[{index}].mtu"), cause, remedy))
    };
    networks.iter().enumerate().filter_map(problem).collect()
}
