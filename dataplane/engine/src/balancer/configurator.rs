//! Wires the compiler to the journal: a change is compiled, then saved, and only then committed.

use std::sync::Arc;

use crate::Time;
use crate::compile::{Attachment, Change, Compiler, Error, FreeMemory, Request, RunningConfig};
use crate::conntrack::RecordKind;
use crate::persist::{Journal, Saved, StateStore};
use crate::steer::Shared;

/// Prepares changes, which may take seconds, while the balancer goes on with its housekeeping.
/// Each starts from the balancer's running configuration, and goes back to its `commit`.
pub struct Configurator {
    compiler: Compiler,
    journal: Journal,
    shared: Arc<Shared>,
    is_live: bool,
}

impl Configurator {
    pub(super) fn new(attachment: Attachment, shared: Arc<Shared>) -> Self {
        let is_live = attachment.is_live();
        Self { compiler: Compiler::new(attachment), journal: Journal::default(), shared, is_live }
    }

    /// Has every later change, and every table that one needs, go to `store`.
    pub fn save_in(&mut self, store: Box<dyn StateStore>) {
        self.journal = Journal::new(store);
    }

    /// It makes the requests for [`Self::build`].
    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// The tables that it needs get their memory from their files.
    pub(super) fn restore(&mut self, base: RunningConfig, saved: Saved) -> Result<Change, Error> {
        saved.compile(&mut self.compiler, &base)
    }

    /// Has the store look after its files. Call it every second or so.
    pub fn tend(&mut self, running: &RunningConfig, now: Time) {
        self.compiler.prune();
        if self.journal.tend(&self.compiler, running, &self.shared.records, now) {
            self.shared.recount(&running.kinds);
        }
    }

    /// Compiles and saves a request that was made from `base`. That ends here: while it lasted, the
    /// commit would have to copy the map of services.
    pub fn build(
        &mut self,
        request: Request,
        base: RunningConfig,
        free: FreeMemory,
    ) -> Result<Change, Error> {
        // A store that lacks a change would take a reused id for its earlier holder.
        if !self.journal.lacks_a_change() {
            self.compiler.release_ids(&base);
        }
        let (records, is_apart) = (&self.shared.records, self.journal.has_own_memory());
        let is_backed = |kind: RecordKind| kind.properties().is_hot && self.is_live;
        let bytes =
            |kind| if is_backed(kind) && !is_apart { records.table(kind).bytes() } else { 0 };
        let change = self.compiler.build(&base, request, free, bytes)?;
        for &kind in &change.new_kinds {
            if !self.journal.take_table(kind, records) && is_backed(kind) {
                records.table(kind).populate();
            }
        }
        self.journal.save(&self.compiler, &base, &change);
        Ok(change)
    }
}
