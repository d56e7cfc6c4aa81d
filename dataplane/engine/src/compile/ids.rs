//! The small ids by which entries name networks, services, frontends and backends.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use sidelane_api::config::{self, Protocol};

use crate::snapshot::{Backend, NetworkId, Service, Tracking};
use crate::table::Meta;

/// Ids from 1 up to a limit. One that is given up stays out of use until no entry can name it.
pub struct IdPool {
    limit: u32,
    /// The first id that has never been used.
    next: u32,
    /// The lowest is taken first, which keeps the arrays by id short.
    free: BTreeSet<u32>,
    /// Each with the first generation of the configuration that lacks it.
    retired: VecDeque<(u64, u32)>,
}

impl IdPool {
    fn new(limit: u32) -> Self {
        Self { limit, next: 1, free: BTreeSet::new(), retired: VecDeque::new() }
    }

    pub fn available(&self) -> usize {
        (self.limit - self.next) as usize + self.free.len()
    }

    /// An unused id. One must be [`Self::available`].
    pub fn take(&mut self) -> u32 {
        self.free.pop_first().unwrap_or_else(|| {
            assert!(self.next < self.limit, "ids are counted before a change is made");
            self.next += 1;
            self.next - 1
        })
    }

    /// Ids of which these are in use. `None` if one is out of range or repeated.
    fn with(&self, used: impl Iterator<Item = u32>) -> Option<Self> {
        let mut taken = BTreeSet::new();
        for id in used {
            ((1..self.limit).contains(&id) && taken.insert(id)).then_some(())?;
        }
        let next = taken.last().map_or(1, |last| last + 1);
        let free = (1..next).filter(|id| !taken.contains(id)).collect();
        Some(Self { next, free, ..Self::new(self.limit) })
    }

    pub fn retire(&mut self, id: u32, generation: u64) {
        self.retired.push_back((generation, id));
    }

    fn release(&mut self, generation: u64) {
        while let Some((_, id)) = self.retired.pop_front_if(|(retired, _)| *retired <= generation) {
            self.free.insert(id);
        }
    }
}

/// Later releases must read this from the journal.
#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceIds {
    pub service: u32,
    pub scope: u32,
    pub frontends: FrontendIds,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inner_frontends: FrontendIds,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub egress_frontends: FrontendIds,
    pub backends: BTreeMap<String, u32>,
}

pub type FrontendIds = Vec<(IpAddr, Protocol, u32)>;

impl ServiceIds {
    pub fn of(service: &Service) -> Self {
        let [frontends, inner_frontends, egress_frontends] = frontend_ids(service);
        Self {
            service: service.id,
            scope: service.scope,
            frontends,
            inner_frontends,
            egress_frontends,
            backends: service.backends.iter().map(|it| (it.name.clone(), it.id)).collect(),
        }
    }

    pub fn all_frontends(&self) -> [&FrontendIds; 3] {
        [&self.frontends, &self.inner_frontends, &self.egress_frontends]
    }
}

/// Those of a service's outer, inner and egress frontends.
pub fn frontend_ids(service: &Service) -> [FrontendIds; 3] {
    let mut ids = <[FrontendIds; 3]>::default();
    for it in &service.frontends {
        let list = if it.tracking == Tracking::Egress { 2 } else { usize::from(it.is_inner()) };
        ids[list].push((it.vip, it.protocol, it.id));
    }
    ids
}

/// The ids that an earlier process gave, by name.
#[derive(Default)]
pub struct Inheritance {
    pub networks: HashMap<String, u32>,
    pub services: HashMap<String, ServiceIds>,
    pub last_scope: u32,
}

pub struct IdRegistry {
    pub networks: IdPool,
    pub services: IdPool,
    pub frontends: IdPool,
    pub backends: IdPool,
    /// The scope of each association group.
    groups: HashMap<String, u32>,
    pub last_scope: u32,
    /// Only while the earlier process's configuration is being compiled.
    inheritance: Option<Inheritance>,
}

