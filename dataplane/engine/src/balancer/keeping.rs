//! What a balancer tells the place where its state outlasts it, and how it starts from there.

use std::os::fd::BorrowedFd;

use sidelane_api::config;
use sidelane_api::messages::ServiceChanges;
use sidelane_api::validate;

use super::publish::{check_each, refuse};
use super::registry::{Inheritance, Registry};
use super::saved::{Saved, SavedNetwork, SavedService};
use super::{Balancer, Error, sweeper};
use crate::Time;
use crate::records::Kind;
use crate::snapshot::Tables;
use crate::steer::Context;
use crate::table::{Finding, Keying, Layout, Meta, Recover, Recovered, RecoveryError};

/// Nothing here can fail. A store that has missed a change must see to it that nobody believes it.
pub trait Store: Send {
    /// Offers a table that is about to get its first entry. Returns whether it was moved to a file.
    fn take_table(&mut self, name: &str, table: &dyn Recover) -> bool;

    /// Comes before any worker can see the change.
    fn save(&mut self, change: &Saved, whole: &dyn Fn() -> Saved);

    /// Comes with every turn of housekeeping.
    fn tick(&mut self, now: Time, whole: &dyn Fn() -> Saved);
}

/// A table that the restored services need.
pub struct NeededTable<'a> {
    pub name: String,
    pub table: &'a dyn Recover,
    kind: Kind,
    keying: Keying,
    cx: Context<'a>,
}

impl NeededTable<'_> {
    /// See [`Recover::recover`].
    pub fn recover(&self, file: BorrowedFd, layout: Layout) -> Result<Recovered, RecoveryError> {
        self.table.recover(file, layout, self.keying, &|meta| self.judge(meta))
    }

    /// Whether it has one entry for each connection.
    pub fn lists_connections(&self) -> bool {
        matches!(self.kind, Kind::Flows(_) | Kind::Nat(_) | Kind::Paths(_))
    }

    fn judge(&self, meta: Meta) -> Finding {
        if sweeper::is_dead(&self.cx, self.kind, meta) {
            return Finding::Dead;
        }
        let tables = self.cx.tables;
        let owner = match self.kind {
            Kind::Affinity(_) => Some(meta.owner()),
            _ => tables.index.frontend(meta.owner()).map(|frontend| frontend.service),
        };
        let is_own = tables.backends.place(meta.backend()).map(|(service, _)| service) == owner;
        if is_own { Finding::Live } else { Finding::Impossible }
    }
}

/// `None` for records that are too short-lived to be worth keeping.
fn keying(kind: Kind) -> Option<Keying> {
    match kind {
        Kind::Fragments(_) => None,
        Kind::Flows(_) | Kind::Nat(_) | Kind::Paths(_) | Kind::Affinity(_) => {
            Some(Keying::WithOwner)
        }
        Kind::NatReplies(_) | Kind::Tags | Kind::Addresses | Kind::Legs | Kind::LegReplies => {
            Some(Keying::Whole)
        }
    }
}

impl Balancer {
    /// Gives a new balancer an earlier one's networks and services, with their ids. Whether they
    /// fit its ports is not checked.
    ///
    /// Every other id is free. So before the next change, each of [`Self::needed_tables`] must be
    /// recovered, which removes the entries that have such ids, and all other tables discarded.
    pub fn restore(&mut self, saved: Saved, now: Time) -> Result<(), Error> {
        let (mut networks, mut services) = (Vec::new(), Vec::new());
        let mut inheritance = Inheritance::default();
        for SavedNetwork { id, config } in saved.networks.unwrap_or_default() {
            inheritance.networks.insert(config.name.clone(), id);
            networks.push(config);
        }
        for SavedService { ids, config } in saved.services.into_values().flatten() {
            inheritance.services.insert(config.name.clone(), ids);
            services.push(config);
        }
        let mut problems = validate::networks(&networks);
        problems.extend(check_each(&networks, &services, "services"));
        problems.extend(validate::conflicts(&networks, services.iter()));
        refuse(problems)?;
        self.compiler.registry = Registry::inheriting(inheritance).ok_or_else(|| {
            Error::invalid("", "an id is out of range or given twice", "start afresh")
        })?;
        self.compiler.last_scope = saved.last_scope;
        let changes = ServiceChanges { put: services, delete: Vec::new() };
        let clients = self.take_clients(&mut networks);
        let outcome = self.publish(Some(networks), clients, changes, now);
        self.compiler.registry.inheritance = None;
        outcome.map(drop)
    }

    pub fn needed_tables(&self, now: Time) -> impl Iterator<Item = NeededTable<'_>> {
        self.sweeper.kinds.iter().filter_map(move |&kind| {
            let (keying, table) = (keying(kind)?, self.shared.records.table(kind));
            Some(NeededTable { name: kind.name(), table, kind, keying, cx: self.context(now) })
        })
    }

    /// Has every later change, and every table that one needs, go to `store`.
    pub fn keep_in(&mut self, store: Box<dyn Store>) {
        self.store = Some(store);
    }

    /// Whether a table that has just come into use is in a file, or is about to be.
    pub(super) fn keep_table(&mut self, kind: Kind) -> bool {
        let table = self.shared.records.table(kind);
        keying(kind).is_some()
            && (self.compiler.registry.inheritance.is_some()
                || self.store.as_mut().is_some_and(|store| store.take_table(&kind.name(), table)))
    }

    /// Saves what `next`, which is about to be published, has that the current snapshot lacks.
    pub(super) fn save(&mut self, next: &Tables, has_new_networks: bool, services: Vec<String>) {
        let Some(mut store) = self.store.take() else { return };
        let change = self.saved(has_new_networks.then_some(next), services.into_iter());
        store.save(&change, &|| self.saved(Some(next), self.services.keys().cloned()));
        self.store = Some(store);
    }

    pub(super) fn tick_store(&mut self, now: Time) {
        let Some(mut store) = self.store.take() else { return };
        store.tick(now, &|| self.saved(Some(self.tables()), self.services.keys().cloned()));
        self.store = Some(store);
    }

    fn saved(&self, networks: Option<&Tables>, services: impl Iterator<Item = String>) -> Saved {
        let with_ids = |tables: &Tables| {
            let with_id = |config: &config::Network| {
                let id = tables.networks.named(&config.name)?.id.0.into();
                Some(SavedNetwork { id, config: config.clone() })
            };
            self.networks.iter().filter_map(with_id).collect()
        };
        let service = |name| {
            let service = self.services.get(&name).map(|service| SavedService::new(service));
            (name, service)
        };
        Saved {
            networks: networks.map(with_ids),
            services: services.map(service).collect(),
            last_scope: self.compiler.last_scope,
        }
    }
}
