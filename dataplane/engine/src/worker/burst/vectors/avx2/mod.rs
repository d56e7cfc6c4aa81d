//! The kernel for AVX2, which takes four packets at a time.
//!
//! Its steps form a pipeline: one turn of the loop takes a different group of packets through each.
//! That spaces the prefetches evenly. A processor drops those that come faster than memory answers.
//! The loop is also sensitive to branches: one that is always taken shows in the rate.

mod steps;

use std::arch::x86_64::*;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, fence};

use arrayvec::ArrayVec;
use steps::{Steps, bits, splat};

use super::{Columns, Hits, VectorResult, VectorSearch};
use crate::Packet;
use crate::table::prefetch::{prefetch, prefetch_to_write};
use crate::table::{LINE, Meta, WAYS, Words};
use crate::wire::address::Address;
use crate::worker::BURST;

const WIDTH: usize = 4;

// How many packets each step is behind the one that starts loading the headers.
const PARSE: usize = 16;
const HASH: usize = PARSE + WIDTH;
const LOAD: usize = HASH + WIDTH;
const LOAD_REST: usize = LOAD + WIDTH;
// These are further behind by the wait for the buckets.
const PEEK: usize = LOAD_REST;
const JUDGE: usize = PEEK + WIDTH;
const SEND: usize = JUDGE + WIDTH;

/// A table of up to this size is taken to stay in the last-level cache.
const CACHED_BYTES: usize = 4 << 20;

/// More misses than this are new flows or another pass's packets, not overflow.
const FEW: usize = BURST / 4;

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1")
}

