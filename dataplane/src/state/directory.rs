//! The state directory as a place: its lock, its file system, and the files that are ours.

use std::cell::RefCell;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};

use super::Unsuitable;
use super::default_directory::DefaultDirectory;
use super::format::{is_table, read_words};
use super::sys::{self, FileSystem};
use crate::host::{huge_pages, memory};

/// Files without it are somebody else's, and are never touched.
const PREFIX: &str = "sidelane.";
/// A file until it is whole.
const DRAFT: &str = "draft";
/// Not the directory itself: DPDK locks a hugetlbfs's root as it starts, and would wait for ever.
const LOCK: &str = "lock";
const DAMAGED: &str = "damaged";
/// The only size that tables are aligned for. A larger one would be spent on each small file too.
const HUGE_PAGE: u64 = 2 << 20;

/// Locked for as long as it exists.
pub struct Directory {
    pub path: PathBuf,
    pub is_hugetlbfs: bool,
    /// Files are a multiple of this long.
    pub page: u64,
    /// If nobody has asked for this directory.
    pub default: Option<DefaultDirectory>,
    lock: RefCell<File>,
}

#[derive(PartialEq)]
pub struct Stamp {
    inode: (u64, u64),
    length: u64,
    /// Words that are written only once.
    fixed_part: [u64; 4],
}

impl Directory {
    pub fn lock(path: &Path, patience: Duration) -> anyhow::Result<Self> {
        let shown = path.display();
        let unusable = || format!("cannot use {shown} for --state-dir; choose another directory");
        let absolute = std::path::absolute(path).with_context(unusable)?;
        let (is_hugetlbfs, page) = match file_system(&absolute).with_context(unusable)? {
            FileSystem::Tmpfs { page } => (false, page),
            FileSystem::Hugetlbfs { page: HUGE_PAGE } => (true, HUGE_PAGE),
            FileSystem::Hugetlbfs { page } => bail!(Unsuitable(format!(
                "--state-dir {shown} has pages of {} KiB, and tables need those of 2 MiB; use a \
                     hugetlbfs with pagesize=2M, or a tmpfs such as /dev/shm/sidelane",
                page >> 10
            ))),
            FileSystem::Other => bail!(Unsuitable(format!(
                "--state-dir {shown} is not in memory, and writing tables back to a disk would \
                     stall forwarding; use a directory on a tmpfs or hugetlbfs, such as \
                     /dev/shm/sidelane, or in a pod an emptyDir with `medium: Memory`"
            ))),
        };
        let deadline = Instant::now() + patience;
        loop {
            match take_lock(&absolute) {
                Ok(lock) => {
                    let lock = RefCell::new(lock);
                    return Ok(Self { path: absolute, is_hugetlbfs, page, default: None, lock });
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    return Err(error).with_context(unusable);
                }
                Err(_) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(_) => bail!(
                    "another balancer is using the state directory {shown}; stop it, or give each \
                     its own --state-dir"
                ),
            }
        }
    }

