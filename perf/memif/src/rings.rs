//! memif's rings and buffers, which lie in the client's memory.
//!
//! On both rings the client advances the head and the server the tail. The slots between them,
//! and the buffers that they name, are the server's.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use anyhow::{Context, Result, ensure};
use memmap2::{MmapOptions, MmapRaw};
use sidelane_packets::BURST;

const COOKIE: u32 = 0x3e3_1f20;
const NO_INTERRUPTS: u16 = 1;
/// The bytes of a cache line.
const LINE: usize = 64;

#[repr(C)]
struct Header {
    cookie: AtomicU32,
    flags: AtomicU16,
    head: AtomicU16,
    _rest_of_line: [AtomicU16; 28],
    tail: AtomicU16,
    _rest_of_second_line: [AtomicU16; 31],
}

#[repr(C)]
struct Slot {
    flags: AtomicU16,
    region: AtomicU16,
    length: AtomicU32,
    offset: AtomicU32,
    _metadata: AtomicU32,
}

pub struct Regions {
    /// Start and size by index, in an array so that a look-up is one load.
    spans: Box<[(*mut u8, usize); Self::MOST]>,
    mappings: Vec<MmapRaw>,
}

impl Default for Regions {
    fn default() -> Self {
        Self { spans: Box::new([(std::ptr::null_mut(), 0); Self::MOST]), mappings: Vec::new() }
    }
}

impl Regions {
    pub const MOST: usize = 256;

    pub fn map(&mut self, index: u16, file: &File, size: usize) -> Result<()> {
        let span =
            self.spans.get_mut(usize::from(index)).context("the client has too many regions")?;
        let mapping =
            MmapOptions::new().len(size).map_raw(file).context("cannot map the client's memory")?;
        *span = (mapping.as_mut_ptr(), size);
        self.mappings.push(mapping);
        Ok(())
    }

    /// The address of `length` bytes, if they lie inside the region.
    #[inline(always)]
    fn locate(&self, region: u16, offset: usize, length: usize) -> Option<*mut u8> {
        let (start, size) = self.spans[usize::from(region) % Self::MOST];
        (offset + length.max(1) <= size).then(|| start.wrapping_add(offset))
    }

    #[inline(always)]
    fn buffer(&self, slot: &Slot, length: usize) -> *mut u8 {
        self.locate(slot.region.load(Relaxed), slot.offset.load(Relaxed) as usize, length)
            .expect("the client's buffers lie inside its regions")
    }
}

/// Valid while the `Regions` in which it was found live.
#[derive(Clone, Copy)]
pub struct Ring {
    header: *const Header,
    mask: u16,
    tail: u16,
}

impl Ring {
    pub const LARGEST_LOG2: u8 = 14;

    pub fn find(regions: &Regions, region: u16, offset: usize, log2: u8) -> Result<Self> {
        ensure!((7..=Self::LARGEST_LOG2).contains(&log2), "a ring needs 128 to 16,384 slots");
        let size = size_of::<Header>() + (size_of::<Slot>() << log2);
        let header = regions.locate(region, offset, size).map(|start| start.cast::<Header>());
        let header = header.filter(|header| header.is_aligned()).context("a ring is misplaced")?;
        Ok(Self { header, mask: (1 << log2) - 1, tail: 0 })
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: `find` checked bounds and alignment, only `Rings` calls this and it keeps the
        // mapping, and the fields are atomics, which the client may change.
        unsafe { &*self.header }
    }

    #[inline(always)]
    fn slot(&self, after_tail: u16) -> &Slot {
        let index = usize::from(self.tail.wrapping_add(after_tail) & self.mask);
        // SAFETY: as for `header`; `find` checked that `mask + 1` slots follow it.
        unsafe { &*self.header.add(1).cast::<Slot>().add(index) }
    }

    #[inline(always)]
    fn owned(&self) -> u16 {
        self.header().head.load(Acquire).wrapping_sub(self.tail)
    }

    #[inline(always)]
    fn give_back(&mut self, slots: u16) {
        self.tail = self.tail.wrapping_add(slots);
        self.header().tail.store(self.tail, Release);
    }
}

/// One queue pair.
pub struct Rings {
    regions: Regions,
    to_client: Ring,
    from_client: Ring,
    /// Empty buffers known to be on offer. Reading the head takes its line from the client.
    room: u16,
    wake: File,
}

impl Rings {
    /// Both rings must have been found in `regions`.
    pub fn new(regions: Regions, to_client: Ring, from_client: Ring, wake: File) -> Result<Self> {
        for ring in [&to_client, &from_client] {
            ensure!(ring.header().cookie.load(Relaxed) == COOKIE, "a ring is malformed");
        }
        from_client.header().flags.store(NO_INTERRUPTS, Relaxed);
        Ok(Self { regions, to_client, from_client, room: 0, wake })
    }

    /// Slots in the smaller ring.
    pub fn size(&self) -> u16 {
        self.to_client.mask.min(self.from_client.mask) + 1
    }

    pub fn has_room(&mut self, frames: u16) -> bool {
        if self.room < frames + BURST as u16 {
            self.room = self.to_client.owned();
        }
        self.room >= frames
    }

    /// Sends up to a burst of frames for which `has_room` said yes. `write` gets buffers of
    /// `longest` bytes, and shortens each to the frame that it wrote.
    #[inline(never)]
    pub fn send(&mut self, frames: u16, longest: usize, write: impl FnOnce(&mut [&mut [u8]])) {
        assert!(frames <= self.room);
        let (ring, room, regions) = (self.to_client, self.room, &self.regions);
        for index in (frames..room.min(frames + BURST as u16)).step_by(4) {
            prefetch(ring.slot(index));
        }
        // Fetching a whole burst before writing any of it makes the cache misses overlap.
        let mut buffers: [&mut [u8]; BURST] = std::array::from_fn(|_| Default::default());
        let buffers = &mut buffers[..usize::from(frames)];
        for (index, buffer) in (0..).zip(buffers.iter_mut()) {
            let start = regions.buffer(ring.slot(index), longest);
            prefetch(start);
            if longest > LINE {
                prefetch(start.wrapping_add(LINE));
            }
            // SAFETY: the bytes lie inside a mapping, and by the protocol they are this slot's
            // alone and ours until the tail passes it.
            *buffer = unsafe { std::slice::from_raw_parts_mut(start, longest) };
        }
        write(buffers);
        for (index, frame) in (0..).zip(buffers.iter()) {
            ring.slot(index).length.store(frame.len() as u32, Relaxed);
            ring.slot(index).flags.store(0, Relaxed);
        }
        self.room -= frames;
        self.to_client.give_back(frames);
        if ring.header().flags.load(Relaxed) & NO_INTERRUPTS == 0 {
            // This fails only if the client has plenty of wake-ups pending.
            let _ = self.wake.write(&1_u64.to_ne_bytes());
        }
    }

    /// How many frames the client has sent that were not released yet.
    pub fn arrived(&self) -> u16 {
        self.from_client.owned()
    }

    /// One of the frames that `arrived` counted.
    pub fn frame(&self, index: u16) -> &[u8] {
        let slot = self.from_client.slot(index);
        let length = slot.length.load(Relaxed) as usize;
        // SAFETY: the bytes lie inside a mapping, and are ours until `release`, which cannot be
        // called while they are borrowed.
        unsafe { std::slice::from_raw_parts(self.regions.buffer(slot, length), length) }
    }

    pub fn release(&mut self, frames: u16) {
        self.from_client.give_back(frames);
    }
}

/// Fetches a line for writing.
#[inline(always)]
fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch neither faults nor changes memory, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
