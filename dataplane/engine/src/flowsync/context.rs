//! The tables as flow sync sees them under one snapshot, for `export` and `import`.

use super::batch::BatchWriter;
use super::clock::VersionClock;
use super::message::SyncRecord;
use super::names::ServicesByName;
use super::pending::PendingImports;
use super::shadow::{PeerView, Shadow};
use crate::conntrack::{RecordKind, Syncing};
use crate::peers::SyncState;
use crate::steer::{Context, EntrySubject};
use crate::table::{Cells, Meta};

/// What flow sync keeps from one snapshot of the configuration to the next.
#[derive(Default)]
pub struct LocalState {
    /// Those of the kinds that workers report, then those that are searched.
    pub shadows: Vec<Shadow>,
    /// How many the former are.
    pub reported: usize,
    pub clock: VersionClock,
    pub names: ServicesByName,
    /// Of the snapshot that `names` describes.
    pub generation: u64,
    pub pending: PendingImports,
    /// Traffic is about to move, so young flows are told too.
    pub is_hurried: bool,
    /// This replica has been away. What it decides before it has heard from its peers, as for the
    /// packets that were queued meanwhile, is kept back and gives way.
    pub is_uninformed: bool,
    /// How many more unconfirmed flows may be told for now. A flood consists of them.
    pub allowance: u64,
    /// Entries with a shorter timeout than this can't wait for an audit to refresh them.
    pub brief_seconds: u32,
    /// Peers' records that found no room in the table.
    pub refused: u64,
    /// Peers' records that gave an open flow another backend than it has here.
    pub conflicts: u64,
    /// Records that would be of use now were given up.
    pub needs_snapshot: bool,
    /// Scratch space for the slots that a slice turns up.
    pub found: Vec<usize>,
}

impl LocalState {
    pub fn new(clock: VersionClock) -> Self {
        let kinds = |syncing| {
            RecordKind::ALL.iter().copied().filter(move |kind| kind.properties().syncing == syncing)
        };
        let (reported, searched) = (kinds(Syncing::Reported), kinds(Syncing::Searched));
        Self {
            shadows: reported.clone().rev().chain(searched).map(Shadow::new).collect(),
            reported: reported.count(),
            clock,
            brief_seconds: u32::MAX,
            ..Self::default()
        }
    }

    pub fn position(&self, kind: RecordKind) -> usize {
        self.shadows.iter().position(|shadow| shadow.kind == kind).expect("the kind is synced")
    }

    /// Whether workers may be holding packets until a peer's record comes.
    pub fn has_reported_kinds(&self) -> bool {
        self.shadows[..self.reported].iter().any(|shadow| !shadow.metas.is_empty())
    }
}

/// A live entry.
pub struct LiveEntry<'a> {
    pub shadow: usize,
    pub slot: usize,
    pub meta: Meta,
    pub cells: Cells,
    pub subject: EntrySubject<'a>,
    pub view: PeerView,
}

/// The local state, and the snapshot that gives their ids a meaning, for the length of one call.
pub struct SyncContext<'a> {
    pub cx: Context<'a>,
    pub sync_state: &'a SyncState,
    pub local: &'a mut LocalState,
    /// For all peers.
    pub news: BatchWriter,
}

impl<'a> SyncContext<'a> {
    pub fn new(cx: Context<'a>, sync_state: &'a SyncState, local: &'a mut LocalState) -> Self {
        let mut sync = Self { cx, sync_state, local, news: BatchWriter::default() };
        if sync.local.generation != sync.cx.tables.generation {
            sync.follow_change();
        }
        sync
    }

    fn follow_change(&mut self) {
        let (tables, local) = (self.cx.tables, &mut *self.local);
        (local.generation, local.names) = (tables.generation, ServicesByName::new(tables));
        for service in tables.services.iter().flatten() {
            let needed = RecordKind::needed_by(&service.config);
            for shadow in local.shadows.iter_mut().filter(|each| needed.contains(&each.kind)) {
                shadow.activate(self.cx.records.table(shadow.kind).count());
            }
        }
        self.import_pending();
    }

    pub fn record(&self, live: &LiveEntry) -> Option<SyncRecord> {
        let LiveEntry { shadow, meta, cells, subject, view, .. } = live;
        let body = subject.body_of(self.local.shadows[*shadow].kind, cells)?;
        let age = meta.age(self.cx.second);
        Some(SyncRecord { origin: 0, state: meta.state(), age, version: view.version, body })
    }

    pub fn remove(&self, live: &LiveEntry) {
        let kind = self.local.shadows[live.shadow].kind;
        if self.cx.records.table(kind).remove(live.slot, live.meta) {
            self.cx.count(kind.lists_connections().then_some(live.meta), None);
            self.cx.enter_changes();
        }
    }
}
