//! The state directory: the connection tables and the configuration, in memory that outlasts the process.
//!
//! The process may be killed at any instant, so a file gets its name only when it is whole, and
//! afterwards changes by single words.

mod default_directory;
mod directory;
mod format;
mod header;
mod journal;
mod mapping;
mod store;
mod sys;
mod tables;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use default_directory::DefaultDirectory;
use directory::Directory;
use format::{HEADER, JOURNAL};
pub use header::FileDigest;
use header::{HeaderContents, HeaderFile, Unusable};
use journal::JournalFile;
use sidelane_api::config::Config;
use sidelane_engine::{Balancer, Saved, Time};
pub use store::DirectoryStore;
use store::OpenFiles;

/// Longer than any timeout, and short enough that no entry's time has wrapped round.
const LONGEST_ABSENCE: Duration = Duration::from_secs(6 * 24 * 60 * 60);

/// A process that was killed a moment ago has the lock until the kernel has torn it down.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// Longer, since the holder has given up the socket, and so is known to be on its way out.
const DEFAULT_LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// The error for a directory of the wrong kind.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsuitable(pub String);

/// A directory that is locked and read, before there is a balancer to take up what it has.
pub struct SavedState {
    directory: Directory,
    header: HeaderFile,
    contents: HeaderContents,
    saved: Option<Saved>,
}

/// A balancer's start from a state directory.
pub struct Restored {
    pub store: DirectoryStore,
    /// Whether what was applied last is newer than the configuration file, or all that there is.
    pub outranks_file: bool,
}

impl SavedState {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(Directory::lock(path, LOCK_PATIENCE)?)
    }

    /// The default directory of the balancer that has this socket.
    pub fn open_default(socket: &Path) -> Result<Self> {
        let default = DefaultDirectory::of(socket).and_then(|it| it.make().map(|()| it));
        let default = default.context("cannot make a state directory in /dev/shm")?;
        let mut directory = match Directory::lock(&default.path, DEFAULT_LOCK_PATIENCE) {
            Err(error) if error.is::<Unsuitable>() => bail!("/dev/shm is not a tmpfs"),
            locked => locked?,
        };
        default.remove_abandoned();
        directory.default = Some(default);
        Self::read(directory)
    }

    fn read(directory: Directory) -> Result<Self> {
        let path = directory.path.display();
        let cannot = || format!("cannot write in {path}; {}", directory.remedy());
        let file = directory.open(HEADER)?;
        let cause = match file.as_ref().map(|file| (file, HeaderContents::read(file))) {
            Some((file, Ok(contents))) => {
                let header = HeaderFile::reopen(&directory, file, contents).with_context(cannot)?;
                directory.discard_draft();
                let saved = read_journal(&directory, contents)?;
                return Ok(Self { directory, header, contents, saved });
            }
            Some((_, Err(Unusable::Newer(version)))) => bail!(
                "the state in {path} has format {version}, and this release reads up to {}; it is \
                 untouched: run the newer release, or empty the directory and lose its flows",
                header::VERSION
            ),
            Some((_, Err(Unusable::Damaged(damage)))) => format!("has a damaged header ({damage})"),
            Some((_, Err(Unusable::OtherBoot))) => "is from another boot".into(),
            None => "has no header".into(),
        };
        set_aside(&directory, |_| true, &cause)?;
        let contents = HeaderContents::fresh();
        let header = HeaderFile::create(&directory, contents).with_context(cannot)?;
        Ok(Self { directory, header, contents, saved: None })
    }

    pub fn hash_key(&self) -> [u64; 3] {
        self.contents.key.0
    }

    /// What the earlier process's clock would read now.
    pub fn now(&self) -> Time {
        Time::from_millis(self.contents.last_reading.engine) + absence(self.contents)
    }

    /// Gives a new balancer the earlier one's configuration and flows.
    pub fn restore(mut self, balancer: &mut Balancer, file: &Config) -> Result<Restored> {
        let (now, absence) = (self.now(), absence(self.contents));
        let is_same_file = FileDigest::of(file) == self.contents.file_digest;
        // Another file on the same socket may be meant for another job.
        let file_is_news =
            !is_same_file && (!file.networks.is_empty() || self.directory.default.is_some());
        let is_migrated =
            is_same_file && self.saved.as_mut().is_some_and(|it| it.complete_from(file));
        let has_configuration = match self.saved.take().map(|saved| balancer.restore(saved, now)) {
            Some(Err(error)) => {
                let cause = format!("has a configuration that this release refuses ({error})");
                set_aside(&self.directory, |name| name != HEADER, &cause)?;
                false
            }
            restored => restored.is_some(),
        };
        let Self { directory, header, contents, .. } = self;
        let mut needed = balancer.needed_tables(now);
        needed.iter_mut().for_each(|table| table.is_of_format_1 = contents.version == 1);
        for name in directory.names()?.into_iter().filter(|name| format::is_table(name)) {
            // Nothing would sweep such a table before the ids in it are used again.
            let is_needed = needed.iter().any(|needed| format::table_file(&needed.name) == name);
            if !is_needed || absence > LONGEST_ABSENCE {
                directory.remove(&name)?;
            }
        }

        let mut files = OpenFiles::new(directory, contents, header);
        if has_configuration && !is_migrated {
            files.reopen_journal();
        }
        files.restore_tables(needed)?;
        files.note_migrated();
        balancer.recount();
        if has_configuration {
            tracing::info!(
                services = balancer.service_configs().count(),
                connections = files.restored_connections,
                "restored the state in {}",
                files.directory.path.display()
            );
        }
        let store = DirectoryStore::new(files);
        Ok(Restored { store, outranks_file: has_configuration && !file_is_news })
    }
}

/// How long no balancer has run.
fn absence(contents: HeaderContents) -> Duration {
    Duration::from_millis(sys::millis_since_boot() - contents.last_reading.since_boot)
}

/// `None` if there is none to be believed. Then no table is left either.
fn read_journal(directory: &Directory, contents: HeaderContents) -> Result<Option<Saved>> {
    let cause = match directory.open(JOURNAL)?.map(|file| JournalFile::read(&file, contents.key)) {
        Some(Ok(saved)) => return Ok(Some(saved)),
        Some(Err(damage)) => format!("has a damaged journal ({damage})"),
        None => "has no journal".into(),
    };
    set_aside(directory, |name| name != HEADER, &cause).map(|()| None)
}

/// Sets aside the files that pass the test, with a warning if there are any.
fn set_aside(directory: &Directory, test: fn(&str) -> bool, cause: &str) -> Result<()> {
    let shown = directory.path.display();
    let mut names = directory.names().with_context(|| format!("cannot list {shown}"))?;
    names.retain(|name| test(name));
    if !names.is_empty() {
        // Without the journal nothing else is believed, even if this is cut short.
        names.sort_by_key(|name| name != JOURNAL);
        let place = directory.set_aside(&names)?;
        tracing::warn!(
            "the state in {shown} {cause} and was set aside in {}; all flows choose their backends \
             again",
            place.display()
        );
    }
    Ok(())
}
