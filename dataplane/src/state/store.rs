//! Keeps the directory current while the balancer runs. Forwarding goes on whatever happens to it.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use sidelane_api::messages::StateStatus;
use sidelane_engine::table::Recover;
use sidelane_engine::{NeededTable, StateStore, Time};

use super::directory::{Directory, Stamp, allocate_memory};
use super::format::{HEADER, JOURNAL, table_file};
use super::header::{ClockReading, FileDigest, HeaderContents, HeaderFile};
use super::journal::JournalFile;
use super::mapping::{FaultGuard, bytes_of};
use super::sys;
use super::tables::{self, TableFiles};

/// What is unsaved if the header or the journal is.
const CONFIGURATION: &str = "configuration";

/// The open files, and what has become of the attempts to write them.
pub(super) struct OpenFiles {
    pub directory: Directory,
    contents: HeaderContents,
    header: HeaderFile,
    /// `None` while the file lacks a change.
    journal: Option<JournalFile>,
    /// By table.
    guards: HashMap<String, FaultGuard>,
    /// Of the files that this process has open, by their names.
    stamps: HashMap<String, Stamp>,
    /// The files that somebody else has removed or changed, until they are written again.
    lost: BTreeSet<String>,
    pub restored_connections: usize,
    /// The tables, and perhaps the configuration, that could not be written.
    unsaved: BTreeSet<String>,
}

impl OpenFiles {
    pub fn new(directory: Directory, contents: HeaderContents, header: HeaderFile) -> Self {
        let mut files = Self {
            directory,
            contents,
            header,
            journal: None,
            guards: HashMap::new(),
            stamps: HashMap::new(),
            lost: BTreeSet::new(),
            restored_connections: 0,
            unsaved: BTreeSet::new(),
        };
        files.watch(HEADER);
        files
    }

    fn tables(&self) -> TableFiles<'_> {
        TableFiles { directory: &self.directory, key: self.contents.key }
    }

    /// If this fails, the journal is written anew.
    pub fn reopen_journal(&mut self) {
        let file = self.directory.open(JOURNAL).ok().flatten();
        self.journal = file.and_then(|file| JournalFile::reopen(&self.directory, &file).ok());
        self.watch(JOURNAL);
    }

    /// Gives each table the entries that its file has, or else a new file.
    pub fn restore_tables(&mut self, needed: Vec<NeededTable>) -> anyhow::Result<()> {
        let mut absent = Vec::new();
        for needed in needed {
            match self.tables().take_up(&needed) {
                Ok(Some(entries)) => {
                    self.restored_connections +=
                        if needed.lists_connections() { entries } else { 0 };
                    self.guard(&needed.name, needed.table);
                    self.watch(&table_file(&needed.name));
                }
                Ok(None) => absent.push(needed),
                // State that nobody has asked for must not keep a balancer from starting.
                Err(error) if self.directory.default.is_some() => {
                    tracing::warn!(
                        "the flows in {} choose their backends again: {error:#}",
                        needed.name
                    );
                    self.directory.remove(&table_file(&needed.name))?;
                    absent.push(needed);
                }
                Err(error) => return Err(error),
            }
        }
        // Last, so that they don't take the room that a table with flows needs to grow.
        for needed in absent {
            self.take_table(&needed.name, needed.table);
        }
        Ok(())
    }

    /// This changes words that the header's stamp has.
    pub fn note_migrated(&mut self) {
        self.header.note_migrated();
        self.watch(HEADER);
    }

    fn guard(&mut self, name: &str, table: &dyn Recover) {
        self.guards.insert(name.into(), FaultGuard::of_table(table, self.directory.page as usize));
    }

    fn watch(&mut self, file: &str) {
        self.stamps.extend(self.directory.stamp(file).map(|stamp| (file.into(), stamp)));
        if self.lost.remove(file) {
            tracing::info!("{} is written again", self.directory.path_of(file).display());
        }
    }

    /// Returns whether the contents of a file have changed.
    fn notice_losses(&mut self) -> bool {
        let mut has_changed = false;
        for (file, known) in std::mem::take(&mut self.stamps) {
            let fate = match self.directory.stamp(&file) {
                Some(found) if found == known => {
                    self.stamps.insert(file, known);
                    continue;
                }
                Some(_) => {
                    has_changed = true;
                    "was truncated or overwritten, and flows that it had may choose again"
                }
                None => "was removed",
            };
            let path = self.directory.path_of(&file);
            tracing::warn!("{} {fate}; leave the state directory to the balancer", path.display());
            self.journal.take_if(|_| file == JOURNAL);
            self.lost.insert(file);
        }
        has_changed
    }

    fn take_table(&mut self, name: &str, table: &dyn Recover) -> bool {
        self.guard(name, table);
        let outcome = self.tables().create(name, table);
        self.note_table(name, table, outcome)
    }

    /// Gives a table that is in use a new file.
    fn rewrite_table(&mut self, name: &str, table: &dyn Recover) {
        let (guard, bytes) = (&self.guards[name], bytes_of(table) as u64);
        let rewrite = || {
            guard.move_table(table, &self.tables().blank(name, table)?)?;
            self.directory.commit(&table_file(name))
        };
        let outcome = if !self.unsaved.contains(name) {
            // The lost file keeps its room for as long as the table is in it.
            rewrite().or_else(|_| {
                let refuge = sys::nameless_file()?;
                allocate_memory(&refuge, bytes)?;
                guard.move_table(table, &refuge).and_then(|()| rewrite())
            })
        } else if self.directory.may_take(bytes) {
            rewrite()
        } else {
            return;
        };
        self.note_table(name, table, outcome);
    }

    fn note_table(&mut self, name: &str, table: &dyn Recover, outcome: io::Result<()>) -> bool {
        match &outcome {
            Ok(()) => {
                self.watch(&table_file(name));
                if self.unsaved.remove(name) {
                    tracing::info!("the flows in {name} are saved again");
                }
            }
            Err(error) if self.unsaved.insert(name.into()) => tracing::error!(
                "the flows in {name} will not survive a restart: {} cannot take the table's {} MiB: \
                 {error}; {}",
                self.directory.path.display(),
                tables::mebibytes(table),
                self.directory.remedy()
            ),
            Err(_) => {}
        }
        outcome.is_ok()
    }

    /// Writes the header and the journal where they are wanting. A journal that lacks changes stays
    /// until its successor is whole: it is still true of the backends that it has.
    fn rewrite_configuration(&mut self, whole: &dyn Fn() -> Vec<u8>) {
        let mut rewrite = || {
            self.directory.hold()?;
            if self.lost.contains(HEADER) {
                let contents = HeaderContents { file_digest: FileDigest::NONE, ..self.contents };
                self.header = HeaderFile::create(&self.directory, contents)?;
                self.watch(HEADER);
            }
            if self.journal.is_none() {
                self.journal =
                    Some(JournalFile::create(&self.directory, self.contents.key, &whole())?);
                self.watch(JOURNAL);
            }
            io::Result::Ok(())
        };
        match rewrite() {
            Ok(()) if self.unsaved.remove(CONFIGURATION) => {
                tracing::info!("the configuration is saved again");
            }
            Err(error) if self.unsaved.insert(CONFIGURATION.into()) => tracing::error!(
                "a restart would lose the latest changes: {} cannot take the configuration: {error}; {}",
                self.directory.path.display(),
                self.directory.remedy()
            ),
            _ => {}
        }
        self.note_file();
    }

    /// The file counts as applied only once the journal has what it changed.
    fn note_file(&mut self) {
        if self.journal.is_some() {
            self.header.note_file(self.contents.file_digest);
        }
    }

    fn status(&self) -> StateStatus {
        StateStatus {
            directory: self.directory.path.display().to_string(),
            restored_connections: self.restored_connections,
            unsaved: self.unsaved.iter().cloned().collect(),
        }
    }
}