impl IdRegistry {
    pub fn new() -> Self {
        Self {
            networks: IdPool::new(NetworkId::LIMIT),
            services: IdPool::new(Meta::OWNERS),
            frontends: IdPool::new(Meta::OWNERS),
            backends: IdPool::new(Meta::BACKENDS),
            groups: HashMap::new(),
            last_scope: 0,
            inheritance: None,
        }
    }

    /// A registry that gives these ids to the same names again, unless they are contradictory.
    pub fn inheriting(inheritance: Inheritance) -> Option<Self> {
        let (empty, services) = (Self::new(), || inheritance.services.values());
        Some(Self {
            networks: empty.networks.with(inheritance.networks.values().copied())?,
            services: empty.services.with(services().map(|ids| ids.service))?,
            frontends: empty.frontends.with(
                services().flat_map(ServiceIds::all_frontends).flatten().map(|&(.., id)| id),
            )?,
            backends: empty
                .backends
                .with(services().flat_map(|ids| ids.backends.values().copied()))?,
            groups: empty.groups,
            last_scope: inheritance.last_scope,
            inheritance: Some(inheritance),
        })
    }

    pub fn forget_inheritance(&mut self) {
        self.inheritance = None;
    }

    pub fn inherited(&self, service: &str) -> Option<&ServiceIds> {
        self.inheritance.as_ref()?.services.get(service)
    }

    pub fn new_network(&mut self, name: &str) -> u32 {
        let inherited = self.inheritance.as_ref().and_then(|it| it.networks.get(name).copied());
        inherited.unwrap_or_else(|| self.networks.take())
    }

    pub fn new_service(&mut self, name: &str) -> u32 {
        self.inherited(name).map(|ids| ids.service).unwrap_or_else(|| self.services.take())
    }

    pub fn new_backend(&mut self, service: &str, name: &str) -> u32 {
        let inherited = self.inherited(service).and_then(|ids| ids.backends.get(name).copied());
        inherited.unwrap_or_else(|| self.backends.take())
    }

    pub fn scope(&mut self, config: &config::Service, old: Option<&Service>) -> u32 {
        if let Some(scope) = self.inherited(&config.name).map(|ids| ids.scope) {
            self.groups.extend(config.association_group.clone().map(|group| (group, scope)));
            return scope;
        }
        let mut fresh = || {
            self.last_scope += 1;
            self.last_scope
        };
        match (&config.association_group, old) {
            (group, Some(old)) if *group == old.config.association_group => old.scope,
            (Some(group), _) => *self.groups.entry(group.clone()).or_insert_with(fresh),
            (None, _) => fresh(),
        }
    }

    /// Retires the ids that `old` has and `new` lacks.
    pub fn retire(&mut self, old: &Service, new: Option<&Service>, generation: u64) {
        let kept: HashSet<_> = new.iter().flat_map(|new| &new.frontends).map(|it| it.id).collect();
        for frontend in old.frontends.iter().filter(|old| !kept.contains(&old.id)) {
            self.frontends.retire(frontend.id, generation);
        }
        let is_kept = |old: &Backend| {
            new.and_then(|new| new.backend_named(&old.name)).is_some_and(|new| new.id == old.id)
        };
        for backend in old.backends.iter().filter(|backend| !is_kept(backend)) {
            self.backends.retire(backend.id, generation);
        }
        if new.is_none() {
            self.services.retire(old.id, generation);
        }
    }

    /// Frees the ids that were retired up to `generation`. No worker may have an older snapshot,
    /// and every table must have been swept since none had.
    pub fn release(&mut self, generation: u64) {
        for ids in [&mut self.networks, &mut self.services, &mut self.frontends, &mut self.backends]
        {
            ids.release(generation);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_reused_only_after_its_release() {
        let mut ids = IdPool::new(5);
        let [first, second] = [ids.take(), ids.take()];
        ids.retire(first, 7);
        ids.retire(second, 8);
        ids.release(6);
        assert_eq!((ids.take(), ids.available()), (3, 1));
        ids.release(7);
        assert_eq!([ids.take(), ids.take()], [first, 4]);
        assert_eq!(ids.available(), 0);
    }
}
