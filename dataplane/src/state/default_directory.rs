//! The state directory of a balancer that is given none.
//!
//! No two balancers have one socket, so that tells them apart. Containers that share `/dev/shm` may
//! each have a socket at the same path, so the network namespace counts too.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::directory::Directory;
use super::format::HEADER;
use super::header::{HeaderContents, Unusable};
use super::{LONGEST_ABSENCE, sys};

/// A link to the socket, which shows whose directory it is.
const SOCKET: &str = "socket";
/// A service manager may remove the socket's directory for the moment of a restart.
const LONGEST_RESTART: Duration = Duration::from_secs(60);

pub struct DefaultDirectory {
    pub path: PathBuf,
    /// It has those of all the user's balancers.
    parent: PathBuf,
    socket: PathBuf,
}

impl DefaultDirectory {
    /// The socket must exist.
    pub fn of(socket: &Path) -> io::Result<Self> {
        let socket = socket.canonicalize()?;
        let namespace = fs::metadata("/proc/self/ns/net").map_or(0, |found| found.ino());
        let digest = xxh3_64_with_seed(socket.as_os_str().as_bytes(), namespace);
        let parent = PathBuf::from(format!("/dev/shm/sidelane-{}", sys::user()));
        Ok(Self { path: parent.join(format!("{digest:016x}")), parent, socket })
    }

    pub fn make(&self) -> io::Result<()> {
        let unless_there = |made: io::Result<()>| match made {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            other => other,
        };
        unless_there(DirBuilder::new().mode(0o700).create(&self.parent))?;
        // Anybody can make files in /dev/shm, and whoever has the state decides where traffic goes.
        let found = self.parent.symlink_metadata()?;
        if !found.is_dir() || found.uid() != sys::user() || found.mode() & 0o022 != 0 {
            let shown = self.parent.display();
            return Err(io::Error::other(format!("{shown} is not this user's alone")));
        }
        unless_there(DirBuilder::new().mode(0o700).create(&self.path))?;
        unless_there(symlink(&self.socket, self.path.join(SOCKET)))
    }

    /// Frees the memory of the user's other balancers that will not come back.
    pub fn remove_abandoned(&self) {
        let others = fs::read_dir(&self.parent).into_iter().flatten().flatten();
        for path in others.map(|entry| entry.path()).filter(|path| *path != self.path) {
            let Ok(socket) = fs::read_link(path.join(SOCKET)) else { continue };
            let has_place = socket.parent().is_some_and(Path::exists);
            let patience = if has_place { LONGEST_ABSENCE } else { LONGEST_RESTART };
            if let Ok(directory) = Directory::lock(&path, Duration::ZERO)
                && unused_for(&directory).is_some_and(|absence| absence > patience)
                && fs::remove_dir_all(&path).is_ok()
            {
                tracing::info!("removed {}, the state of a balancer that has gone", path.display());
            }
        }
    }
}

/// `None` if this release can't tell.
fn unused_for(directory: &Directory) -> Option<Duration> {
    match directory.open(HEADER).ok()?.map(|header| HeaderContents::read(&header)) {
        Some(Ok(contents)) => Some(super::absence(contents)),
        Some(Err(Unusable::Newer(_))) => None,
        _ => directory.path.metadata().ok()?.modified().ok()?.elapsed().ok(),
    }
}
