//! The burst path: packets without options, extension headers or fragments, whose next hop is known.
//!
//! The packets of a burst that are alike (in network, family, protocol and lane) go through a pass
//! of their own, whose loops then have nothing to decide. A pass works in stages, so that the cache
//! misses overlap: parse, hash and prefetch the buckets; forward the hits; steer the flows that
//! need more than a look at one bucket. A packet that no pass can finish is left as it came, for
//! the general path.
//!
//! Where the processor has vectors, the hits that are like a burst's first packet are forwarded
//! before any pass.

mod class;
mod crossing;
mod lanes;
mod misses;
mod notes;
mod replies;
mod rewrite;
mod vector_pass;
mod vectors;

use arrayvec::ArrayVec;
use class::{AnyClass, PacketClass, with_lane};
use lanes::{FirstLook, Prefetch};
use misses::Miss;
pub use notes::Notes;
use rewrite::{Rewriter, StagedPacket};
use vector_pass::{Leftover, Leftovers};
pub use vectors::{Columns, Vectors};

use super::{BURST, Scratch};
use crate::Packet;
use crate::snapshot::Listener;
use crate::steer::Context;
use crate::wire::address::Address;

/// The packets that go through the stages together: enough to cover a miss to memory, and few
/// enough for their headers and buckets to stay in the first-level cache.
const BATCH: usize = 128;
/// How many packets ahead a pass loads headers, and buckets. Loads that are spread out so go on
/// beside the computing, where a run of them would stall it.
const HEADERS_AHEAD: usize = 16;
const BUCKETS_AHEAD: usize = 24;
/// Up to this many misses start loading their further buckets at once. More would ask faster than
/// memory answers, and the processor would drop the excess.
const FEW_MISSES: usize = 24;

/// The packets of a burst that are left for the general path. Any beyond [`BURST`] are.
#[derive(Clone, Copy)]
pub struct Deferred {
    all: [u128; BURST / BATCH],
    steered: [u128; BURST / BATCH],
}

impl Deferred {
    pub fn contains(&self, index: usize) -> bool {
        self.all.get(index / BATCH).is_none_or(|batch| batch >> (index % BATCH) & 1 == 1)
    }

    /// Whether its flow's entries have followed the packet already.
    pub fn is_steered(&self, index: usize) -> bool {
        self.steered.get(index / BATCH).is_some_and(|batch| batch >> (index % BATCH) & 1 == 1)
    }

    #[inline(always)]
    pub fn count(&self, packets: usize) -> usize {
        let within: u32 = self.all.iter().map(|batch| batch.count_ones()).sum();
        within as usize + packets.saturating_sub(BURST)
    }
}

type List<T> = ArrayVec<T, BATCH>;

#[inline(always)]
pub fn forward<P: Packet>(
    cx: &Context,
    scratch: &mut Scratch,
    port: usize,
    packets: &mut [P],
) -> Deferred {
    let mut left = Deferred { all: [0; _], steered: [0; _] };
    let count = packets.len().min(BURST);
    let packets = &mut packets[..count];
    packets.iter().take(HEADERS_AHEAD).for_each(Packet::prefetch);
    scratch.notes.begin(packets);
    let mut leftovers = Leftovers::new();
    let searched = vector_pass::forward(cx, scratch, port, packets, &mut leftovers);
    if searched.is_some() && leftovers.is_empty() {
        return left;
    }
    let mut leftovers = &leftovers[..];
    for (number, (packets, left)) in packets.chunks_mut(BATCH).zip(&mut left.all).enumerate() {
        let first = packets.as_ptr().addr();
        let mut batch = Batch { cx, scratch, port, first, waiting: List::new(), left: 0 };
        if let Some(any) = &searched {
            let own;
            (own, leftovers) =
                leftovers.split_at(leftovers.partition_point(|it| it.index / BATCH == number));
            batch.take_leftovers(any, packets, own);
        } else {
            packets.iter().take(HEADERS_AHEAD).for_each(Packet::prefetch);
            batch.waiting.extend(packets);
        }
        batch.finish();
        *left = batch.left;
    }
    left.steered = scratch.notes.take_steered();
    left.all.iter_mut().zip(left.steered).for_each(|(all, steered)| *all |= steered);
    left
}

/// The bit of a packet, in a batch that starts at the address `first`.
fn bit<P>(first: usize, packet: &P) -> u128 {
    1 << ((std::ptr::from_ref(packet).addr() - first) / size_of::<P>())
}

struct Batch<'a, 'p, P> {
    cx: &'a Context<'a>,
    scratch: &'a mut Scratch,
    port: usize,
    first: usize,
    /// The packets that no pass has taken yet.
    waiting: List<&'p mut P>,
    left: u128,
}

