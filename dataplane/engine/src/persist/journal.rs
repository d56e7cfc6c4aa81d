//! What a draft tells the store.

use sidelane_api::config;
use sidelane_api::messages::ClientChanges;

use super::saved::{Saved, SavedNetwork, SavedService};
use super::store::is_kept;
use crate::Time;
use crate::compile::running::with_clients;
use crate::compile::{Change, Draft};
use crate::conntrack::RecordKind;
use crate::snapshot::{Service, Tables};
use crate::table::Recover;

impl Draft {
    /// Has the store look after its files. Call it every second or so.
    pub fn tend_store(&mut self, now: Time) {
        let Some(mut store) = self.store.take() else { return };
        let kept = self.kinds.iter().filter(|&&kind| is_kept(kind));
        let tables: Vec<_> = kept
            .map(|&kind| (kind.name(), self.shared.records.table(kind) as &dyn Recover))
            .collect();
        let services = || self.base.services.values().map(|service| &**service);
        let whole = || self.whole(&self.base.networks, &self.base.tables, services());
        if store.tend(now, &tables, &whole) {
            self.shared.recount(&self.kinds);
        }
        self.store = Some(store);
    }

    /// Whether a table that has just come into use is in a file, or is about to be.
    pub(crate) fn keep_table(&mut self, kind: RecordKind) -> bool {
        let table = self.shared.records.table(kind);
        is_kept(kind)
            && (self.compiler.registry.inheritance.is_some()
                || self.store.as_mut().is_some_and(|store| store.take_table(&kind.name(), table)))
    }

    pub(crate) fn save(
        &mut self,
        change: &Change,
        clients: Vec<ClientChanges>,
        has_new_drains: bool,
    ) {
        let Some(mut store) = self.store.take() else { return };
        let deleted = change.delete.iter().map(|name| (name.clone(), None));
        let saved = Saved {
            networks: change.networks.as_ref().map(|networks| with_ids(networks, &change.tables)),
            clients: Some(if change.networks.is_some() { Vec::new() } else { clients }),
            services: change.put.iter().map(|service| entry(service)).chain(deleted).collect(),
            drains: has_new_drains.then(|| self.drains.clone()),
            last_scope: self.compiler.last_scope,
        };
        let networks = change.networks.as_ref().unwrap_or(&self.base.networks);
        store.save(&saved, &|| self.whole(networks, &change.tables, self.services_after(change)));
        self.store = Some(store);
    }

    fn whole<'a>(
        &self,
        networks: &[config::Network],
        tables: &Tables,
        services: impl Iterator<Item = &'a Service>,
    ) -> Saved {
        Saved {
            networks: Some(with_ids(networks, tables)),
            clients: Some(Vec::new()),
            services: services.map(entry).collect(),
            drains: Some(self.drains.clone()),
            last_scope: self.compiler.last_scope,
        }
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
