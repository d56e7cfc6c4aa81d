//! The steps of the AVX2 kernel that compute on four packets at once.

use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::mem::transmute;

use super::super::{Column, Columns, VectorSearch};
use super::WIDTH;
use crate::table::prefetch::prefetch;
use crate::table::{Meta, State, Words};
use crate::wire::address::Address;
use crate::wire::ip::Layout;

const LOW: u64 = u32::MAX as u64;

impl Column {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn four(&self, first: usize) -> __m256i {
        // SAFETY: the slice has 32 bytes.
        unsafe { _mm256_loadu_si256(self.0[first..first + WIDTH].as_ptr().cast()) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn set_four(&mut self, first: usize, words: __m256i) {
        // SAFETY: the slice has 32 bytes.
        unsafe { _mm256_storeu_si256(self.0[first..first + WIDTH].as_mut_ptr().cast(), words) }
    }
}

/// What the steps need of a search, with each number in all four elements.
pub struct Steps<'a, A, V> {
    link: usize,
    bits: __m256i,
    mask: __m256i,
    least_length: __m256i,
    map: &'a [u64],
    scope: __m256i,
    map_factor: Factor,
    map_shift: __m128i,
    lane: __m256i,
    salt: __m256i,
    factors: [Factor; 2],
    homes: __m256i,
    fresh: __m256i,
    record: PhantomData<(A, V)>,
}

impl<'a, A: Address, V: Words> Steps<'a, A, V> {
    const KEY: usize = VectorSearch::<A, V>::KEY;

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn new(search: &VectorSearch<'a, A, V>) -> Self {
        let (template, map, secret) =
            (search.template, search.listeners.homes::<A>(), search.table.secret());
        // SAFETY: all are 32 plain bytes.
        let [bits, mask] = unsafe {
            transmute::<[[u8; 32]; 2], [__m256i; 2]>([template.pattern.bits, template.pattern.mask])
        };
        Self {
            link: template.link(),
            bits,
            mask,
            least_length: splat(template.least_length.into()),
            map: map.words,
            scope: splat(u64::from(map.scope) << 32),
            map_factor: Factor::new(map.multiplier),
            map_shift: _mm_cvtsi64_si128(map.shift.into()),
            lane: splat(search.lane as u64),
            salt: splat(secret[0]),
            factors: [Factor::new(secret[1]), Factor::new(secret[2])],
            homes: splat(search.table.homes().into()),
            fresh: splat(Meta::ownerless(State::Confirmed, search.second)),
            record: PhantomData,
        }
    }

    /// `HeaderTemplate::parse`, and the keys of `ScopedListeners::get` and `Table::place`. A packet of another
    /// class gets the listener's key 0, with which none is found.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn parse(&self, first: usize, columns: &mut Columns) {
        let (reach, available) = (self.link + Layout::<A>::LEN + 4, columns.lengths.four(first));
        if bits(_mm256_cmpgt_epi64(splat(reach as u64), available)) != 0 {
            std::hint::cold_path();
            columns.listener_keys[0].set_four(first, splat(0));
            return columns.listener_homes.set_four(first, splat(0));
        }
        let start = |lane: usize| {
            std::ptr::with_exposed_provenance(columns.starts.0[first + lane] as usize)
        };
        let starts = [start(0), start(1), start(2), start(3)];
        // SAFETY: these frames were noted in this run and are not sent yet. Each reaches to the end
        // of its ports, which is beyond all that is read.
        let (is_alike, front, ports, [source, source_high], [destination, destination_high]) = unsafe {
            let (is_alike, [front, _]) = (self.matches(starts), pairs(starts, self.link));
            if A::V4 {
                let [before, after] = pairs(starts, reach - 16);
                let source = _mm256_srli_epi64::<32>(before);
                (is_alike, front, after, [source, splat(0)], [and(after, splat(LOW)), splat(0)])
            } else {
                let [_, ports] = pairs(starts, reach - 16);
                let source = pairs(starts, self.link + Layout::<A>::SOURCE);
                (
                    is_alike,
                    front,
                    ports,
                    source,
                    pairs(starts, self.link + Layout::<A>::DESTINATION),
                )
            }
        };

