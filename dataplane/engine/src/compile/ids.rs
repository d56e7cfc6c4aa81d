//! The small ids by which entries name networks, services, frontends and backends.

use std::collections::{BTreeSet, HashMap, VecDeque};

use crate::persist::saved::ServiceIds;
use crate::snapshot::NetworkId;
use crate::table::Meta;

/// Ids from 1 up to a limit. One that is given up stays out of use until no entry can name it.
pub struct Ids {
    limit: u32,
    /// The first id that has never been used.
    next: u32,
    /// The lowest is taken first, which keeps the arrays by id short.
    free: BTreeSet<u32>,
    /// Each with the generation of the first snapshot that lacks it.
    retired: VecDeque<(u64, u32)>,
}

impl Ids {
    fn new(limit: u32) -> Self {
        Self { limit, next: 1, free: BTreeSet::new(), retired: VecDeque::new() }
    }

    pub fn available(&self) -> usize {
        (self.limit - self.next) as usize + self.free.len()
    }

    /// An unused id. One must be [`Self::available`].
    fn take(&mut self) -> u32 {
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

/// The ids that an earlier process gave, by name.
#[derive(Default)]
pub struct Inheritance {
    pub networks: HashMap<String, u32>,
    pub services: HashMap<String, ServiceIds>,
}

pub struct Registry {
    pub networks: Ids,
    pub services: Ids,
    pub frontends: Ids,
    pub backends: Ids,
    /// Only while the earlier process's configuration is being compiled.
    pub inheritance: Option<Inheritance>,
}

impl Registry {
    pub fn new() -> Self {
        Self {
            networks: Ids::new(NetworkId::LIMIT),
            services: Ids::new(Meta::OWNERS),
            frontends: Ids::new(Meta::OWNERS),
            backends: Ids::new(Meta::BACKENDS),
            inheritance: None,
        }
    }

    /// A registry that gives these ids to the same names again, unless they are contradictory.
    pub fn inheriting(inheritance: Inheritance) -> Option<Self> {
        let (empty, services) = (Self::new(), || inheritance.services.values());
        Some(Self {
            networks: empty.networks.with(inheritance.networks.values().copied())?,
            services: empty.services.with(services().map(|ids| ids.service))?,
            frontends: empty
                .frontends
                .with(services().flat_map(|ids| &ids.frontends).map(|&(.., id)| id))?,
            backends: empty
                .backends
                .with(services().flat_map(|ids| ids.backends.values().copied()))?,
            inheritance: Some(inheritance),
        })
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

    pub fn new_frontend(&mut self) -> u32 {
        self.frontends.take()
    }

    pub fn new_backend(&mut self, service: &str, name: &str) -> u32 {
        let inherited = self.inherited(service).and_then(|ids| ids.backends.get(name).copied());
        inherited.unwrap_or_else(|| self.backends.take())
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
        let mut ids = Ids::new(5);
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
