//! Keeps the directory current while the balancer runs. Forwarding goes on whatever happens to it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelane_api::messages::StateStatus;
use sidelane_engine::table::Recover;
use sidelane_engine::{NeededTable, Saved, Store, Time};

use super::directory::Directory;
use super::format::{JOURNAL, Key};
use super::header::{FileDigest, Header, Reading};
use super::journal::Journal;
use super::sys;
use super::tables::{self, Tables};

/// How often the clocks are compared, and a journal that could not be written is tried again.
const INTERVAL: Duration = Duration::from_secs(1);
const CONFIGURATION: &str = "configuration";

/// The open files, and what has become of the attempts to write them.
pub(super) struct Books {
    pub directory: Directory,
    key: Key,
    header: Header,
    /// `None` until this process has written one, and while that fails.
    journal: Option<Journal>,
    pub restored_connections: usize,
    /// The tables, and perhaps the configuration, that found no room.
    unsaved: BTreeSet<String>,
    next_reading: Time,
}

impl Books {
    pub fn new(directory: Directory, key: Key, header: Header) -> Self {
        Self {
            directory,
            key,
            header,
            journal: None,
            restored_connections: 0,
            unsaved: BTreeSet::new(),
            next_reading: Time::default(),
        }
    }

    fn tables(&self) -> Tables<'_> {
        Tables { directory: &self.directory, key: self.key }
    }

    /// Gives each table the entries that its file has, or else a new file.
    pub fn restore_tables(&mut self, needed: Vec<NeededTable>) -> anyhow::Result<()> {
        let mut absent = Vec::new();
        for needed in needed {
            match self.tables().take_up(&needed)? {
                Some(entries) if needed.lists_connections() => self.restored_connections += entries,
                Some(_) => {}
                None => absent.push(needed),
            }
        }
        // Last, so that they don't take the room that a table with flows needs to grow.
        for needed in absent {
            self.take_table(&needed.name, needed.table);
        }
        Ok(())
    }

    fn take_table(&mut self, name: &str, table: &dyn Recover) -> bool {
        let Err(error) = self.tables().create(name, table) else { return true };
        tracing::error!(
            "the flows in {name} will not survive a restart: {} cannot take the table's {} MiB: \
             {error}; {}, and restart",
            self.directory.path.display(),
            tables::mebibytes(table),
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
        let mut books = self.0.lock();
        if now < books.next_reading {
            return;
        }
        books.next_reading = now + INTERVAL;
        let reading = Reading { since_boot: sys::millis_since_boot(), engine: now.as_millis() };
        books.header.note_time(reading);
        if books.is_failing() {
            books.rewrite(&whole());
        }
    }
}
