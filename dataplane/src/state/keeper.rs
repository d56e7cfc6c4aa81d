//! Keeps the directory current while the balancer runs. Forwarding goes on whatever happens to it.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use sidelane_api::messages::StateStatus;
use sidelane_engine::table::Recover;
use sidelane_engine::{Saved, Store, Time};

use super::directory::Directory;
use super::format::{JOURNAL, Key};
use super::header::{FileDigest, Header, Reading};
use super::journal::Journal;
use super::sys;
use super::tables::Tables;

/// How often the clocks are compared, and a journal that could not be written is tried again.
const INTERVAL_MILLIS: u64 = 1000;
const CONFIGURATION: &str = "configuration";

pub(super) struct Books {
    pub directory: Directory,
    pub key: Key,
    pub header: Header,
    /// `None` until this process has written one, and while that fails.
    pub journal: Option<Journal>,
    pub restored_connections: usize,
    /// The tables, and perhaps the configuration, that found no room.
    pub unsaved: BTreeSet<String>,
    pub next_reading: u64,
}

impl Books {
    pub fn take_table(&mut self, name: &str, table: &dyn Recover) -> bool {
        let tables = Tables { directory: &self.directory, key: self.key };
        let Err(error) = tables.create(name, table) else { return true };
        tracing::error!(
            "the flows in {name} will not survive a restart: {} cannot take the table's {} MiB: \
             {error}; {}, and restart",
            self.directory.path.display(),
            (8 * table.layout().words).div_ceil(1 << 20),
            self.directory.remedy()
        );
        self.unsaved.insert(name.into());
        false
    }

    fn rewrite(&mut self, whole: &Saved) {
        let mut outcome = Journal::create(&self.directory, self.key, whole);
        if outcome.is_err() {
            // It lacks a change, so it would give the entries wrong backends. Its room may do.
            self.journal = None;
            if let Err(error) = self.directory.remove(JOURNAL) {
                let path = self.directory.path_of(JOURNAL);
                tracing::error!("remove {} before the next start: {error}", path.display());
            }
            outcome = Journal::create(&self.directory, self.key, whole);
        }
        match &outcome {
            Ok(_) if self.unsaved.remove(CONFIGURATION) => {
                tracing::info!("the configuration is saved again");
            }
            Err(error) if self.unsaved.insert(CONFIGURATION.into()) => tracing::error!(
                "no flow will survive a restart: {} cannot take the configuration: {error}; {}",
                self.directory.path.display(),
                self.directory.remedy()
            ),
            _ => {}
        }
        self.journal = outcome.ok();
    }

    fn is_failing(&self) -> bool {
        self.unsaved.contains(CONFIGURATION)
    }
}

#[derive(Clone)]
pub struct Keeper(pub(super) Arc<Mutex<Books>>);

impl Keeper {
    /// Notes that the configuration file has been applied.
    pub fn note_file(&self, digest: FileDigest) {
        self.0.lock().header.note_file(digest);
    }

    pub fn status(&self) -> StateStatus {
        let books = self.0.lock();
        StateStatus {
            directory: books.directory.path.display().to_string(),
            restored_connections: books.restored_connections,
            unsaved: books.unsaved.iter().cloned().collect(),
        }
    }
}

impl Store for Keeper {
    fn take_table(&mut self, name: &str, table: &dyn Recover) -> bool {
        self.0.lock().take_table(name, table)
    }

    fn save(&mut self, change: &Saved, whole: &dyn Fn() -> Saved) {
        let mut books = self.0.lock();
        if !books.is_failing() && !books.journal.as_mut().is_some_and(|it| it.append(change)) {
            books.rewrite(&whole());
        }
    }

    fn tick(&mut self, now: Time, whole: &dyn Fn() -> Saved) {
        let (mut books, engine) = (self.0.lock(), now.as_millis());
        if engine < books.next_reading {
            return;
        }
        books.next_reading = engine + INTERVAL_MILLIS;
        books.header.note_time(Reading { since_boot: sys::millis_since_boot(), engine });
        if books.is_failing() {
            books.rewrite(&whole());
        }
    }
}
