//! Tells the store of each change, and of each table that comes into use.

use sidelane_api::config;

use super::recovery::is_kept;
use super::saved::{Saved, SavedNetwork, SavedService};
use crate::Time;
use crate::compile::{Change, Compiler, RunningConfig, with_clients};
use crate::conntrack::{RecordKind, Records};
use crate::snapshot::{Service, Tables};
use crate::table::Recover;

/// The place where a balancer's state outlasts it. Nothing here can fail, and nothing but the next
/// change waits for it, so it may take its time.
pub trait StateStore: Send {
    /// Offers a table that is about to get its first entry. Returns whether it was moved to a file.
    fn take_table(&mut self, name: &str, table: &dyn Recover) -> bool;

    /// Comes before any worker can see the change.
    fn save(&mut self, change: &Saved, whole: &dyn Fn() -> Saved);

    /// Comes every second or so, with the tables in use by name. Workers go on writing to them.
    /// Returns whether somebody else may have changed their entries.
    fn tend(
        &mut self,
        now: Time,
        tables: &[(String, &dyn Recover)],
        whole: &dyn Fn() -> Saved,
    ) -> bool;

    /// Whether it has every change. While it doesn't, no id is used again, so that what it has
    /// stays true of the entries that it can name.
    fn is_current(&self) -> bool;

    /// Whether its tables are on huge pages that were set aside.
    fn has_own_memory(&self) -> bool;
}

/// Without a store it does nothing.
#[derive(Default)]
pub struct Journal(Option<Box<dyn StateStore>>);

impl Journal {
    pub fn new(store: Box<dyn StateStore>) -> Self {
        Self(Some(store))
    }

    pub fn lacks_a_change(&self) -> bool {
        self.0.as_ref().is_some_and(|store| !store.is_current())
    }

    pub fn has_own_memory(&self) -> bool {
        self.0.as_ref().is_some_and(|store| store.has_own_memory())
    }

    /// Returns whether a table that has just come into use was moved to a file.
    pub fn take_table(&mut self, kind: RecordKind, records: &Records) -> bool {
        let store = self.0.as_mut().filter(|_| is_kept(kind));
        store.is_some_and(|store| store.take_table(&kind.name(), records.table(kind)))
    }

    /// Saves a change that `compiler` has just made from `base`.
    pub fn save(&mut self, compiler: &Compiler, base: &RunningConfig, change: &Change) {
        let has_news = change.has_new_drains || !change.is_empty();
        let Some(store) = self.0.as_mut().filter(|_| has_news) else { return };
        let deleted = change.delete.iter().map(|name| (name.clone(), None));
        let saved = Saved {
            networks: change.networks.as_ref().map(|networks| with_ids(networks, &change.tables)),
            clients: Some(if change.networks.is_some() {
                Vec::new()
            } else {
                change.clients.clone()
            }),
            services: change.put.iter().map(|service| entry(service)).chain(deleted).collect(),
            drains: change.has_new_drains.then(|| compiler.drains().clone()),
            last_scope: compiler.last_scope(),
        };
        let networks = change.networks.as_ref().unwrap_or(&base.networks);
        store.save(&saved, &|| {
            whole(compiler, networks, &change.tables, change.services_after(base))
        });
    }

    /// See [`StateStore::tend`].
    pub fn tend(
        &mut self,
        compiler: &Compiler,
        running: &RunningConfig,
        records: &Records,
        now: Time,
    ) -> bool {
        let Some(store) = &mut self.0 else { return false };
        let kept = running.kinds.iter().filter(|&&kind| is_kept(kind));
        let tables: Vec<_> =
            kept.map(|&kind| (kind.name(), records.table(kind) as &dyn Recover)).collect();
        let services = || running.services.values().map(|service| &**service);
        store
            .tend(now, &tables, &|| whole(compiler, &running.networks, &running.tables, services()))
    }
}

fn whole<'a>(
    compiler: &Compiler,
    networks: &[config::Network],
    tables: &Tables,
    services: impl Iterator<Item = &'a Service>,
) -> Saved {
    Saved {
        networks: Some(with_ids(networks, tables)),
        clients: Some(Vec::new()),
        services: services.map(entry).collect(),
        drains: Some(compiler.drains().clone()),
        last_scope: compiler.last_scope(),
    }
}

fn with_ids(networks: &[config::Network], tables: &Tables) -> Vec<SavedNetwork> {
    let with_id = |config: &config::Network| {
        let id = tables.networks.named(&config.name)?.id.0.into();
        Some(SavedNetwork { id, config: with_clients(config, tables) })
    };
    networks.iter().filter_map(with_id).collect()
}

fn entry(service: &Service) -> (String, Option<SavedService>) {
    (service.config.name.clone(), Some(SavedService::new(service)))
}
