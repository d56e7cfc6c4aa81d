//! Zeroed atomic words that cost no memory until they are written.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use super::atomic::AtomicU64;

#[cfg(not(loom))]
pub struct Memory {
    map: memmap2::MmapRaw,
    /// The address of the first word, on a huge page's boundary within `map`.
    start: usize,
    len: usize,
}

#[cfg(not(loom))]
impl Memory {
    const HUGE_PAGE: usize = 2 << 20;

    pub fn zeroed(len: usize) -> io::Result<Self> {
        let mut options = memmap2::MmapOptions::new();
        // Room to align the start, and for the last huge page of a file to be whole.
        let bytes = len.checked_mul(8).and_then(|bytes| bytes.checked_add(2 * Self::HUGE_PAGE));
        let map =
            options.len(bytes.ok_or(io::ErrorKind::OutOfMemory)?).no_reserve_swap().map_anon()?;
        let map = memmap2::MmapRaw::from(map);
        Ok(Self { start: map.as_ptr().addr().next_multiple_of(Self::HUGE_PAGE), map, len })
    }

    /// Backs the words now, with huge pages if the kernel has them, so that workers meet neither
    /// page faults nor many TLB misses. Without that help they are only slower.
    pub fn populate(&self) {
        let (offset, bytes) = (self.start - self.map.as_ptr().addr(), self.len * 8);
        // The last page is huge too, unless it would be the only one.
        let huge =
            if bytes > Self::HUGE_PAGE { bytes.next_multiple_of(Self::HUGE_PAGE) } else { bytes };
        let _ = self.map.advise_range(memmap2::Advice::HugePage, offset, huge);
        let _ = self.map.advise_range(memmap2::Advice::PopulateWrite, offset, bytes);
    }

    /// Puts the start of a file, which must have pages for all the words, in their place. Their
    /// address stays, so other threads may go on reading. What they held is lost.
    pub fn move_into(&self, file: BorrowedFd) -> io::Result<()> {
        use std::os::fd::AsRawFd;
        /// Makes huge pages on a tmpfs whatever its mount options are, from Linux 6.1 on.
        const MADV_COLLAPSE: libc::c_int = 25;

        let (start, bytes) = (self.map.as_mut_ptr().with_addr(self.start).cast(), self.len * 8);
        // A mapping over ours that failed could leave a hole, so one elsewhere is tried first.
        drop(memmap2::MmapRaw::map_raw(file.as_raw_fd())?);
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the range lies within `map`, even when rounded up to a huge page, and goes when
        // that does. All access to it is atomic, and any bits are valid, so they may change. The
        // advice changes no contents.
        unsafe {
            if libc::mmap(start, bytes, access, flags, file.as_raw_fd(), 0) == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            self.populate();
            libc::madvise(start, bytes, MADV_COLLAPSE);
        }
        // Collapsing unmaps what it replaces.
        self.populate();
        Ok(())
    }

    #[inline(always)]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping lives as long as `self`, is aligned at `start`, and has `len`
        // words behind it. Any bits are a valid word, and all access is atomic.
        unsafe {
            std::slice::from_raw_parts(self.map.as_ptr().with_addr(self.start).cast(), self.len)
        }
    }
}

#[cfg(loom)]
pub struct Memory(Vec<AtomicU64>);

#[cfg(loom)]
impl Memory {
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Ok(Self((0..len).map(|_| AtomicU64::new(0)).collect()))
    }

    pub fn populate(&self) {}

    pub fn move_into(&self, _: BorrowedFd) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn words(&self) -> &[AtomicU64] {
        &self.0
    }
}

/// How spans lie in memory: one starts every `STEP` words, so they may overlap.
pub trait Length {
    const STEP: usize;
    const WORDS: usize;
}

/// Memory from which a hash picks a span, with no check of bounds.
pub struct Spans<L> {
    memory: Memory,
    count: u32,
    length: PhantomData<L>,
}

impl<L: Length> Spans<L> {
    /// At least one span.
    pub fn zeroed(count: usize) -> io::Result<Self> {
        let words = count
            .saturating_sub(1)
            .checked_mul(L::STEP)
            .and_then(|last| last.checked_add(L::WORDS));
        Ok(Self {
            memory: Memory::zeroed(words.ok_or(io::ErrorKind::OutOfMemory)?)?,
            count: count.try_into().map_err(|_| io::ErrorKind::OutOfMemory)?,
            length: PhantomData,
        })
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    #[inline(always)]
    pub fn pick(&self, hash: u64) -> Span<'_, L> {
        let index = pick(hash, self.count);
        // SAFETY: `index` is 0 or below `count`, and the memory reaches to the last span's end.
        Span(unsafe { NonNull::from(self.memory.words()).cast().add(index * L::STEP) }, PhantomData)
    }

    pub fn at(&self, index: usize) -> Span<'_, L> {
        Span(NonNull::from(&self.memory.words()[index * L::STEP..][..L::WORDS]).cast(), PhantomData)
    }
}

/// The span that a hash picks among so many.
#[inline(always)]
pub fn pick(hash: u64, count: u32) -> usize {
    (((hash >> 32) * u64::from(count)) >> 32) as usize
}

/// A reference to `L::WORDS` words. An array would do, but its length can't depend on a type.
#[derive(Clone, Copy)]
pub struct Span<'a, L>(NonNull<AtomicU64>, PhantomData<(&'a AtomicU64, L)>);

impl<'a, L: Length> Span<'a, L> {
    #[inline(always)]
    pub fn words(&self) -> &'a [AtomicU64] {
        // SAFETY: `Spans` took the pointer from memory that has this many words behind it and
        // lives for 'a.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), L::WORDS) }
    }
}
