//! Decides which of a service's backends take new flows, and builds their pools. A Maglev table is
//! built only if no service has one for the same backends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use sidelane_api::config::{self, Topology};
use xxhash_rust::xxh3::Xxh3;

use super::locality::attracts;
use crate::snapshot::maglev::Maglev;
use crate::snapshot::{Backend, BackendPool, Members, Network, Service};

/// By a digest of their members.
type Maglevs = HashMap<u128, Weak<Maglev>>;

/// It needs no ids, so a health check's verdict needn't wait for a change that is being compiled.
#[derive(Default)]
pub struct PoolBuilder {
    pub hash_seed: u64,
    /// Where the balancer stands.
    pub topology: Topology,
    /// By service: the backends that fail its health check, if any does.
    down: Arc<HashMap<String, BTreeSet<String>>>,
    maglevs: Arc<Mutex<Maglevs>>,
    /// In a rehearsal: the sizes of the tables that would have been built.
    rehearsed: Option<HashMap<u128, usize>>,
    pub maglevs_built: usize,
}

impl PoolBuilder {
    pub fn new(hash_seed: u64) -> Self {
        Self { hash_seed, ..Self::default() }
    }

    /// A builder for another thread. It shares the Maglev tables, and keeps the present verdicts.
    pub fn fork(&self) -> Self {
        let (topology, down) = (self.topology.clone(), self.down.clone());
        Self { topology, down, maglevs: self.maglevs.clone(), ..Self::new(self.hash_seed) }
    }

    /// A builder that only counts the Maglev tables that this one would build.
    pub fn rehearsal(&self) -> Self {
        Self { rehearsed: Some(HashMap::new()), ..self.fork() }
    }

    pub fn rehearsed_bytes(&self) -> usize {
        self.rehearsed.iter().flat_map(HashMap::values).sum()
    }

    pub fn down_of(&self, service: &str) -> Option<&BTreeSet<String>> {
        self.down.get(service)
    }

    /// Returns whether that is news.
    pub fn set_down(&mut self, service: &str, backends: BTreeSet<String>) -> bool {
        let backends = Some(backends).filter(|backends| !backends.is_empty());
        if self.down_of(service) == backends.as_ref() {
            return false;
        }
        let down = Arc::make_mut(&mut self.down);
        match backends {
            Some(backends) => down.insert(service.into(), backends),
            None => down.remove(service),
        };
        true
    }

    /// Forgets the Maglev tables that no snapshot has any more.
    pub fn prune(&self) {
        self.maglevs().retain(|_, maglev| maglev.strong_count() > 0);
    }

    /// Never held while a table is built.
    fn maglevs(&self) -> MutexGuard<'_, Maglevs> {
        self.maglevs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fills in all of a service that follows from its backends' weights, states and health.
    pub fn fill(&mut self, mut service: Service, network: &Network) -> Service {
        let (config, backends) = (&service.config, &mut service.backends);
        self.mark_takers(config, backends);
        let locality: Vec<_> = config
            .locality
            .iter()
            .map(|rule| self.by_location(config, rule, network, backends))
            .collect();
        service.pool = self.pool(config, backends.iter().filter(|it| it.takes_new_flows));
        for frontend in &mut service.frontends {
            frontend.attracts = attracts(config, &locality, frontend.vip);
        }
        service.locality = locality;
        service
    }

    fn mark_takers(&self, config: &config::Service, backends: &mut [Backend]) {
        // With none left, it is likelier that the check is wrong than that all have failed.
        let down = self.down_of(&config.name).filter(|down| {
            config.health_check.is_some()
                && backends.iter().any(|it| it.has_weight(config) && !down.contains(&it.name))
        });
        let is_down = |it: &Backend| down.is_some_and(|down| down.contains(&it.name));
        let is_fit = |it: &Backend| it.has_weight(config) && !is_down(it);
        let any_ready = backends.iter().any(|it| is_fit(it) && it.is_ready(config));
        for backend in backends {
            backend.is_down = is_down(backend) || backend.is_set_down(config);
            backend.takes_new_flows = is_fit(backend) && (backend.is_ready(config) || !any_ready);
        }
    }

    /// A group with no backend that takes new flows is left out, so the others get its share.
    pub fn pool<'a>(
        &mut self,
        config: &config::Service,
        takers: impl Iterator<Item = &'a Backend>,
    ) -> BackendPool {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for backend in takers {
            let group = config.backends[backend.position].group.as_deref();
            groups.entry(group).or_default().push(backend);
        }
        let mut members: Vec<_> =
            groups.values().map(|members| self.members(config, members)).collect();
        if members.len() < 2 {
            return members.pop().map_or(BackendPool::Empty, BackendPool::Flat);
        }
        let weighted: Vec<_> = groups
            .into_keys()
            .map(|group| (group.unwrap_or_default(), config.group_weight(group)))
            .collect();
        BackendPool::Grouped { maglev: self.maglev(&weighted), groups: members.into() }
    }

    fn members(&mut self, config: &config::Service, members: &[&Backend]) -> Members {
        let weighted: Vec<_> = members
            .iter()
            .map(|member| (member.name.as_str(), config.backends[member.position].weight()))
            .collect();
        let ids = members.iter().map(|member| member.id).collect();
        Members { ids, maglev: self.maglev(&weighted) }
    }

    fn maglev(&mut self, members: &[(&str, u16)]) -> Arc<Maglev> {
        let mut digest = Xxh3::new();
        for (name, weight) in members {
            digest.update(&name.len().to_le_bytes());
            digest.update(name.as_bytes());
            digest.update(&weight.to_le_bytes());
        }
        let digest = digest.digest128();
        if let Some(known) = self.maglevs().get(&digest).and_then(Weak::upgrade) {
            return known;
        }
        if let Some(rehearsed) = &mut self.rehearsed {
            rehearsed.insert(digest, Maglev::bytes_for(members.len()));
            return Arc::new(Maglev::Single);
        }
        let maglev = Arc::new(Maglev::build(self.hash_seed, members));
        self.maglevs().insert(digest, Arc::downgrade(&maglev));
        self.maglevs_built += 1;
        maglev
    }
}
