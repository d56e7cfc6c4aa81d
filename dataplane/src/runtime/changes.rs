//! Changes to a running balancer, whether they come by signal or through the socket.

use parking_lot::MutexGuard;
use sidelane_api::config::{Config, FlowSync, Network, Service};
use sidelane_api::difference::{self, Difference};
use sidelane_api::key;
use sidelane_api::messages::{Applied, ClientChanges, Preview, ServiceChanges};
use sidelane_api::validate::Problem;
use sidelane_engine::{Author, Change, Error, FreeMemory};

use super::{ConfigManager, Dataplane, revisions};
use crate::host::memory;
use crate::ports::{PortFacts, RxFilters, is_on};

/// The most lines of one kind that a change logs.
pub(super) const MOST_LOGGED: usize = 100;

/// What it means when a new configuration leaves out a setting that is fixed at start.
#[derive(Clone, Copy, PartialEq)]
pub enum Omitted {
    /// An agent knows nothing of cores and ports.
    Keeps,
    /// The file is the whole truth, and the next start would read it so.
    IsDefault,
}

impl ConfigManager {
    /// Replaces the networks and services, all or nothing.
    pub fn apply(&mut self, config: Config, author: Author) -> Result<Applied, Error> {
        self.check_settings(&config, Omitted::Keeps)?;
        let revision = (author != Author::Agent).then(|| revisions::of(&config, None));
        let applied = self.replace(config, author, memory::room())?;
        self.departs_from_file = true;
        revision.into_iter().for_each(|revision| self.dataplane.revisions.note(revision));
        Ok(applied)
    }

    /// What [`Self::apply`] would change.
    pub fn preview(&self, mut config: Config, author: Author) -> Result<Preview, Error> {
        self.check_settings(&config, Omitted::Keeps)?;
        let drains_kept =
            self.configurator.compiler().preview(&config.networks, &mut config.services, author)?;
        let running = self.dataplane.running_config();
        let mut differences = self.dataplane.other_peers(config.sync.as_ref());
        differences.extend(difference::of_networks(&running.networks(), &config.networks));
        differences.extend(difference::of_services(running.services(), config.services.iter()));
        Ok(Preview { differences, drains_kept })
    }

    pub fn change(&mut self, changes: ServiceChanges, author: Author) -> Result<Applied, Error> {
        let base = self.dataplane.running_config();
        let keeps_its_vips = |new: &Service| {
            let old = base.service(&new.name);
            old.is_some_and(|old| (&old.network, &old.vips) == (&new.network, &new.vips))
        };
        let vips_stay = changes.delete.is_empty() && changes.put.iter().all(keeps_its_vips);
        let free = memory::room();
        let request = self.configurator.compiler().change(&base, changes, author)?;
        let change = self.configurator.build(request, base, free)?;
        let applied = self.commit(change);
        self.departs_from_file = true;
        if !vips_stay {
            self.set_filters();
        }
        Ok(applied)
    }

    pub fn change_clients(&mut self, changes: ClientChanges) -> Result<Applied, Error> {
        let base = self.dataplane.running_config();
        let free = memory::room();
        let request = self.configurator.compiler().change_clients(&base, changes)?;
        let change = self.configurator.build(request, base, free)?;
        self.departs_from_file = true;
        Ok(self.commit(change))
    }

    pub(super) fn check_settings(&self, config: &Config, omitted: Omitted) -> Result<(), Error> {
        let mut problems = changed_settings(&self.dataplane.settings, config, omitted);
        problems.extend(oversized(&self.dataplane.ports.facts, &config.networks));
        if problems.is_empty() { Ok(()) } else { Err(Error::Invalid(problems)) }
    }

    pub(super) fn replace(
        &mut self,
        config: Config,
        author: Author,
        free: FreeMemory,
    ) -> Result<Applied, Error> {
        let base = self.dataplane.running_config();
        let Config { networks, services, .. } = config;
        let request = self.configurator.compiler().replace(&base, networks, services, author)?;
        let change = self.configurator.build(request, base, free)?;
        for (service, backend) in self.configurator.compiler().drains().iter().take(MOST_LOGGED) {
            tracing::info!(service, backend, "a backend stays drained until `undrain backend`");
        }
        let applied = self.commit(change);
        self.dataplane.follow_peers(config.sync);
        self.set_filters();
        Ok(applied)
    }

    /// The lock is held for a slice at a time.
    fn commit(&self, change: Change) -> Applied {
        let Dataplane { balancer, clock, .. } = &*self.dataplane;
        let mut balancer = balancer.lock();
        let applied = balancer.commit(change, clock.now());
        loop {
            MutexGuard::bump(&mut balancer);
            if balancer.settle(clock.now()) {
                return applied;
            }
        }
    }

    fn set_filters(&self) {
        let (running, ports) = (self.dataplane.running_config(), &self.dataplane.ports);
        for (index, port) in ports.facts.iter().enumerate() {
            let networks = running.networks_without_clients().iter();
            let networks: Vec<_> = networks.filter(|each| is_on(each, &port.name)).collect();
            // Only a card filters multicast, so no other port costs a walk through the services.
            let services = running.services().take_while(|_| port.is_card);
            ports.set_filters(index, RxFilters::new(port.mac, &networks, services));
        }
    }
}

impl Dataplane {
    /// The list of peers is the one part of `sync` that can change while the balancer runs.
    pub(super) fn follow_peers(&self, new: Option<FlowSync>) {
        if let Some((syncer, new)) = self.sync.as_ref().zip(new) {
            syncer.set_peers_of_file(new.peers);
        }
    }

    /// What [`Self::follow_peers`] would change.
    fn other_peers(&self, new: Option<&FlowSync>) -> Vec<Difference> {
        let both = self.sync_setting().zip(new).filter(|(old, new)| old.peers != new.peers);
        Vec::from_iter(both.map(|(old, new)| Difference {
            key: "sync.peers".into(),
            old: old.peers.into(),
            new: new.peers.clone().into(),
        }))
    }

    pub(super) fn sync_setting(&self) -> Option<FlowSync> {
        let peers = self.sync.as_ref()?.peers_of_file();
        Some(FlowSync { peers, ..self.settings.sync.clone()? })
    }
}

fn changed_settings(running: &Config, new: &Config, omitted: Omitted) -> Vec<Problem> {
    let spin = |config: &Config| config.spin.unwrap_or(false);
    let fixed_sync = |config: &Config| config.sync.clone().map(|it| (it.listen, it.secret_file));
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
        ("sync", new.sync.is_some(), fixed_sync(new) == fixed_sync(running)),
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
fn oversized(ports: &[PortFacts], networks: &[Network]) -> Vec<Problem> {
    let problem = |(index, network): (usize, &Network)| {
        let port = ports.iter().find(|port| is_on(network, &port.name))?;
        let mtu = network.mtu.filter(|&mtu| mtu > port.mtu)?;
        let remedy = if port.is_kernel_interface {
            "lower it, or raise the interface's MTU and restart the balancer"
        } else {
            "lower it, or set the port's `mtu` and restart the balancer"
        };
        let cause = format!("port `{}` has an MTU of {}, less than {mtu}", port.name, port.mtu);
        Some(Problem::new(key!(networks[index].mtu), cause, remedy))
    };
    networks.iter().enumerate().filter_map(problem).collect()
}
