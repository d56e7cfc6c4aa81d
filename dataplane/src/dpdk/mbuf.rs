//! Packet buffers and their pools.

use std::ffi::CString;
use std::ptr::NonNull;

use anyhow::Result;
use dpdk_sys as sys;
use sidelane_engine::table::prefetch::prefetch_to_write;
use sidelane_engine::{Packet, Pool};

use super::Eal;
use super::log::{checked, errno_if};

/// The only owner of a chain of mbufs. A `Vec` of these is the array that DPDK's bursts take.
#[repr(transparent)]
pub struct Mbuf(NonNull<sys::rte_mbuf>);

// SAFETY: an mbuf has one owner, and any thread may return it to its pool.
unsafe impl Send for Mbuf {}

/// One mbuf of a chain, whose fields are reached without a call into C.
#[derive(Clone, Copy)]
struct Segment(NonNull<sys::rte_mbuf>);

impl Segment {
    #[inline(always)]
    fn field<T>(self, offset: usize) -> *mut T {
        self.0.as_ptr().wrapping_byte_add(offset).cast()
    }

    /// # Safety
    /// The mbuf must be allocated.
    #[inline(always)]
    unsafe fn data(self) -> *mut [u8] {
        // SAFETY: the offsets are the C compiler's, and `data_off` lies within the buffer.
        unsafe {
            let buffer = *self.field::<NonNull<u8>>(sys::SL_MBUF_BUF_ADDR);
            let start = buffer.add(usize::from(*self.field::<u16>(sys::SL_MBUF_DATA_OFF)));
            let length = *self.field::<u16>(sys::SL_MBUF_DATA_LEN);
            std::ptr::slice_from_raw_parts_mut(start.as_ptr(), length.into())
        }
    }
}

impl Mbuf {
    #[inline(always)]
    fn first(&self) -> Segment {
        Segment(self.0)
    }

    #[inline(always)]
    pub(super) fn is_from(&self, pool: Mempool) -> bool {
        // SAFETY: `self` owns the mbuf, and `pool` is a pointer.
        unsafe { *self.first().field::<*mut sys::rte_mempool>(sys::SL_MBUF_POOL) == pool.as_ptr() }
    }
}

impl Packet for Mbuf {
    #[inline(always)]
    fn head(&self) -> &[u8] {
        // SAFETY: `self` owns the mbuf and its data. A zero-copy peer maps the data too, and is
        // trusted to leave alone what it has handed over.
        unsafe { &*self.first().data() }
    }

    #[inline(always)]
    fn head_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `head`, and mbufs are never cloned, so no other shares its data.
        unsafe { &mut *self.first().data() }
    }

    #[inline(always)]
    fn length(&self) -> usize {
        // SAFETY: `self` owns the mbuf, and `pkt_len` is a u32.
        unsafe { *self.first().field::<u32>(sys::SL_MBUF_PKT_LEN) as usize }
    }

    #[inline]
    fn segments(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: `self` owns the whole chain, which ends in a null pointer.
        let next = |segment: &Segment| NonNull::new(unsafe { *segment.field(sys::SL_MBUF_NEXT) });
        std::iter::successors(Some(self.first()), move |segment| next(segment).map(Segment))
            // SAFETY: as above.
            .map(|segment| unsafe { &*segment.data() })
    }

    #[inline]
    fn trim_front(&mut self, bytes: usize) {
        assert!(bytes <= self.head().len());
        let first = self.first();
        // SAFETY: `self` owns the mbuf, and its first segment has that many bytes.
        unsafe {
            *first.field::<u16>(sys::SL_MBUF_DATA_OFF) += bytes as u16;
            *first.field::<u16>(sys::SL_MBUF_DATA_LEN) -= bytes as u16;
            *first.field::<u32>(sys::SL_MBUF_PKT_LEN) -= bytes as u32;
        }
    }

    #[inline(always)]
    fn prepend(&mut self, bytes: usize) -> bool {
        let first = self.first();
        // SAFETY: `self` owns the mbuf, and the data grows only into its headroom.
        unsafe {
            let headroom = &mut *first.field::<u16>(sys::SL_MBUF_DATA_OFF);
            if bytes > usize::from(*headroom) {
                return false;
            }
            *headroom -= bytes as u16;
            *first.field::<u16>(sys::SL_MBUF_DATA_LEN) += bytes as u16;
            *first.field::<u32>(sys::SL_MBUF_PKT_LEN) += bytes as u32;
        }
        true
    }

    #[inline]
    fn truncate(&mut self, length: usize) {
        if length < self.length() {
            // SAFETY: `self` owns the chain, which is longer than `length`.
            unsafe { sys::sl_mbuf_truncate(self.0.as_ptr(), length as u32) }
        }
    }

    #[inline(always)]
    fn prefetch(&self) {
        prefetch_to_write(self.head().as_ptr());
    }
}

impl Drop for Mbuf {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self` is this chain's only owner, and drop runs once.
        unsafe { sys::sl_mbuf_free(self.0.as_ptr()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PoolSize {
    pub buffers: u32,
    /// The longest frame that one buffer holds.
    pub frame: u16,
}

impl PoolSize {
    /// Free buffers that each thread keeps to itself, and so takes and returns without atomics.
    pub const CACHE: u32 = 512;

    /// An upper bound on the memory that such a pool takes.
    pub fn bytes(self) -> u64 {
        let per_buffer = u64::from(self.frame) + u64::from(sys::SL_HEADROOM) + 448;
        u64::from(self.buffers) * per_buffer + (4 << 20)
    }
}

/// A pool of mbufs, which lasts as long as the process.
#[derive(Clone, Copy, PartialEq)]
pub struct Mempool(NonNull<sys::rte_mempool>);

// SAFETY: a pool is a multi-producer, multi-consumer ring with a cache for each thread.
unsafe impl Send for Mempool {}
// SAFETY: as above.
unsafe impl Sync for Mempool {}

impl Mempool {
    /// Prefers the NUMA node `node`.
    pub fn new(_: Eal, name: &str, size: PoolSize, node: Option<i32>) -> Result<Self> {
        let name = CString::new(name)?;
        let room = size.frame + sys::SL_HEADROOM;
        let mut pool = None;
        checked(|| {
            pool = node.into_iter().chain([-1]).find_map(|node| {
                let (name, cache) = (name.as_ptr(), PoolSize::CACHE);
                // SAFETY: EAL is initialised, and the name is copied.
                NonNull::new(unsafe {
                    sys::rte_pktmbuf_pool_create(name, size.buffers, cache, 0, room, node)
                })
            });
            errno_if(pool.is_none())
        })?;
        Ok(Self(pool.expect("a missing pool is an error")))
    }

    pub(super) fn as_ptr(self) -> *mut sys::rte_mempool {
        self.0.as_ptr()
    }
}

impl Pool for Mempool {
    type Packet = Mbuf;

    #[inline]
    fn allocate(&mut self, length: usize) -> Option<Mbuf> {
        // SAFETY: the pool is never freed.
        NonNull::new(unsafe { sys::sl_mbuf_alloc(self.as_ptr(), length.try_into().ok()?) })
            .map(Mbuf)
    }
}