        let length = Self::total_length(front);
        let is_cut = _mm256_or_si256(
            _mm256_cmpgt_epi64(_mm256_add_epi64(length, splat(self.link as u64)), available),
            _mm256_cmpgt_epi64(self.least_length, length),
        );
        columns.lengths.set_four(first, length);

        let mixed = xor(xor(source, source_high), and(ports, splat(!LOW)));
        let rest = xor(and(ports, splat(0xffff << 48)), self.scope);
        let address = xor(destination, _mm256_shuffle_epi32::<0b10_11_00_01>(destination_high));
        let key_if_alike = xor(address, rest);
        let listener_key = and(key_if_alike, _mm256_andnot_si256(is_cut, is_alike));
        for word in 0..Self::KEY {
            columns.keys[word].set_four(first, [mixed, source, source_high][word]);
            let words = [listener_key, destination, destination_high];
            columns.listener_keys[word].set_four(first, words[word]);
        }
        // Any home will do for a packet of another class, so this needn't wait for the checks.
        let home = _mm256_srl_epi64(self.map_factor.times(key_if_alike), self.map_shift);
        let home = if A::V4 { _mm256_slli_epi64::<1>(home) } else { _mm256_slli_epi64::<2>(home) };
        columns.listener_homes.set_four(first, home);
    }

    /// `Pattern::matches`.
    ///
    /// # Safety
    /// Each pointer must have 32 bytes behind it.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn matches(&self, [a, b, c, d]: [*const u8; WIDTH]) -> __m256i {
        // SAFETY: the caller vouches for the bytes, and the load needs no alignment.
        let load = |start: *const u8| unsafe { _mm256_loadu_si256(start.cast()) };
        let wrong = |start| and(xor(load(start), self.bits), self.mask);
        // Packing saturates, so what is not zero stays so.
        let halves = _mm256_packs_epi32(
            _mm256_packs_epi32(wrong(a), wrong(b)),
            _mm256_packs_epi32(wrong(c), wrong(d)),
        );
        let wrong =
            _mm_or_si128(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
        _mm256_cmpeq_epi64(_mm256_cvtepu32_epi64(wrong), splat(0))
    }

