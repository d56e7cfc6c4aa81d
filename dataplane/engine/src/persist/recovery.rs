//! Takes up the entries that an earlier process has left in the files of its tables.

use std::os::fd::BorrowedFd;

use crate::conntrack::{BelongsTo, RecordKind};
use crate::steer::Context;
use crate::table::{Layout, Meta, Recover, Recovered, RecoveryError, Validity};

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
        if self.cx.is_dead(self.kind.properties().expiry, meta) {
            return Validity::Dead;
        }
        let tables = self.cx.tables;
        let owner = match self.kind.properties().belongs_to {
            BelongsTo::Service => Some(meta.owner()),
            _ => tables.index.frontend(meta.owner()).map(|frontend| frontend.service),
        };
        let is_own = tables.backends.position(meta.backend()).map(|(service, _)| service) == owner;
        if is_own { Validity::Live } else { Validity::Impossible }
    }
}

/// Those of the tables in use that are kept in files.
pub fn needed_tables<'a>(
    context: impl Fn() -> Context<'a>,
    kinds: &[RecordKind],
) -> Vec<NeededTable<'a>> {
    let needed = |&kind: &RecordKind| {
        let cx = context();
        let (name, table) = (kind.name(), cx.records.table(kind));
        NeededTable { name, table, kind, is_of_format_1: false, cx }
    };
    kinds.iter().filter(|kind| kind.properties().is_saved).map(needed).collect()
}
