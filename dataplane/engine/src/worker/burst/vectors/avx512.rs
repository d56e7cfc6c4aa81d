//! The kernel for AVX-512, which takes eight packets at a time.

use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use arrayvec::ArrayVec;

use super::{Column, Columns, Hits, MOST_WORDS, VectorSearch};
use crate::Packet;
use crate::snapshot::Listener;
use crate::table::prefetch::prefetch;
use crate::table::{Meta, State, WAYS, Words};
use crate::wire::address::Address;
use crate::wire::ip::Layout;
use crate::wire::template::HeaderTemplate;
use crate::worker::burst::BATCH;

const WIDTH: usize = 8;

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vbmi")
}

/// Where a batch's frames are.
struct Frames<'a> {
    starts: [MaybeUninit<*const u8>; BATCH],
    lengths: [MaybeUninit<usize>; BATCH],
    count: usize,
    frames: PhantomData<&'a [u8]>,
}

impl<'a> Frames<'a> {
    const EMPTY: Self = Self {
        starts: [MaybeUninit::uninit(); _],
        lengths: [MaybeUninit::uninit(); _],
        count: 0,
        frames: PhantomData,
    };

    /// Takes note of the frames, and starts loading them.
    #[inline(always)]
    fn fill(&mut self, packets: &'a [impl Packet]) {
        self.count = packets.len().min(BATCH);
        for ((packet, start), length) in packets.iter().zip(&mut self.starts).zip(&mut self.lengths)
        {
            let head = packet.head();
            packet.prefetch();
            start.write(head.as_ptr());
            length.write(head.len());
        }
    }
}

