//! Makes the next snapshot of what has been compiled. Housekeeping waits meanwhile, so all that is
//! slow is done before, by the compiler, or in slices.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use sidelane_api::config;
use sidelane_api::messages::Applied;

use super::pools::PoolBuilder;
use super::{Change, RunningConfig, service};
use crate::Time;
use crate::conntrack::{Lifetime, RecordKind};
use crate::snapshot::rcu::{Publisher, Reader, Snapshot};
use crate::snapshot::{Index, Learned, Networks, Service, Tables, set_by_id};
use crate::steer::Shared;

/// A slice ends with the service that reaches one of these.
const BACKENDS_A_SLICE: usize = 4096;
const MAGLEVS_A_SLICE: usize = 16;
/// After this long, no entry that was stamped under an earlier snapshot passes for fresh.
const RECHECK_SECONDS: u64 = Lifetime::STALE as u64 + 2;

/// A service as it was and as it is.
pub type Succession = (Option<Arc<Service>>, Option<Arc<Service>>);

/// A snapshot that no worker has seen yet.
pub struct Transition {
    pub next: Tables,
    /// The services whose backends have come, gone or moved.
    pub successions: Vec<Succession>,
    /// Whether flows find or treat any service otherwise than before.
    changes_fronts: bool,
}

/// Has the running configuration, and the snapshots that workers read it from.
pub struct SnapshotPublisher {
    shared: Arc<Shared>,
    snapshots: Publisher<Tables>,
    networks: Arc<[config::Network]>,
    services: Arc<BTreeMap<String, Arc<Service>>>,
    kinds: Vec<RecordKind>,
    pools: PoolBuilder,
    swept: u64,
    /// The services that were compiled with other verdicts of their health check, or other learned
    /// routes, than the latest.
    outdated: BTreeSet<String>,
    /// By id: the services that have just shut somebody out, and the second until which each of
    /// their packets is checked.
    rechecked: BTreeMap<u32, u64>,
    /// By network: the addresses from which new NAT flows may get their ports.
    nat_sources: BTreeMap<String, BTreeSet<IpAddr>>,
    /// By network.
    learned: BTreeMap<String, Learned>,
}

impl SnapshotPublisher {
    pub fn new(shared: Arc<Shared>, hash_seed: u64) -> Self {
        let (networks, services, kinds, swept, outdated, rechecked, nat_sources, learned) =
            Default::default();
        let (snapshots, pools) = (Publisher::new(Tables::default()), PoolBuilder::new(hash_seed));
        Self {
            shared,
            snapshots,
            networks,
            services,
            kinds,
            pools,
            swept,
            outdated,
            rechecked,
            nat_sources,
            learned,
        }
    }

    pub fn reader(&mut self) -> Reader<Tables> {
        self.snapshots.reader()
    }