    /// `Layout::total_length`, from the first eight bytes of the IP headers.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn total_length(front: __m256i) -> __m256i {
        let (field, uncounted) = if A::V4 { (2, 0) } else { (4, Layout::<A>::LEN as u64) };
        // The field's two bytes, swapped. An index with its high bit set gives a zero.
        let swap = |at: i64| -1 << 16 | at << 8 | (at + 1);
        let order = _mm256_setr_epi64x(swap(field), swap(8 + field), swap(field), swap(8 + field));
        _mm256_add_epi64(_mm256_shuffle_epi8(front, order), splat(uncounted))
    }

    #[inline(always)]
    fn listener_slots(&self, first: usize, columns: &Columns) -> [*const u8; WIDTH] {
        let slot = |lane: usize| {
            self.map.as_ptr().wrapping_add(columns.listener_homes.0[first + lane] as usize).cast()
        };
        [slot(0), slot(1), slot(2), slot(3)]
    }

    #[inline(always)]
    pub fn prefetch_listeners(&self, first: usize, columns: &Columns) {
        self.listener_slots(first, columns).into_iter().for_each(prefetch);
    }

    /// The listener in each key's home slot, if it is the key's and of the lane, and else 0.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn listeners(&self, first: usize, columns: &Columns) -> __m256i {
        let slots = self.listener_slots(first, columns);
        let is_key = |word: usize, stored| {
            _mm256_cmpeq_epi64(stored, columns.listener_keys[word].four(first))
        };
        // SAFETY: `parse` has shifted each hash down to the number of one of this map's slots.
        let [listener, stored] = unsafe { pairs(slots, 0) };
        let is_of_lane = _mm256_cmpeq_epi64(and(listener, splat(0xff)), self.lane);
        let mut is_found = and(is_of_lane, is_key(0, stored));
        if !A::V4 {
            // SAFETY: as above, and these slots have four words.
            let [low, high] = unsafe { pairs(slots, 16) };
            // An IPv6 address can make a listener's own key start with 0.
            let is_zero = _mm256_cmpeq_epi64(stored, splat(0));
            is_found =
                _mm256_andnot_si256(is_zero, and(is_found, and(is_key(1, low), is_key(2, high))));
        }
        and(listener, is_found)
    }

    /// `Table::hash` and `Spans::pick`.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn find_buckets(&self, first: usize, columns: &mut Columns) {
        let listeners = self.listeners(first, columns);
        columns.listeners.set_four(first, listeners);
        let stir =
            |hash, word| self.factors[1].times(xor(xor(hash, word), _mm256_srli_epi64::<32>(hash)));
        let mut hash = self.factors[0].times(xor(columns.keys[0].four(first), self.salt));
        for word in 1..Self::KEY {
            hash = stir(hash, columns.keys[word].four(first));
        }
        let hash = stir(stir(hash, _mm256_srli_epi64::<32>(listeners)), splat(0));
        let home =
            _mm256_srli_epi64::<32>(_mm256_mul_epu32(_mm256_srli_epi64::<32>(hash), self.homes));
        columns
            .buckets
            .set_four(first, _mm256_mul_epu32(home, splat(VectorSearch::<A, V>::BUCKET as u64)));
    }

    /// `Listener::is_fresh`.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn judge(&self, first: usize, columns: &mut Columns) {
        const SEEN: i32 = Meta::SEEN_BITS as i32;
        let (meta, listener) = (columns.metas.four(first), columns.listeners.four(first));
        let owner =
            _mm256_slli_epi64::<{ Meta::OWNER_SHIFT as i32 }>(_mm256_srli_epi64::<32>(listener));
        let difference = _mm256_sub_epi64(xor(owner, self.fresh), and(meta, splat(Meta::COMPARED)));
        let refresh = and(_mm256_srli_epi64::<8>(listener), splat(0xff));
        let hits = and(
            _mm256_cmpeq_epi64(_mm256_slli_epi64::<SEEN>(difference), splat(0)),
            _mm256_cmpgt_epi64(refresh, _mm256_srli_epi64::<{ 64 - SEEN }>(difference)),
        );
        columns.backends.set_four(first, and(meta, hits));
    }
}

/// The two words that lie `offset` bytes behind each pointer.
///
/// # Safety
/// Those 16 bytes must be readable.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn pairs([a, b, c, d]: [*const u8; WIDTH], offset: usize) -> [__m256i; 2] {
    // SAFETY: the caller vouches for the bytes, and the loads need no alignment.
    let load = |low: *const u8, high: *const u8| unsafe {
        _mm256_loadu2_m128i(high.add(offset).cast(), low.add(offset).cast())
    };
    let (even, odd) = (load(a, c), load(b, d));
    [_mm256_unpacklo_epi64(even, odd), _mm256_unpackhi_epi64(even, odd)]
}

/// A number to multiply words by. AVX2 multiplies only their halves.
struct Factor {
    low: __m256i,
    high: __m256i,
}

impl Factor {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(factor: u64) -> Self {
        Self { low: splat(factor), high: splat(factor >> 32) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn times(&self, words: __m256i) -> __m256i {
        let crosswise = _mm256_add_epi64(
            _mm256_mul_epu32(_mm256_srli_epi64::<32>(words), self.low),
            _mm256_mul_epu32(words, self.high),
        );
        _mm256_add_epi64(_mm256_mul_epu32(words, self.low), _mm256_slli_epi64::<32>(crosswise))
    }
}

/// A bit for each element of a comparison's result.
#[inline]
#[target_feature(enable = "avx2")]
pub fn bits(truths: __m256i) -> u32 {
    _mm256_movemask_pd(_mm256_castsi256_pd(truths)) as u32
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn splat(word: u64) -> __m256i {
    _mm256_set1_epi64x(word as i64)
}

#[inline]
#[target_feature(enable = "avx2")]
fn and(a: __m256i, b: __m256i) -> __m256i {
    _mm256_and_si256(a, b)
}

#[inline]
#[target_feature(enable = "avx2")]
fn xor(a: __m256i, b: __m256i) -> __m256i {
    _mm256_xor_si256(a, b)
}
