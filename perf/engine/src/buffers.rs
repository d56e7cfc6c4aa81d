//! Packet buffers that are recycled like DPDK's, so that using them allocates nothing.

use std::cell::RefCell;

use sidelane_engine::{Packet, Pool};

const HEADROOM: usize = 128;
/// An odd number of cache lines, which spreads the headers over the cache's sets.
const SIZE: usize = 35 * 64;
/// More than a worker can hold back.
const COUNT: usize = 2048;

thread_local! {
    static FREE: RefCell<Vec<&'static mut [u8]>> = const { RefCell::new(Vec::new()) };
}

/// Returns to the pool of the thread that drops it.
pub struct Buffer {
    bytes: &'static mut [u8],
    start: usize,
    end: usize,
}

impl Packet for Buffer {
    #[inline]
    fn head(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    #[inline]
    fn head_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    #[inline]
    fn length(&self) -> usize {
        self.end - self.start
    }

    fn segments(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.head())
    }

    #[inline]
    fn prepend(&mut self, bytes: usize) -> bool {
        self.start.checked_sub(bytes).map(|start| self.start = start).is_some()
    }

    #[inline]
    fn trim_front(&mut self, bytes: usize) {
        self.start += bytes;
    }

    #[inline]
    fn truncate(&mut self, length: usize) {
        self.end = self.end.min(self.start + length);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        FREE.with_borrow_mut(|free| free.push(std::mem::take(&mut self.bytes)));
    }
}

/// This thread's buffers.
pub struct Buffers(());

impl Default for Buffers {
    fn default() -> Self {
        FREE.with_borrow_mut(|free| {
            if free.is_empty() {
                let slab = vec![0; COUNT * SIZE + 63].leak();
                let to_line = slab.as_ptr().addr().wrapping_neg() % 64;
                free.extend(slab[to_line..].chunks_exact_mut(SIZE));
            }
        });
        Self(())
    }
}

impl Pool for Buffers {
    type Packet = Buffer;

    #[inline]
    fn allocate(&mut self, length: usize) -> Option<Buffer> {
        let end = Some(HEADROOM + length).filter(|&end| end <= SIZE)?;
        Some(Buffer { bytes: FREE.with_borrow_mut(Vec::pop)?, start: HEADROOM, end })
    }
}