    pub fn current(&self) -> Snapshot<'_, Tables> {
        self.snapshots.current()
    }

    pub fn tables(&self) -> &Tables {
        self.current().get()
    }

    /// The snapshots that workers still held when [`Self::reclaim`] looked, oldest first.
    pub fn retired(&self) -> &[Arc<Tables>] {
        self.snapshots.retired()
    }

    pub fn reclaim(&mut self) {
        self.snapshots.reclaim();
    }

    /// Without their clients.
    pub fn networks(&self) -> &[config::Network] {
        &self.networks
    }

    pub fn services(&self) -> &BTreeMap<String, Arc<Service>> {
        &self.services
    }

    /// The tables of records that any service has needed so far.
    pub fn kinds(&self) -> &[RecordKind] {
        &self.kinds
    }

    pub fn running_config(&self) -> RunningConfig {
        RunningConfig {
            tables: self.tables().clone(),
            networks: self.networks.clone(),
            services: self.services.clone(),
            kinds: self.kinds.clone(),
            pools: self.pools.fork(),
            swept: self.swept,
        }
    }

    pub fn stand_at(&mut self, topology: config::Topology) {
        self.pools.topology = topology;
    }

    /// No entry names an id that was retired up to this generation of the configuration.
    pub fn note_swept(&mut self, generation: u64) {
        self.swept = generation;
        self.pools.prune();
    }

    /// Takes the backends that fail a service's health check. Then call [`Self::renew_outdated`].
    pub fn set_down(&mut self, service: String, backends: BTreeSet<String>) {
        if self.pools.set_down(&service, backends) {
            self.outdated.insert(service);
        }
    }

    pub fn set_nat_sources(&mut self, sources: BTreeMap<String, BTreeSet<IpAddr>>) {
        self.nat_sources = sources;
        let networks = self.completed(Networks::clone(&self.tables().networks));
        // No id comes or goes, so the generation stays.
        self.snapshots.publish(Tables { networks, ..self.tables().clone() });
    }

    /// Replaces a network's learned routes. Then [`Self::publish`] the transition, and call
    /// [`Self::renew_outdated`].
    pub fn learn(&mut self, network: &str, learned: Option<Learned>, now: Time) -> Transition {
        self.learned.remove(network);
        self.learned.extend(learned.map(|learned| (network.into(), learned)));
        let mut transition = self.successor(now);
        let networks = Arc::make_mut(&mut transition.next.networks);
        networks.iter_mut().for_each(|each| each.learn(self.learned.get(&each.config.name)));
        let rerouted = self.services.values().filter(|it| service::has_outdated_hops(it, networks));
        self.outdated.extend(rerouted.map(|service| service.config.name.clone()));
        transition
    }

    /// The networks with what the configuration doesn't say: NAT sources and learned routes.
    fn completed(&self, mut networks: Networks) -> Arc<Networks> {
        for network in networks.iter_mut() {
            network.limit_nat_sources(self.nat_sources.get(&network.config.name));
            network.learn(self.learned.get(&network.config.name));
        }
        Arc::new(networks)
    }

    /// Makes a change part of the running configuration. Then [`Self::publish`] the transition.
    pub fn apply(&mut self, change: Change, now: Time) -> (Applied, Option<Transition>) {
        let generation = self.tables().config_generation;
        if change.is_empty() {
            return (Applied { generation, ..change.applied }, None);
        }
        let Change { networks, put, delete, new_kinds, tables, index, pools, applied, .. } = change;
        // Health checks may have changed the index, and the verdicts, while it was compiled.
        let index = index.filter(|_| Arc::ptr_eq(&tables.index, &self.tables().index));
        let names = put.iter().map(|service| &service.config.name);
        let outdated = names.filter(|name| pools.down_of(name) != self.pools.down_of(name));
        self.outdated.extend(outdated.cloned());

        self.kinds.extend(new_kinds);
        let (mut transition, generation) = (self.successor(now), generation + 1);
        (transition.next.clients, transition.next.config_generation) = (tables.clients, generation);
        let has_new_networks = networks.is_some();
        if let Some(configs) = networks {
            transition.next.networks = self.completed(Arc::unwrap_or_clone(tables.networks));
            (self.networks, transition.changes_fronts) = (configs, true);
        }
        let rerouted =
            put.iter().filter(|it| service::has_outdated_hops(it, &transition.next.networks));
        self.outdated.extend(rerouted.map(|service| service.config.name.clone()));
        delete.iter().for_each(|name| self.remove(&mut transition, name));
        put.into_iter().for_each(|it| self.install(&mut transition, it, has_new_networks));
        self.reindex(&mut transition, index);
        (Applied { generation, ..applied }, Some(transition))
    }

    /// Compiles a slice of the outdated services again. Then [`Self::publish`] the transition.
    pub fn renew_outdated(&mut self, now: Time) -> Option<Transition> {
        let mut transition = (!self.outdated.is_empty()).then(|| self.successor(now))?;
        let (mut backends, enough) = (0, self.pools.maglevs_built + MAGLEVS_A_SLICE);
        while backends < BACKENDS_A_SLICE
            && self.pools.maglevs_built < enough
            && let Some(name) = self.outdated.pop_first()
        {
            let Some(old) = self.services.get(&name) else { continue };
            let new = service::renew(old, &transition.next.networks, &mut self.pools);
            backends += new.backends.len();
            self.install(&mut transition, Arc::new(new), false);
        }
        self.reindex(&mut transition, None);
        Some(transition)
    }

    /// Lets the burst path trust entries again once all were checked. Then [`Self::publish`] the
    /// transition.
    pub fn end_rechecks(&mut self, now: Time) -> Option<Transition> {
        self.rechecked.extract_if(.., |_, until| *until <= now.second()).last()?;
        let mut transition = Transition { changes_fronts: true, ..self.successor(now) };
        self.reindex(&mut transition, None);
        Some(transition)
    }

    pub fn publish(&mut self, mut next: Tables) {
        if next.outdates_translations_of(self.tables()) {
            next.recheck_nat_until = next.changed + u64::from(Lifetime::STALE);
        }
        self.snapshots.publish(next);
        self.reclaim();
    }

    fn successor(&self, now: Time) -> Transition {
        let current = self.tables();
        let next =
            Tables { generation: current.generation + 1, changed: now.second(), ..current.clone() };
        Transition { next, successions: Vec::new(), changes_fronts: false }
    }

    fn remove(&mut self, transition: &mut Transition, name: &str) {
        let Some(old) = Arc::make_mut(&mut self.services).remove(name) else { return };
        self.pools.set_down(name, BTreeSet::new());
        transition.next.services[old.id as usize] = None;
        transition.changes_fronts = true;
        transition.swap_backends((Some(old), None));
    }

    fn install(&mut self, transition: &mut Transition, new: Arc<Service>, has_new_networks: bool) {
        new.frontends.iter().for_each(|frontend| self.shared.room.enrol(frontend));
        if new.config.health_check.is_none() {
            self.pools.set_down(&new.config.name, BTreeSet::new());
        }
        let old = Arc::make_mut(&mut self.services).insert(new.config.name.clone(), new.clone());
        set_by_id(&mut transition.next.services, new.id, Some(new.clone()));
        transition.changes_fronts |= old.as_ref().is_none_or(|old| !old.has_front_of(&new));
        if old.as_ref().is_some_and(|old| new.narrows(old)) {
            self.rechecked.insert(new.id, transition.next.changed + RECHECK_SECONDS);
            transition.changes_fronts = true;
        }
        // Unless backends come, go or move, workers keep the arrays that are in their caches.
        if has_new_networks || old.as_ref().is_none_or(|old| !old.has_backends_of(&new)) {
            transition.swap_backends((old, Some(new)));
        }
    }

    fn reindex(&self, transition: &mut Transition, built: Option<Arc<Index>>) {
        let Transition { next, changes_fronts: true, .. } = transition else { return };
        let services = self.services.values().map(|service| &**service);
        let build = || Arc::new(Index::new(&next.networks, services, &self.rechecked));
        next.index = built.filter(|_| self.rechecked.is_empty()).unwrap_or_else(build);
        let is_alone = self.shared.neighbors.exchange.is_alone();
        next.claims = Arc::new(next.claims.succeed(&next.networks, &next.index, is_alone));
    }
}

impl Transition {
    fn swap_backends(&mut self, (old, new): Succession) {
        let backends = Arc::make_mut(&mut self.next.backends);
        old.iter().flat_map(|old| &old.backends).for_each(|backend| backends.remove(backend));
        if let Some(new) = &new {
            (0..new.backends.len()).for_each(|position| backends.insert(new, position));
        }
        self.successions.push((old, new));
    }
}
