//! Finds the hits of a burst several packets at a time, with the processor's vector instructions.
//!
//! A kernel only reads, and what it doesn't find is a miss as in any pass, so it decides nothing
//! of its own. Each step mirrors a scalar one, which its comment names; a vector has one 64-bit
//! element a packet.
#![allow(unsafe_code)]

mod avx2;
mod avx512;

use std::sync::atomic::AtomicU64;

use crate::Packet;
use crate::conntrack::Tagged;
use crate::snapshot::{Lane, Listener, ScopedListeners};
use crate::table::prefetch::prefetch;
use crate::table::{LINE, Meta, Table, Words};
use crate::wire::address::Address;
use crate::wire::template::HeaderTemplate;
use crate::worker::BURST;

/// Fewer packets than this are not worth a kernel's set-up.
pub const LEAST_PACKETS: usize = 8;
/// The words of the longest key, and of the longest value.
const MOST_WORDS: usize = 3;

/// A kernel for which this processor has the instructions.
#[derive(Clone, Copy, Debug)]
pub struct Vectors(Kernel);

#[derive(Clone, Copy, Debug)]
enum Kernel {
    Avx512,
    Avx2,
}

impl Vectors {
    /// The fastest comes first.
    pub fn supported() -> impl Iterator<Item = Self> {
        let mut kernels =
            [(Kernel::Avx512, avx512::is_supported()), (Kernel::Avx2, avx2::is_supported())];
        // On Ice Lake the narrower kernel forwards about a tenth more.
        if is_intel() {
            kernels.reverse();
        }
        kernels
            .into_iter()
            .filter_map(|(kernel, is_supported)| is_supported.then_some(Self(kernel)))
    }
}

fn is_intel() -> bool {
    let vendor = std::arch::x86_64::__cpuid(0);
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
}

/// One word for each packet of a burst. The spare line keeps the columns out of each other's
/// cache sets.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Column([u64; BURST + LINE]);

/// The [`VectorResult`] of each packet, and what a kernel passes from step to step.
pub struct Columns {
    backends: Column,
    listeners: Column,
    lengths: Column,
    values: [Column; MOST_WORDS],
    keys: [Column; MOST_WORDS],
    /// As offsets into the table, in words.
    buckets: Column,
    metas: Column,
    starts: Column,
    listener_keys: [Column; MOST_WORDS],
    /// As offsets into the listeners' map, in words.
    listener_homes: Column,
}

impl Columns {
    pub fn new() -> Box<Self> {
        let zero = Column([0; _]);
        Box::new(Self {
            backends: zero,
            listeners: zero,
            lengths: zero,
            values: [zero; _],
            keys: [zero; _],
            buckets: zero,
            metas: zero,
            starts: zero,
            listener_keys: [zero; _],
            listener_homes: zero,
        })
    }

    #[inline(always)]
    pub fn get<V: Words>(&self, index: usize) -> VectorResult<V> {
        VectorResult {
            backend: self.backends.0[index] as u32 % Meta::BACKENDS,
            listener: Listener(self.listeners.0[index]),
            length: self.lengths.0[index] as u32 as usize,
            value: V::from_words(|word| self.values[word].0[index]),
        }
    }
}

/// What was found for one packet.
pub struct VectorResult<V> {
    /// 0, which no backend has, unless the packet hit.
    pub backend: u32,
    /// None unless the packet matches the template, and its listener was found.
    pub listener: Listener,
    /// Of the IP datagram.
    pub length: usize,
    pub value: V,
}

/// Takes the packets that a kernel has looked up.
pub trait Hits<P, V> {
    /// Whether prefetching for each backend is worth it.
    fn has_many_backends(&self) -> bool;

    fn prefetch(&self, backend: u32);

    /// Returns false, with the packet as it was, unless it has forwarded it.
    fn send(&mut self, packet: &mut P, result: VectorResult<V>) -> bool;

    /// Takes note of a packet that is not sent. They come in their order. `meta` is that of
    /// the slot with its key, or 0.
    fn miss(&mut self, index: usize, result: VectorResult<()>, meta: Meta);
}

/// What a burst is looked up in.
pub struct VectorSearch<'a, A, V> {
    pub template: &'a HeaderTemplate<A>,
    pub lane: Lane,
    pub listeners: ScopedListeners<'a>,
    pub table: &'a Table<Tagged<A>, V>,
    pub second: u64,
}

impl<A: Address, V: Words> VectorSearch<'_, A, V> {
    const KEY: usize = <Tagged<A> as Words>::LEN;
    const BUCKET: usize = Table::<Tagged<A>, V>::BUCKET;

    /// Takes from [`LEAST_PACKETS`] to [`BURST`] packets.
    #[inline(always)]
    pub fn run<P: Packet>(
        &self,
        vectors: Vectors,
        packets: &mut [P],
        columns: &mut Columns,
        hits: &mut impl Hits<P, V>,
    ) {
        // SAFETY: a `Vectors` exists only where the processor has its kernel's features.
        unsafe {
            match vectors.0 {
                Kernel::Avx512 => self.run_avx512(packets, columns, hits),
                Kernel::Avx2 => self.run_avx2(packets, columns, hits),
            }
        }
    }

    #[inline(always)]
    fn bucket_at(&self, offset: u64) -> *const AtomicU64 {
        self.table.words().as_ptr().wrapping_add(offset as usize).cast()
    }

    /// `Probe::prefetch`.
    #[inline(always)]
    fn prefetch(&self, offset: u64) {
        for line in 0..Self::BUCKET / LINE {
            prefetch(self.bucket_at(offset).wrapping_add(line * LINE));
        }
    }

    /// `Probe::prefetch_overflow`.
    #[inline(always)]
    fn prefetch_overflow(&self, offset: u64) {
        for further in [1, 2] {
            prefetch(self.bucket_at(offset).wrapping_add(further * Self::BUCKET));
        }
    }
}