impl Column {
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn get(&self, group: usize) -> __m512i {
        // SAFETY: the slice has 64 bytes.
        unsafe { _mm512_loadu_si512(self.0[group * WIDTH..][..WIDTH].as_ptr().cast()) }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn set(&mut self, group: usize, words: __m512i) {
        // SAFETY: the slice has 64 bytes.
        unsafe { _mm512_storeu_si512(self.0[group * WIDTH..][..WIDTH].as_mut_ptr().cast(), words) }
    }
}

impl<A: Address, V: Words> VectorSearch<'_, A, V> {
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vbmi")]
    #[inline(never)]
    pub(super) fn run_avx512<P: Packet>(
        &self,
        packets: &mut [P],
        columns: &mut Columns,
        hits: &mut impl Hits<P, V>,
    ) {
        for (number, batch) in packets.chunks_mut(BATCH).enumerate() {
            self.find(batch, columns);
            if hits.has_many_backends() {
                (0..batch.len()).for_each(|index| hits.prefetch(columns.get::<()>(index).backend));
            }
            for (index, packet) in batch.iter_mut().enumerate().take(BATCH) {
                if !hits.send(packet, columns.get(index)) {
                    std::hint::cold_path();
                    let meta = Meta(columns.metas.0[index]);
                    hits.miss(number * BATCH + index, columns.get(index), meta);
                }
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vbmi")]
    fn find(&self, packets: &[impl Packet], columns: &mut Columns) {
        let mut frames = Frames::EMPTY;
        frames.fill(packets);
        if self.template.spans_two_lines() {
            packets.iter().for_each(prefetch_second_line);
        }
        let frames = &frames;
        let groups = frames.count.min(BATCH) / WIDTH;
        let template = WideTemplate::new(self.template);
        for group in 0..groups {
            self.locate(&template, frames, group, columns);
        }
        for index in 0..groups * WIDTH {
            self.peek(index, 0, columns);
        }
        let mut hits = [u8::MAX; BATCH / WIDTH];
        for (group, hits) in hits.iter_mut().enumerate().take(groups) {
            *hits = self.judge(group, columns);
        }
        self.look_further(!u128::from_le_bytes(hits), columns);
        for column in [&mut columns.backends, &mut columns.listeners] {
            column.0[groups * WIDTH..frames.count.min(BATCH)].fill(0);
        }
    }

    /// `HeaderTemplate::parse`, `ScopedListeners::get` and `Table::place`. A packet that isn't the
    /// pass's gets no listener.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vbmi")]
    fn locate(
        &self,
        template: &WideTemplate,
        frames: &Frames,
        group: usize,
        columns: &mut Columns,
    ) {
        let (starts, lengths) =
            (&frames.starts[group * WIDTH..][..WIDTH], &frames.lengths[group * WIDTH..][..WIDTH]);
        // SAFETY: `fill` has written the first `count` elements, and these are among them.
        let available = unsafe { _mm512_loadu_si512(lengths.as_ptr().cast()) };
        let all_are_long = _mm512_cmplt_epu64_mask(available, template.reach) == 0;
        let readable = if all_are_long { template.readable } else { 0 };
        let mut rows = [_mm512_setzero_si512(); WIDTH];
        for (row, start) in rows.iter_mut().zip(starts) {
            // SAFETY: the pointer was written as above, the frame is borrowed, and the mask has
            // only bytes that every frame of the group has.
            let start = unsafe { _mm512_maskz_loadu_epi8(readable, start.assume_init().cast()) };
            *row = _mm512_maskz_permutexvar_epi8(template.used, template.order, start);
        }
        let [first, second, ports, length, source, destination, source_high, destination_high] =
            transpose(rows);

        let length =
            _mm512_add_epi64(length, splat(if A::V4 { 0 } else { Layout::<A>::LEN as u64 }));
        let mut fits =
            _mm512_testn_epi64_mask(_mm512_xor_si512(first, template.bits[0]), template.masks[0]);
        fits = _mm512_mask_testn_epi64_mask(
            fits,
            _mm512_xor_si512(second, template.bits[1]),
            template.masks[1],
        );
        fits = _mm512_mask_cmpge_epu64_mask(fits, length, template.least_length);
        fits =
            _mm512_mask_cmple_epu64_mask(fits, _mm512_add_epi64(length, template.link), available);

        let listener = self.listener(fits, ports, [destination, destination_high]);
        let mixed = if A::V4 { source } else { _mm512_xor_si512(source, source_high) };
        let key = [_mm512_xor_si512(mixed, ports), source, source_high];
        columns.buckets.set(group, self.bucket(_mm512_srli_epi64::<32>(listener), &key));
        columns.listeners.set(group, listener);
        columns.lengths.set(group, length);
        for (column, word) in columns.keys.iter_mut().zip(key).take(Self::KEY) {
            column.set(group, word);
        }
        for &bucket in &columns.buckets.0[group * WIDTH..][..WIDTH] {
            self.prefetch(bucket);
        }
    }

    /// The listener in each key's home slot, if it is the key's and of the lane, and else 0.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vbmi")]
    fn listener(&self, fits: __mmask8, ports: __m512i, [low, high]: [__m512i; 2]) -> __m512i {
        let map = self.listeners.homes::<A>();
        let words = 1 + Self::KEY;
        let rest = _mm512_or_si512(
            _mm512_and_si512(ports, splat(0xffff << 48)),
            splat(u64::from(map.scope) << 32),
        );
        let mixed = if A::V4 { low } else { _mm512_xor_si512(low, _mm512_rol_epi64::<32>(high)) };
        let key = [_mm512_xor_si512(mixed, rest), low, high];
        let home = _mm512_srlv_epi64(
            _mm512_mullo_epi64(key[0], splat(map.multiplier)),
            splat(map.shift.into()),
        );
        let offsets =
            _mm512_slli_epi64::<1>(if A::V4 { home } else { _mm512_slli_epi64::<1>(home) });
        let offsets = elements(_mm512_min_epu64(offsets, splat((map.words.len() - words) as u64)));
        let mut rows = [_mm512_setzero_si512(); WIDTH];
        for (row, offset) in rows.iter_mut().zip(offsets) {
            // SAFETY: the offset was limited so that a whole slot follows it.
            *row = unsafe {
                let slot = map.words.as_ptr().add(offset as usize);
                if A::V4 {
                    _mm512_zextsi128_si512(_mm_loadu_si128(slot.cast()))
                } else {
                    _mm512_zextsi256_si512(_mm256_loadu_si256(slot.cast()))
                }
            };
        }
        let slot = transpose(rows);
        let mut found = _mm512_mask_cmpeq_epu64_mask(
            fits,
            _mm512_and_si512(slot[0], splat(0xff)),
            splat(self.lane as u64),
        );
        for word in 0..Self::KEY {
            found = _mm512_mask_cmpeq_epu64_mask(found, slot[1 + word], key[word]);
        }
        _mm512_maskz_mov_epi64(found, slot[0])
    }

    /// `Table::hash` and `Spans::pick`.
    #[inline]
    #[target_feature(enable = "avx512dq")]
    fn bucket(&self, owner: __m512i, key: &[__m512i; MOST_WORDS]) -> __m512i {
        let secret = self.table.secret();
        let mut hash =
            _mm512_mullo_epi64(_mm512_xor_si512(key[0], splat(secret[0])), splat(secret[1]));
        for next in key[1..Self::KEY].iter().chain(&[owner, splat(0)]) {
            let stirred = _mm512_xor_si512(hash, _mm512_srli_epi64::<32>(hash));
            hash = _mm512_mullo_epi64(_mm512_xor_si512(stirred, *next), splat(secret[2]));
        }
        let home =
            _mm512_mul_epu32(_mm512_srli_epi64::<32>(hash), splat(self.table.homes().into()));
        _mm512_mul_epu32(_mm512_srli_epi64::<32>(home), splat(Self::BUCKET as u64))
    }

    /// `Probe::peek`, on the four slots at once. It leaves the meta word, or 0, in `metas`.
    #[inline]
    #[target_feature(enable = "avx512vl")]
    fn peek(&self, index: usize, further: usize, columns: &mut Columns) {
        let bucket = self
            .table
            .words()
            .as_ptr()
            .wrapping_add(columns.buckets.0[index] as usize + further * Self::BUCKET);
        let row = |row: usize| {
            let words;
            // SAFETY: two more buckets follow each home, and they have this row. The load is as
            // good as four atomic ones of its aligned words, and x86 keeps loads in their order.
            unsafe {
                std::arch::asm!("vmovdqa {}, [{}]", out(ymm_reg) words, in(reg) bucket.add(row * WAYS), options(nostack, preserves_flags));
            }
            words
        };
        let lowest = |ways, words| {
            _mm_cvtsi128_si64(_mm256_castsi256_si128(_mm256_maskz_compress_epi64(ways, words)))
                as u64
        };
        let metas: __m256i = row(0);
        let mut ways = 0xf;
        for word in 0..Self::KEY {
            ways = _mm256_mask_cmpeq_epi64_mask(
                ways,
                row(1 + word),
                _mm256_set1_epi64x(columns.keys[word].0[index] as i64),
            );
        }
        let mut values = [metas; MOST_WORDS];
        for (word, value) in values.iter_mut().enumerate().take(V::LEN) {
            *value = row(1 + Self::KEY + word);
        }
        ways = _mm256_mask_cmpeq_epi64_mask(ways, metas, row(0));
        columns.metas.0[index] = lowest(ways, metas);
        for (column, value) in columns.values.iter_mut().zip(values).take(V::LEN) {
            column.0[index] = lowest(ways, value);
        }
    }

    /// `Listener::is_fresh`.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn judge(&self, group: usize, columns: &mut Columns) -> __mmask8 {
        let (meta, listener) = (columns.metas.get(group), columns.listeners.get(group));
        let owner = _mm512_slli_epi64::<{ Meta::OWNER_SHIFT }>(_mm512_srli_epi64::<32>(listener));
        let wanted = _mm512_or_si512(owner, splat(Meta::ownerless(State::Confirmed, self.second)));
        let difference = _mm512_sub_epi64(wanted, _mm512_and_si512(meta, splat(Meta::COMPARED)));
        let refresh = _mm512_and_si512(_mm512_srli_epi64::<8>(listener), splat(0xff));
        let hits = _mm512_cmplt_epu64_mask(
            _mm512_rol_epi64::<{ Meta::SEEN_BITS as i32 }>(difference),
            refresh,
        );
        columns.backends.set(group, _mm512_maskz_mov_epi64(hits, meta));
        hits
    }

    /// Gives the misses a look at their second bucket, and starts loading the third.
    #[inline]
    #[target_feature(enable = "avx512vl")]
    fn look_further(&self, misses: u128, columns: &mut Columns) {
        let mut indexes = ArrayVec::<u8, BATCH>::new();
        for (half, mut bits) in [(0, misses as u64), (64, (misses >> 64) as u64)] {
            while bits != 0 {
                let index = half + bits.trailing_zeros() as usize;
                self.prefetch_overflow(columns.buckets.0[index]);
                indexes.push(index as u8);
                bits &= bits - 1;
            }
        }
        // Many misses are new flows or another pass's packets, not overflow.
        for &index in indexes.iter().filter(|_| indexes.len() <= BATCH / 4) {
            let index = usize::from(index);
            if Meta(columns.metas.0[index]).is_entry() {
                continue;
            }
            self.peek(index, 1, columns);
            let meta = Meta(columns.metas.0[index]);
            if Listener(columns.listeners.0[index]).is_fresh(meta, self.second) {
                columns.backends.0[index] = meta.0;
            }
        }
    }
}

/// A template as vectors. `order` sorts a frame's first bytes into eight words: two of bytes that the
/// template fixes, the ports as they are in a key, the length field, and the halves of the addresses.
struct WideTemplate {
    order: __m512i,
    used: __mmask64,
    readable: __mmask64,
    reach: __m512i,
    bits: [__m512i; 2],
    masks: [__m512i; 2],
    least_length: __m512i,
    link: __m512i,
}

impl WideTemplate {
    #[inline]
    #[target_feature(enable = "avx512bw,avx512vbmi")]
    fn new<A: Address>(template: &HeaderTemplate<A>) -> Self {
        let link = template.link();
        let (order, used) = if link == 14 {
            const { Self::order::<A>(14) }
        } else {
            const { Self::order::<A>(18) }
        };
        // SAFETY: both types are 64 plain bytes.
        let order = unsafe { std::mem::transmute::<[u8; 64], __m512i>(order) };
        let sorted = |bytes: [u8; 32]| {
            // SAFETY: both types are 32 plain bytes.
            let bytes =
                _mm512_zextsi256_si512(unsafe { std::mem::transmute::<[u8; 32], __m256i>(bytes) });
            let words = elements(_mm512_permutexvar_epi8(order, bytes));
            [splat(words[0]), splat(words[1])]
        };
        let reach = link + Layout::<A>::LEN + 4;
        Self {
            order,
            used,
            readable: (1 << reach) - 1,
            reach: splat(reach as u64),
            bits: sorted(template.pattern.bits),
            masks: sorted(template.pattern.mask),
            least_length: splat(template.least_length.into()),
            link: splat(link as u64),
        }
    }

    const fn order<A: Address>(link: usize) -> ([u8; 64], u64) {
        let (source, destination) = (link + Layout::<A>::SOURCE, link + Layout::<A>::DESTINATION);
        let (length, low) = if A::V4 { (link + 2, 4) } else { (link + 4, 8) };
        // Each run is where it goes, where it comes from, and its length.
        let runs = [
            (0, 0, 6),
            (6, 12, 6),
            (12, link, 1),
            (13, link + crate::wire::ip::V4_FLAGS, 2),
            (15, link + Layout::<A>::PROTOCOL, 1),
            (20, link + Layout::<A>::LEN, 4),
            (24, length + 1, 1),
            (25, length, 1),
            (32, source, low),
            (40, destination, low),
            (48, source + low, A::LEN - low),
            (56, destination + low, A::LEN - low),
        ];
        let (mut order, mut used, mut at) = ([0; 64], 0, 0);
        while at < runs.len() * 8 {
            let ((to, from, length), byte) = (runs[at / 8], at % 8);
            if byte < length {
                order[to + byte] = (from + byte) as u8;
                used |= 1 << (to + byte);
            }
            at += 1;
        }
        (order, used)
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn splat(word: u64) -> __m512i {
    _mm512_set1_epi64(word as i64)
}

#[inline(always)]
fn elements(vector: __m512i) -> [u64; WIDTH] {
    // SAFETY: both types are 64 plain bytes.
    unsafe { std::mem::transmute(vector) }
}

/// Turns one vector a packet into one vector a word. What the caller doesn't use isn't computed.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose([a, b, c, d, e, f, g, h]: [__m512i; WIDTH]) -> [__m512i; WIDTH] {
    const EVEN: i32 = 0b10_00_10_00;
    const ODD: i32 = 0b11_01_11_01;
    let quarters = |x, y| (_mm512_shuffle_i64x2::<EVEN>(x, y), _mm512_shuffle_i64x2::<ODD>(x, y));
    let columns = |[ab, cd, ef, gh]: [__m512i; 4]| {
        let ((front_even, front_odd), (back_even, back_odd)) = (quarters(ab, cd), quarters(ef, gh));
        let ((first, third), (second, fourth)) =
            (quarters(front_even, back_even), quarters(front_odd, back_odd));
        [first, second, third, fourth]
    };
    let (low, high) = (|x, y| _mm512_unpacklo_epi64(x, y), |x, y| _mm512_unpackhi_epi64(x, y));
    let [w0, w2, w4, w6] = columns([low(a, b), low(c, d), low(e, f), low(g, h)]);
    let [w1, w3, w5, w7] = columns([high(a, b), high(c, d), high(e, f), high(g, h)]);
    [w0, w1, w2, w3, w4, w5, w6, w7]
}

#[inline(always)]
fn prefetch_second_line(packet: &impl Packet) {
    prefetch(packet.head().as_ptr().wrapping_add(64));
}
