//! The system calls and mappings under the state directory.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use memmap2::{Advice, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, fstatfs, memfd_create, statfs};
use rustix::time::{ClockId, clock_gettime};

use super::mapping::FaultGuard;

pub enum FileSystem {
    Tmpfs { page: u64 },
    Hugetlbfs { page: u64 },
    Other,
}

pub fn file_system(path: &Path) -> io::Result<FileSystem> {
    let found = statfs(path)?;
    let page = found.f_bsize as u64;
    Ok(match found.f_type {
        libc::TMPFS_MAGIC => FileSystem::Tmpfs { page },
        libc::HUGETLBFS_MAGIC => FileSystem::Hugetlbfs { page },
        _ => FileSystem::Other,
    })
}

/// On the file's file system. `None` if that has no size of its own.
pub fn free_bytes(file: &File) -> Option<u64> {
    let found = fstatfs(file).ok().filter(|found| found.f_blocks > 0)?;
    Some(found.f_bavail.saturating_mul(found.f_bsize as u64))
}

/// A file in memory that is on no file system.
pub fn nameless_file() -> io::Result<File> {
    Ok(memfd_create("sidelane", MemfdFlags::CLOEXEC)?.into())
}

/// Backs the start of a file with pages, and lengthens it if need be.
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, bytes))?)
}

pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Counts on while no balancer runs, and while the machine sleeps.
pub fn millis_since_boot() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

/// The only way to write a file on hugetlbfs. The file must have all of its pages.
pub struct MappedFile {
    _guard: FaultGuard,
    map: MmapRaw,
    page: usize,
}

impl MappedFile {
    pub fn new(file: &File) -> io::Result<Self> {
        let (map, page) = (MmapRaw::map_raw(file)?, fstatfs(file)?.f_bsize as usize);
        // SAFETY: the guard goes before the mapping, of which nothing is read.
        Ok(Self { _guard: unsafe { FaultGuard::new(map.as_ptr(), map.len(), page) }, map, page })
    }

    pub fn page(&self) -> usize {
        self.page
    }

    pub fn populate(&self) {
        let _ = self.map.advise(Advice::PopulateWrite);
    }

    pub fn capacity(&self) -> usize {
        self.map.len()
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset <= self.map.len() && bytes.len() <= self.map.len() - offset);
        // SAFETY: the range is within the mapping, to which nothing has a reference.
        unsafe { self.map.as_mut_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    /// Writes a word all at once and after all earlier writes, however the process ends.
    pub fn commit(&mut self, offset: usize, word: u64) {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.map.len());
        // SAFETY: the word is aligned and within the mapping, which only this value reaches.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
            .store(word.to_le(), Release);
    }
}