impl<A: Address, V: Words> VectorSearch<'_, A, V> {
    /// Chooses how many packets a bucket gets to arrive. A long wait makes the pipeline slow to fill.
    ///
    /// # Safety
    /// The processor must have what [`is_supported`] asks for.
    #[inline(always)]
    pub(super) unsafe fn run_avx2<P: Packet>(
        &self,
        packets: &mut [P],
        columns: &mut Columns,
        hits: &mut impl Hits<P, V>,
    ) {
        // SAFETY: the caller vouches for the features.
        unsafe {
            if const { Self::BUCKET > LINE } {
                self.pipeline::<P, 16>(packets, columns, hits);
            } else if self.table.bytes() <= CACHED_BYTES {
                self.pipeline::<P, 8>(packets, columns, hits);
            } else {
                self.pipeline::<P, 24>(packets, columns, hits);
            }
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,bmi1")]
    fn pipeline<P: Packet, const WAIT: usize>(
        &self,
        packets: &mut [P],
        columns: &mut Columns,
        hits: &mut impl Hits<P, V>,
    ) {
        let count = packets.len();
        assert!(count <= BURST);
        let (steps, spans_two_lines) = (Steps::new(self), self.template.spans_two_lines());
        let has_many_backends = hits.has_many_backends();
        let note = |packet: &P, index: usize, columns: &mut Columns| {
            let head = packet.head();
            packet.prefetch();
            columns.starts.0[index] = head.as_ptr().expose_provenance() as u64;
            columns.lengths.0[index] = head.len() as u64;
        };
        let mut unsent = ArrayVec::<usize, BURST>::new();
        // A macro, since a closure that is called twice would not be inlined.
        macro_rules! turn {
            ($front:expr, is_full: $is_full:expr) => {
                // The mask changes nothing, and spares the checks of all bounds.
                let group = |lag| {
                    let first = $front.wrapping_sub(lag);
                    ($is_full || first < count).then_some(first & (BURST - WIDTH))
                };
                // A bucket's lines load all through the turn: too many at once would be dropped.
                let load = |line: usize, lanes: Range<usize>, columns: &Columns| {
                    let lag = if line == 0 { LOAD } else { LOAD_REST };
                    if let Some(first) = group(lag).filter(|_| line * LINE < Self::BUCKET) {
                        for lane in lanes {
                            let bucket = self.bucket_at(columns.buckets.0[first + lane]);
                            prefetch(bucket.wrapping_add(line * LINE));
                        }
                    }
                };
                if let Some(first) = group(0) {
                    if let Some(group) = packets.get(first..first + WIDTH) {
                        for (lane, packet) in group.iter().enumerate() {
                            note(packet, first + lane, columns);
                        }
                    } else {
                        // The last packet fills the rest of its group.
                        for index in first..first + WIDTH {
                            note(&packets[index.min(count - 1)], index, columns);
                        }
                    }
                }
                if let Some(first) = group(PARSE) {
                    steps.parse(first, columns);
                    if has_many_backends {
                        steps.prefetch_listeners(first, columns);
                    }
                }
                load(3, 0..WIDTH, columns);
                if let Some(first) = group(HASH) {
                    steps.find_buckets(first, columns);
                }
                for lane in 0..WIDTH {
                    load(1, lane..lane + 1, columns);
                    load(2, lane..lane + 1, columns);
                    if let Some(first) = group(PEEK + WAIT) {
                        let index = first + lane;
                        columns.metas.0[index] = self.peek_by_hint(index, 0, columns);
                    }
                }
                if has_many_backends && let Some(first) = group(PEEK + WAIT) {
                    for index in first..first + WIDTH {
                        hits.prefetch(Meta(columns.metas.0[index]).backend());
                    }
                }
                if let Some(first) = group(JUDGE + WAIT) {
                    steps.judge(first, columns);
                }
                // These may need page walks, which overlap with each other and with the sending.
                load(0, 0..WIDTH, columns);
                let load_second_line = |lane: usize, columns: &Columns| {
                    if spans_two_lines && let Some(first) = group(PARSE) {
                        prefetch_to_write((columns.starts.0[first + lane] + 64) as *const u8);
                    }
                };
                if let Some(first) = group(SEND + WAIT) {
                    let end = if $is_full { first + WIDTH } else { count.min(first + WIDTH) };
                    for (lane, packet) in packets[first..end].iter_mut().enumerate() {
                        load_second_line(lane, columns);
                        if !hits.send(packet, columns.get(first + lane)) {
                            std::hint::cold_path();
                            if columns.metas.0[first + lane] == 0 && unsent.len() < FEW {
                                self.prefetch_overflow(columns.buckets.0[first + lane]);
                            }
                            unsent.push(first + lane);
                        }
                    }
                } else {
                    (0..WIDTH).for_each(|lane| load_second_line(lane, columns));
                }
            };
        }
        let mut front = 0;
        while front < count + SEND + WAIT {
            // Every step has a group while the pipeline is full, so nothing needs to ask.
            if front == SEND + WAIT {
                while front + WIDTH <= count {
                    turn!(front, is_full: true);
                    front += WIDTH;
                }
            }
            turn!(front, is_full: false);
            front += WIDTH;
        }
        self.try_further_buckets(&unsent, packets, columns, hits);
    }

    /// Sends those of the `unsent` whose entries have overflowed, and gives up the rest.
    #[inline(never)]
    #[target_feature(enable = "avx2,bmi1")]
    fn try_further_buckets<P: Packet>(
        &self,
        unsent: &[usize],
        packets: &mut [P],
        columns: &mut Columns,
        hits: &mut impl Hits<P, V>,
    ) {
        let are_few = unsent.len() <= FEW;
        for &index in unsent {
            if are_few && columns.metas.0[index] == 0 {
                let meta = match self.peek_by_hint(index, 1, columns) {
                    0 => Meta(self.peek_by_hint(index, 2, columns)),
                    meta => Meta(meta),
                };
                columns.metas.0[index] = meta.0;
                let result = VectorResult { backend: meta.backend(), ..columns.get(index) };
                if result.listener.is_fresh(meta, self.second)
                    && hits.send(&mut packets[index], result)
                {
                    continue;
                }
            }
            hits.miss(index, columns.get(index), Meta(columns.metas.0[index]));
        }
    }

    /// `Probe::peek`. Returns the meta word, or 0.
    #[inline]
    #[target_feature(enable = "avx2,bmi1")]
    fn peek_by_hint(&self, index: usize, further: usize, columns: &mut Columns) -> u64 {
        let bucket = self.bucket_at(columns.buckets.0[index]).wrapping_add(further * Self::BUCKET);
        let hints: __m256i;
        // SAFETY: `find_buckets` has picked a home in this table, and two more buckets follow
        // each. The load is as good as four relaxed atomic ones of its aligned words.
        unsafe {
            std::arch::asm!("vmovdqa {}, [{} + {}]", out(ymm_reg) hints, in(reg) bucket, const 8 * WAYS, options(nostack, preserves_flags, readonly, pure));
        }
        let ways = bits(_mm256_cmpeq_epi64(hints, splat(columns.keys[0].0[index])));
        let way = ways.trailing_zeros() as usize % WAYS;
        // SAFETY: as above, and a bucket has a row for the meta word and each of the record's.
        let word = |row: usize| -> &AtomicU64 { unsafe { &*bucket.add(row * WAYS + way) } };
        let meta = word(0).load(Acquire);
        let mut wrong = 0;
        for row in 0..Self::KEY {
            wrong |= word(1 + row).load(Relaxed) ^ columns.keys[row].0[index];
        }
        for row in 0..V::LEN {
            columns.values[row].0[index] = word(1 + Self::KEY + row).load(Relaxed);
        }
        fence(Acquire);
        wrong |= word(0).load(Relaxed) ^ meta;
        std::hint::select_unpredictable(wrong == 0, meta, 0)
    }
}
