//! Compiles a request that has been found valid.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use sidelane_api::config;
use sidelane_api::messages::{Applied, ClientChanges};

use super::pools::PoolBuilder;
use super::{Compiler, Error, FreeMemory, Request, RunningConfig, capacity, networks, service};
use crate::conntrack::RecordKind;
use crate::snapshot::{Index, Network, Service, Tables};

/// A compiled change. It has its ids already, so it must be committed, and before the next is made.
#[must_use]
pub struct Change {
    /// All of them, without their clients, if any has changed.
    pub(crate) networks: Option<Arc<[config::Network]>>,
    pub(crate) clients: Vec<ClientChanges>,
    pub(crate) put: Vec<Arc<Service>>,
    pub(crate) delete: Vec<String>,
    pub(crate) has_new_drains: bool,
    /// The tables of records that its services are the first to need.
    pub(crate) new_kinds: Vec<RecordKind>,
    /// The snapshot that it started from, with the new networks and clients.
    pub(crate) tables: Tables,
    /// Built ahead, if flows will find or treat any service otherwise.
    pub(super) index: Option<Arc<Index>>,
    /// With the verdicts of health checks that its services were compiled by.
    pub(super) pools: PoolBuilder,
    pub(super) applied: Applied,
}

impl Compiler {
    /// `table_bytes` tells how much memory a table of records takes when it comes into use.
    pub fn build(
        &mut self,
        base: &RunningConfig,
        request: Request,
        free: FreeMemory,
        table_bytes: impl Fn(RecordKind) -> usize,
    ) -> Result<Change, Error> {
        let new_kinds = new_kinds(&base.kinds, &request.put);
        capacity::check_ids(&request, &self.ids)?;
        let table_bytes = new_kinds.iter().copied().map(table_bytes).sum();
        capacity::check_memory(base, &request, table_bytes, free)?;

        let Request { networks, clients, put, delete, drains, drains_kept } = request;
        let (mut tables, mut pools) = (base.tables.clone(), base.pools.fork());
        if let Some(configs) = &networks {
            let old = &base.tables.networks;
            let mut new = networks::compile(configs, old, &self.attachment, &mut self.ids);
            new.iter_mut().for_each(|new| new.learn(old.get(new.id).map(Network::learned)));
            tables.networks = Arc::new(new);
        }
        self.client_locations.apply(&clients, &base.tables, &mut tables);
        let services_changed = delete.len() + put.iter().filter(|it| !base.has(it)).count();
        let compile = |config: config::Service| {
            let all = networks.as_deref().unwrap_or(&base.networks);
            let arms = [config.network_in(all), config.backend_network_in(all)].map(|arm| {
                arm.and_then(|it| tables.networks.named(&it.name)).expect("it was validated")
            });
            let old = base.services.get(&config.name).map(Arc::as_ref);
            Arc::new(service::compile(config, arms, old, &mut self.ids, &mut pools))
        };
        let put = put.into_iter().map(compile).collect();
        let tables_built = pools.maglevs_built;
        let mut change = Change {
            networks: networks.map(Arc::from),
            clients,
            put,
            delete,
            has_new_drains: std::mem::replace(&mut self.drains, drains) != self.drains,
            new_kinds,
            tables,
            index: None,
            pools,
            applied: Applied { services_changed, tables_built, drains_kept, generation: 0 },
        };
        if change.changes_fronts(base) {
            let services = change.services_after(base);
            let index = Index::new(&change.tables.networks, services, &BTreeMap::new());
            change.index = Some(Arc::new(index));
        }
        self.retire_ids(base, &change);
        Ok(change)
    }

    fn retire_ids(&mut self, base: &RunningConfig, change: &Change) {
        let generation = base.tables.config_generation + 1;
        let is_gone = |id: &_| change.tables.networks.get(*id).is_none();
        for id in base.tables.networks.iter().map(|old| old.id).filter(is_gone) {
            self.ids.networks.retire(id.0.into(), generation);
        }
        let replaced = change.put.iter().map(|new| (&new.config.name, Some(&**new)));
        for (name, new) in change.delete.iter().map(|name| (name, None)).chain(replaced) {
            base.services.get(name).inspect(|old| self.ids.retire(old, new, generation));
        }
    }
}

impl Change {
    /// Whether workers would see no difference. The drains may have changed all the same.
    pub(crate) fn is_empty(&self) -> bool {
        self.networks.is_none()
            && self.clients.is_empty()
            && self.put.is_empty()
            && self.delete.is_empty()
    }

    fn changes_fronts(&self, base: &RunningConfig) -> bool {
        let keeps_front = |new: &Arc<Service>| {
            base.services.get(&new.config.name).is_some_and(|old| old.has_front_of(new))
        };
        self.networks.is_some() || !self.delete.is_empty() || !self.put.iter().all(keeps_front)
    }

    /// In the order of their names.
    pub(crate) fn services_after<'a>(
        &'a self,
        base: &'a RunningConfig,
    ) -> impl Iterator<Item = &'a Service> {
        let touched: HashSet<_> =
            self.put.iter().map(|it| &it.config.name).chain(&self.delete).collect();
        let untouched = base.services.values().filter(|it| !touched.contains(&it.config.name));
        let mut all: Vec<_> = untouched.chain(&self.put).map(Arc::as_ref).collect();
        all.sort_by_key(|service| &service.config.name);
        all.into_iter()
    }
}

/// A table costs memory and sweeping only once a service needs it.
fn new_kinds(in_use: &[RecordKind], services: &[config::Service]) -> Vec<RecordKind> {
    let mut kinds = Vec::new();
    for kind in services.iter().flat_map(RecordKind::needed_by) {
        if !in_use.contains(&kind) && !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds
}
