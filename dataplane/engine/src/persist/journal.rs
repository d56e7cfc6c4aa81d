//! Tells the store of each change, and of each table that comes into use.

use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use sidelane_api::config;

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

    /// Comes before any worker can see the change. It and `whole` are lines of [`Saved`] as JSON.
    fn save(&mut self, change: &[u8], whole: &dyn Fn() -> Vec<u8>);

    /// Comes every second or so, with the tables in use by name. Workers go on writing to them.
    /// Returns whether somebody else may have changed their entries.
    fn tend(
        &mut self,
        now: Time,
        tables: &[(String, &dyn Recover)],
        whole: &dyn Fn() -> Vec<u8>,
    ) -> bool;

    /// Whether it has every change. While it doesn't, no id is used again, so that what it has
    /// stays true of the entries that it can name.
    fn is_current(&self) -> bool;

    /// Whether its tables are on huge pages that were set aside.
    fn has_own_memory(&self) -> bool;
}

/// Without a store it does nothing.
#[derive(Default)]
pub struct Journal {
    store: Option<Box<dyn StateStore>>,
    /// Each service as it was last saved. The store wants everything anew after a few changes to a
    /// large service, and the next table would wait while all were turned into text again.
    texts: Option<Texts>,
}

type Texts = BTreeMap<String, Box<RawValue>>;

impl Journal {
    pub fn new(store: Box<dyn StateStore>) -> Self {
        Self { store: Some(store), texts: None }
    }

    pub fn lacks_a_change(&self) -> bool {
        self.store.as_ref().is_some_and(|store| !store.is_current())
    }

    pub fn has_own_memory(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.has_own_memory())
    }

    /// Returns whether a table that has just come into use was moved to a file.
    pub fn take_table(&mut self, kind: RecordKind, records: &Records) -> bool {
        let store = self.store.as_mut().filter(|_| kind.properties().is_saved);
        store.is_some_and(|store| store.take_table(&kind.name(), records.table(kind)))
    }

    /// Saves a change that `compiler` has just made from `base`.
    pub fn save(&mut self, compiler: &Compiler, base: &RunningConfig, change: &Change) {
        let has_news = change.has_new_drains || !change.is_empty();
        let Some(store) = self.store.as_mut().filter(|_| has_news) else { return };
        let texts = self.texts.get_or_insert_with(|| texts_of(base));
        change.delete.iter().for_each(|name| _ = texts.remove(name));
        texts.extend(change.put.iter().map(|service| text_of(service)));
        let names = change.put.iter().map(|service| &service.config.name).chain(&change.delete);
        let saved = Saved {
            networks: change.networks.as_ref().map(|networks| with_ids(networks, &change.tables)),
            clients: Some(if change.networks.is_some() {
                Vec::new()
            } else {
                change.clients.clone()
            }),
            services: names.map(|name| (name.clone(), texts.get(name).map(Box::as_ref))).collect(),
            drains: change.has_new_drains.then(|| compiler.drains().clone()),
            last_scope: compiler.last_scope(),
        };
        let networks = change.networks.as_ref().unwrap_or(&base.networks);
        store.save(&line(&saved), &|| whole(compiler, networks, &change.tables, texts));
    }

    /// See [`StateStore::tend`].
    pub fn tend(
        &mut self,
        compiler: &Compiler,
        running: &RunningConfig,
        records: &Records,
        now: Time,
    ) -> bool {
        let Some(store) = &mut self.store else { return false };
        let kept = running.kinds.iter().filter(|kind| kind.properties().is_saved);
        let tables: Vec<_> =
            kept.map(|&kind| (kind.name(), records.table(kind) as &dyn Recover)).collect();
        let texts = self.texts.get_or_insert_with(|| texts_of(running));
        store.tend(now, &tables, &|| whole(compiler, &running.networks, &running.tables, texts))
    }
}

fn whole(
    compiler: &Compiler,
    networks: &[config::Network],
    tables: &Tables,
    texts: &Texts,
) -> Vec<u8> {
    line(&Saved {
        networks: Some(with_ids(networks, tables)),
        clients: Some(Vec::new()),
        services: texts.iter().map(|(name, text)| (name.clone(), Some(&**text))).collect(),
        drains: Some(compiler.drains().clone()),
        last_scope: compiler.last_scope(),
    })
}

fn with_ids(networks: &[config::Network], tables: &Tables) -> Vec<SavedNetwork> {
    let with_id = |config: &config::Network| {
        let id = tables.networks.named(&config.name)?.id.0.into();
        Some(SavedNetwork { id, config: with_clients(config, tables) })
    };
    networks.iter().filter_map(with_id).collect()
}

const HAS_TEXT_KEYS: &str = "its maps have keys that JSON can hold";

fn line(saved: &Saved<Option<&RawValue>>) -> Vec<u8> {
    let mut line = serde_json::to_vec(saved).expect(HAS_TEXT_KEYS);
    line.push(b'\n');
    line
}

fn texts_of(running: &RunningConfig) -> Texts {
    running.services.values().map(|service| text_of(service)).collect()
}

fn text_of(service: &Service) -> (String, Box<RawValue>) {
    (service.config.name.clone(), to_raw_value(&SavedService::new(service)).expect(HAS_TEXT_KEYS))
}
