//! Passes packets between threads, a burst at a time.

use std::ptr::NonNull;

use dpdk_sys as sys;

use super::Mbuf;

/// A queue of packets, which lasts as long as the process.
pub struct MbufRing(NonNull<sys::rte_ring>);

// SAFETY: the ring is made for many producers and consumers, and its packets are `Send`.
unsafe impl Send for MbufRing {}
// SAFETY: as above.
unsafe impl Sync for MbufRing {}

impl MbufRing {
    /// The packets that it holds.
    pub const CAPACITY: usize = 1023;

    pub fn new() -> Self {
        // SAFETY: the number of slots is a power of two, and the memory is not DPDK's.
        let ring = unsafe { sys::sl_ring_new(Self::CAPACITY as u32 + 1) };
        Self(NonNull::new(ring).expect("there is memory for a ring"))
    }

    #[inline]
    pub fn len(&self) -> usize {
        // SAFETY: the ring is never freed.
        unsafe { sys::sl_ring_count(self.0.as_ptr()) as usize }
    }

    /// Leaves in `packets` those for which there was no room.
    #[inline]
    pub fn push(&self, packets: &mut Vec<Mbuf>) {
        let (start, length) = (packets.as_mut_ptr(), packets.len());
        // SAFETY: `Mbuf` is a transparent pointer. The ring owns the first `taken` packets from here
        // on, so they are overwritten without being dropped.
        unsafe {
            let taken = sys::sl_ring_push(self.0.as_ptr(), start.cast(), length as u32) as usize;
            start.copy_from(start.add(taken), length - taken);
            packets.set_len(length - taken);
        }
    }

    /// Appends up to `most` packets, without growing the vector.
    #[inline]
    pub fn pop(&self, packets: &mut Vec<Mbuf>, most: usize) {
        let room = &mut packets.spare_capacity_mut()[..most];
        // SAFETY: the ring hands over as many packets as it says, and no more than there is room for.
        unsafe {
            let count = sys::sl_ring_pop(self.0.as_ptr(), room.as_mut_ptr().cast(), most as u32);
            packets.set_len(packets.len() + count as usize);
        }
    }
}
