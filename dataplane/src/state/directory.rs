//! The state directory as a place: its lock, its file system, and the files that are ours.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};

use super::OpenError;
use super::sys::{self, FileSystem};

/// Files without it are somebody else's, and are never touched.
const PREFIX: &str = "sidelane.";
/// A file until it is whole.
const DRAFT: &str = "draft";
/// Not the directory itself: DPDK locks a hugetlbfs's root as it starts, and would wait for ever.
const LOCK: &str = "lock";
const DAMAGED: &str = "damaged";
/// A process that was killed a moment ago has the lock until the kernel has torn it down.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// The only size that tables are aligned for. A larger one would be spent on each small file too.
const HUGE_PAGE: u64 = 2 << 20;

/// Locked for as long as it exists.
pub struct Directory {
    pub path: PathBuf,
    pub is_hugetlbfs: bool,
    /// Files are a multiple of this long.
    page: u64,
    _lock: File,
}

impl Directory {
    pub fn lock(path: &Path) -> Result<Self, OpenError> {
        let shown = path.display();
        let unusable = || format!("cannot use {shown} for --state-dir; choose another directory");
        let absolute = std::path::absolute(path).with_context(unusable)?;
        let nearest = absolute.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
        let (is_hugetlbfs, page) = match sys::file_system(nearest).with_context(unusable)? {
            FileSystem::Tmpfs { page } => (false, page),
            FileSystem::Hugetlbfs { page: HUGE_PAGE } => (true, HUGE_PAGE),
            FileSystem::Hugetlbfs { page } => {
                return Err(OpenError::Unsuitable(format!(
                    "--state-dir {shown} has pages of {} KiB, and tables need those of 2 MiB; use a \
                     hugetlbfs with pagesize=2M, or a tmpfs such as /dev/shm/sidelane",
                    page >> 10
                )));
            }
            FileSystem::Other => {
                return Err(OpenError::Unsuitable(format!(
                    "--state-dir {shown} is not in memory, and writing tables back to a disk would \
                     stall forwarding; use a directory on a tmpfs or hugetlbfs, such as \
                     /dev/shm/sidelane, or in a pod an emptyDir with `medium: Memory`"
                )));
            }
        };
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unusable)?;
        let mut options = OpenOptions::new();
        options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(path.join(format!("{PREFIX}{LOCK}"))).with_context(unusable)?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::WouldBlock if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                TryLockError::WouldBlock => Err(anyhow!(
                    "another balancer is using the state directory {shown}; stop it, or give each \
                     its own --state-dir"
                ))?,
                TryLockError::Error(error) => Err(anyhow!(error).context(unusable()))?,
            }
        }
        Ok(Self { path: absolute, is_hugetlbfs, page, _lock: lock })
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
        self.discard_draft();
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(0o600);
        let file = options.open(self.path_of(DRAFT))?;
        self.reserve(&file, bytes).inspect_err(|_| self.discard_draft())?;
        Ok(file)
    }

    /// Gets a file all of its pages, since a write through a mapping that finds none is fatal.
    pub fn reserve(&self, file: &File, bytes: u64) -> io::Result<()> {
        let allocate = || sys::allocate(file, bytes.next_multiple_of(self.page));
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
        } else {
            "enlarge the tmpfs or raise the emptyDir's sizeLimit, or lower `connections`"
        }
    }
}