#[derive(Clone)]
pub struct DirectoryStore {
    files: Arc<Mutex<OpenFiles>>,
    /// A copy, so that nobody who asks waits for a file to be written.
    status: Arc<Mutex<StateStatus>>,
}

impl DirectoryStore {
    pub(super) fn new(files: OpenFiles) -> Self {
        Self { status: Arc::new(Mutex::new(files.status())), files: Arc::new(Mutex::new(files)) }
    }

    fn with_files<T>(&self, work: impl FnOnce(&mut OpenFiles) -> T) -> T {
        let mut files = self.files.lock();
        let outcome = work(&mut files);
        *self.status.lock() = files.status();
        outcome
    }

    /// Notes that the configuration file has been applied.
    pub fn note_file(&self, digest: FileDigest) {
        let mut files = self.files.lock();
        files.contents.file_digest = digest;
        files.note_file();
    }

    pub fn status(&self) -> StateStatus {
        self.status.lock().clone()
    }
}

impl StateStore for DirectoryStore {
    fn take_table(&mut self, name: &str, table: &dyn Recover) -> bool {
        self.with_files(|files| files.take_table(name, table))
    }

    fn save(&mut self, change: &[u8], whole: &dyn Fn() -> Vec<u8>) {
        self.with_files(|files| {
            files.journal.take_if(|journal| !journal.append(change));
            if files.journal.is_none() && !files.unsaved.contains(CONFIGURATION) {
                files.rewrite_configuration(whole);
            }
        });
    }

    fn tend(
        &mut self,
        now: Time,
        tables: &[(String, &dyn Recover)],
        whole: &dyn Fn() -> Vec<u8>,
    ) -> bool {
        self.with_files(|files| {
            let has_changed = files.notice_losses();
            let reading =
                ClockReading { since_boot: sys::millis_since_boot(), engine: now.as_millis() };
            files.contents.last_reading = reading;
            files.header.note_time(reading);
            files.rewrite_configuration(whole);
            for (name, table) in tables {
                if files.unsaved.contains(name) || files.lost.contains(&table_file(name)) {
                    files.rewrite_table(name, *table);
                }
            }
            has_changed
        })
    }

    fn is_current(&self) -> bool {
        self.files.lock().journal.is_some()
    }

    fn has_own_memory(&self) -> bool {
        self.files.lock().directory.is_hugetlbfs
    }
}