impl<'a, 'p, P: Packet> Batch<'a, 'p, P> {
    /// Takes what a vector kernel has left of the batch's packets.
    #[inline(never)]
    fn take_leftovers(&mut self, any: &AnyClass<'a>, packets: &'p mut [P], leftovers: &[Leftover]) {
        let (mut misses, mut packets, mut next) = (List::new(), packets.iter_mut(), 0);
        for &Leftover { index, listener, length, seems_new } in leftovers {
            let packet = packets.nth(index % BATCH - next).expect("leftovers come in their order");
            next = index % BATCH + 1;
            // Behind a waiting packet it waits too, since they may be of one flow.
            if listener != Listener::NONE && self.waiting.is_empty() {
                misses.push(Miss { staged: StagedPacket { packet, listener, length }, seems_new });
            } else {
                self.waiting.push(packet);
            }
        }
        with_lane!(any, |class, L| self.resume::<_, L>(class, &mut misses), unreachable!());
    }

    #[inline(never)]
    fn resume<A: Address, L: FirstLook>(
        &mut self,
        class: &PacketClass<'a, A>,
        misses: &mut [Miss<'p, P>],
    ) {
        if !misses.is_empty() {
            let Scratch { steering, ids, notes, .. } = self.scratch;
            let mut rewriter = Rewriter::new(self.cx, steering, ids, notes, class, L::LANE);
            self.left |= misses::forward::<A, L, P>(&mut rewriter, misses, self.first);
        }
        if !self.waiting.is_empty() {
            self.pass::<A, L>(class);
        }
    }

    /// Runs passes until no packet is waiting.
    #[inline(always)]
    fn finish(&mut self) {
        while let Some(packet) = self.waiting.first() {
            let waiting = self.waiting.len();
            if let Some(any) = AnyClass::of(self.cx, self.port, packet.head()) {
                with_lane!(&any, |class, L| self.pass::<_, L>(class));
            }
            if self.waiting.len() == waiting {
                let packet = self.waiting.remove(0);
                self.left |= bit(self.first, packet);
            }
        }
    }

    #[inline(never)]
    fn pass<A: Address, L: FirstLook>(&mut self, class: &PacketClass<'a, A>) {
        if L::LANE.is_none() && self.cx.tables.index.transit(class.network.id).has_plain_replies {
            let Scratch { steering, ids, notes, .. } = self.scratch;
            let mut rewriter = Rewriter::new(self.cx, steering, ids, notes, class, L::LANE);
            replies::forward(&mut rewriter, &mut self.waiting);
        }
        let mut staged = List::new();
        stage::<A, L, P>(self.cx, class, &mut self.waiting, &mut staged);

        let Scratch { steering, ids, notes, .. } = self.scratch;
        let mut rewriter = Rewriter::new(self.cx, steering, ids, notes, class, L::LANE);
        if rewriter.has_many_backends() {
            staged.iter().skip(BUCKETS_AHEAD).for_each(|(_, probe)| probe.prefetch());
            staged
                .iter()
                .filter_map(|(_, probe)| probe.backend())
                .for_each(|backend| rewriter.prefetch(backend));
        }
        let mut misses = List::new();
        let mut rest = staged.iter_mut();
        while let Some((staged, probe)) = rest.next() {
            rest.as_slice().get(BUCKETS_AHEAD - 1).inspect(|(_, probe)| probe.prefetch());
            if L::forward(&mut rewriter, staged, probe).is_none() {
                std::hint::cold_path();
                if misses.len() < FEW_MISSES {
                    probe.prefetch_overflow();
                }
                let staged = StagedPacket { packet: &mut *staged.packet, ..*staged };
                misses.push(Miss { staged, seems_new: L::seems_new(probe) });
            }
        }
        if !misses.is_empty() {
            self.left |= misses::forward::<A, L, P>(&mut rewriter, &mut misses, self.first);
        }
    }
}

/// The first stage. It takes this pass's packets out of the waiting ones.
#[inline(never)]
fn stage<'a, 'p, A: Address, L: FirstLook, P: Packet>(
    cx: &Context<'a>,
    class: &PacketClass<'a, A>,
    waiting: &mut List<&'p mut P>,
    staged: &mut List<(StagedPacket<'p, P>, L::Probe<'a, A>)>,
) {
    let listeners = class.listeners(cx);
    let mut rest = waiting.take().into_iter();
    while let Some(packet) = rest.next() {
        rest.as_slice().get(HEADERS_AHEAD - 1).inspect(|packet| packet.prefetch());
        if let Some((flow, length)) = class.template.parse(packet.head())
            && let listener = listeners.get(flow.destination, flow.ports)
            && listener.is_of(L::LANE)
        {
            let probe = L::probe(cx, class, listener, &flow);
            if staged.len() < BUCKETS_AHEAD {
                probe.prefetch();
            }
            staged.push((StagedPacket { packet, listener, length }, probe));
        } else {
            std::hint::cold_path();
            waiting.push(packet);
        }
    }
}
