//! What a balancer tells the place where its state outlasts it, and how it starts from there.

use std::os::fd::BorrowedFd;

use sidelane_api::validate;

use super::saved::{Saved, SavedNetwork, SavedService};
use crate::Time;
use crate::compile::draft::refuse;
use crate::compile::ids::{Inheritance, Registry};
use crate::conntrack::RecordKind;
use crate::steer::Context;
use crate::table::{Layout, Meta, Recover, Recovered, RecoveryError, Validity};
use crate::{Balancer, Error, sweeper};

/// Nothing here can fail, and only a [`crate::Draft`] calls it, so it may take its time.
pub trait Store: Send {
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

/// A table that the restored services need.
pub struct NeededTable<'a> {
    pub name: String,
    pub table: &'a dyn Recover,
    kind: RecordKind,
    /// Its file is of format 1.
    pub is_of_format_1: bool,
    cx: Context<'a>,
}

impl NeededTable<'_> {
    /// See [`Recover::recover`].
    pub fn recover(&self, file: BorrowedFd, layout: Layout) -> Result<Recovered, RecoveryError> {
        let migrate = if self.is_of_format_1 { Meta::of_format_1 } else { std::convert::identity };
        self.table.recover(file, layout, self.kind.keying(), migrate, &|meta| self.judge(meta))
    }

    /// Whether it has one entry for each connection.
    pub fn lists_connections(&self) -> bool {
        self.kind.lists_connections()
    }

    fn judge(&self, meta: Meta) -> Validity {
        if sweeper::is_dead(&self.cx, self.kind, meta) {
            return Validity::Dead;
        }
        let tables = self.cx.tables;
        let owner = match self.kind {
            RecordKind::Affinity(_) => Some(meta.owner()),
            _ => tables.index.frontend(meta.owner()).map(|frontend| frontend.service),
        };
        let is_own = tables.backends.position(meta.backend()).map(|(service, _)| service) == owner;
        if is_own { Validity::Live } else { Validity::Impossible }
    }
}

/// Fragments are too short-lived to be worth it.
pub(crate) fn is_kept(kind: RecordKind) -> bool {
    !matches!(kind, RecordKind::Fragments(_))
}

impl Balancer {
    /// Gives a new balancer an earlier one's networks and services, with their ids. Whether they
    /// fit its ports is not checked.
    ///
    /// Every other id is free. So before the next change, each of [`Self::needed_tables`] must be
    /// recovered, which removes the entries that have such ids, and all other tables discarded.
    pub fn restore(&mut self, mut saved: Saved, now: Time) -> Result<(), Error> {
        let (mut networks, mut services) = (Vec::new(), Vec::new());
        let mut inheritance = Inheritance::default();
        for SavedNetwork { id, config } in saved.take_networks() {
            inheritance.networks.insert(config.name.clone(), id);
            networks.push(config);
        }
        for SavedService { ids, config } in saved.services.into_values().flatten() {
            inheritance.services.insert(config.name.clone(), ids);
            services.push(config);
        }
        let mut problems = validate::networks(&networks);
        problems.extend(validate::services("services", &networks, &services));
        problems.extend(validate::conflicts(&networks, services.iter()));
        refuse(problems)?;
        self.compiler.registry = Registry::inheriting(inheritance).ok_or_else(|| {
            Error::invalid("", "an id is out of range or given twice", "start afresh")
        })?;
        self.compiler.last_scope = saved.last_scope;
        let drains = saved.drains.unwrap_or_default();
        let outcome = self.at_once(now, |draft| draft.restore(networks, services, drains));
        self.compiler.registry.inheritance = None;
        outcome.map(drop)
    }

    pub fn needed_tables(&self, now: Time) -> impl Iterator<Item = NeededTable<'_>> {
        self.sweeper.kinds.iter().filter(|&&kind| is_kept(kind)).map(move |&kind| {
            let (table, cx) = (self.shared.records.table(kind), self.context(now));
            NeededTable { name: kind.name(), table, kind, is_of_format_1: false, cx }
        })
    }

    /// Counts the connections again, after tables were filled behind the engine's back. Returns
    /// whether that has changed the count.
    pub fn recount(&self) -> bool {
        self.shared.recount(&self.sweeper.kinds)
    }

    /// Has every later change, and every table that one needs, go to `store`.
    pub fn keep_in(&mut self, store: Box<dyn Store>) {
        self.store = Some(store);
    }
}