    /// Makes the directory and its lock again if somebody has removed them.
    pub fn hold(&self) -> io::Result<()> {
        let held = self.lock.borrow().metadata()?;
        let named = self.path_of(LOCK).symlink_metadata();
        if named.is_ok_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())) {
            return Ok(());
        }
        if matches!(file_system(&self.path)?, FileSystem::Other) {
            return Err(io::Error::other("it is no longer in memory"));
        }
        self.default.iter().try_for_each(DefaultDirectory::make)?;
        self.lock.replace(take_lock(&self.path)?);
        Ok(())
    }

    /// What changes when somebody else removes, replaces or cuts a file. `None` if it is gone.
    pub fn stamp(&self, name: &str) -> Option<Stamp> {
        let file = self.open(name).ok()??;
        let found = file.metadata().ok()?;
        let offset = if is_table(name) { found.len().saturating_sub(32) } else { 8 };
        let fixed_part = read_words(&file, offset).unwrap_or_default();
        Some(Stamp { inode: (found.dev(), found.ino()), length: found.len(), fixed_part })
    }

    /// Whether it is worth trying again, which takes all the room that there is for a moment.
    pub fn may_take(&self, bytes: u64) -> bool {
        sys::free_bytes(&self.lock.borrow()).is_none_or(|free| bytes <= free)
            && (!self.is_hugetlbfs || huge_pages::shortage(Path::new("/"), bytes).is_none())
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(format!("{PREFIX}{name}"))
    }

    /// The files that are part of the state.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            let name = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
            names.extend(name.filter(|name| super::format::is_state(name)).map(String::from));
        }
        Ok(names)
    }

    /// `None` if there is no such file.
    pub fn open(&self, name: &str) -> anyhow::Result<Option<File>> {
        let path = self.path_of(name);
        let opened =
            OpenOptions::new().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(&path);
        let checked = opened.and_then(|file| {
            // Whoever can write the state decides where traffic goes.
            let found = file.metadata()?;
            let is_ours = found.is_file() && found.uid() == sys::user();
            is_ours.then_some(file).ok_or(io::Error::other("it is not a file of this user"))
        });
        match checked {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some).map_err(|error| {
                anyhow!(
                    "cannot use {}: {error}; run as the user who made it, or remove it",
                    path.display()
                )
            }),
        }
    }

    /// A zeroed file of at least this length, which no later start sees before [`Self::commit`].
    pub fn draft(&self, bytes: u64) -> io::Result<File> {
        self.hold()?;
        self.discard_draft();
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(0o600);
        let file = options.open(self.path_of(DRAFT))?;
        self.reserve(&file, bytes).inspect_err(|_| self.discard_draft())?;
        Ok(file)
    }

    /// Gets a file all of its pages, since a write through a mapping that finds none is fatal.
    pub fn reserve(&self, file: &File, bytes: u64) -> io::Result<()> {
        let bytes = bytes.next_multiple_of(self.page);
        let allocate = || {
            if self.is_hugetlbfs {
                sys::allocate(file, bytes)
            } else {
                allocate_memory(file, bytes)
            }
        };
        allocate().or_else(|error| {
            fs::remove_dir_all(self.path_of(DAMAGED)).map_err(|_| error)?;
            tracing::warn!("removed {} to make room", self.path_of(DAMAGED).display());
            allocate()
        })
    }

    /// Puts the draft in the place of `name`, in one step.
    pub fn commit(&self, name: &str) -> io::Result<()> {
        fs::rename(self.path_of(DRAFT), self.path_of(name))
    }

    pub fn discard_draft(&self) {
        let _ = self.remove(DRAFT);
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path_of(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Moves files to where they can be examined and are never read. Returns that place.
    pub fn set_aside(&self, names: &[String]) -> anyhow::Result<PathBuf> {
        let place = self.path_of(DAMAGED);
        let move_all = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&place)?;
            names.iter().try_for_each(|name| fs::rename(self.path_of(name), place.join(name)))
        };
        move_all().with_context(|| {
            format!("cannot set damaged state aside; empty {}", self.path.display())
        })?;
        Ok(place)
    }

    /// What to do about a file that can't get its pages.
    pub fn remedy(&self) -> &'static str {
        if self.is_hugetlbfs {
            "add huge pages or raise the pod's hugepages-2Mi limit, or lower `connections`"
        } else if self.default.is_some() {
            "enlarge the tmpfs, lower `connections`, or give another --state-dir or --no-state"
        } else {
            "enlarge the tmpfs or raise the emptyDir's sizeLimit, or lower `connections`"
        }
    }
}

/// A tmpfs may be larger than the memory that the process may use, and then filling it kills.
pub fn allocate_memory(file: &File, bytes: u64) -> io::Result<()> {
    if bytes.saturating_sub(512 * file.metadata()?.blocks()) > memory::room().memory {
        return Err(ErrorKind::OutOfMemory.into());
    }
    sys::allocate(file, bytes)
}

/// That of the directory, or of where it would be made.
fn file_system(absolute: &Path) -> io::Result<FileSystem> {
    sys::file_system(absolute.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(absolute))
}

/// Makes the directory if need be. Fails with `WouldBlock` if another process has it.
fn take_lock(directory: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let lock = options.open(directory.join(format!("{PREFIX}{LOCK}")))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::Error(error)) => Err(error),
        Err(TryLockError::WouldBlock) => {
            Err(io::Error::new(ErrorKind::WouldBlock, "another balancer is using it"))
        }
    }
}
