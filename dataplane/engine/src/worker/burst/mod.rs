//! The burst path: packets without options, extension headers or fragments, whose next hop is known.
//!
//! The packets of a burst that are alike (in network, family, protocol and lane) go through a pass
//! of their own, whose loops then have nothing to decide. A pass works in stages, so that the cache
//! misses overlap: parse, hash and prefetch the buckets; forward the hits; settle the flows that
//! need more than a look at one bucket. A packet that no pass can finish is left as it came, for
//! the general path.
//!
//! Where the processor has vectors, the hits that are like a burst's first packet are forwarded
//! before any pass.

mod express;
mod kind;
mod lanes;
mod send;
mod settle;
mod shape;
mod vectors;

use arrayvec::ArrayVec;
use express::{Miss, Misses};
use kind::{Kind, by_client};
use lanes::{Handler, Prefetch};
use send::{Sender, Staged};
use settle::{Unsettled, settle};
use shape::Shape;
use sidelane_api::config::Protocol;
pub use vectors::{Findings, Vectors};

use super::{BURST, Scratch};
use crate::Packet;
use crate::snapshot::{Lane, Listener};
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
pub struct Left([u128; BURST / BATCH]);

impl Left {
    pub fn contains(&self, index: usize) -> bool {
        self.0.get(index / BATCH).is_none_or(|batch| batch >> (index % BATCH) & 1 == 1)
    }

    #[inline(always)]
    pub fn count(&self, packets: usize) -> usize {
        let within: u32 = self.0.iter().map(|batch| batch.count_ones()).sum();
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
) -> Left {
    let mut left = Left([0; _]);
    let count = packets.len().min(BURST);
    let packets = &mut packets[..count];
    packets.iter().take(HEADERS_AHEAD).for_each(Packet::prefetch);
    let mut misses = Misses::new();
    let express = express::forward(cx, scratch, port, packets, &mut misses);
    if express.is_some() && misses.is_empty() {
        return left;
    }
    let mut misses = &misses[..];
    for (number, (packets, left)) in packets.chunks_mut(BATCH).zip(&mut left.0).enumerate() {
        let first = packets.as_ptr().addr();
        let mut batch = Batch { cx, scratch, port, first, waiting: List::new(), left: 0 };
        if let Some(kind) = &express {
            let own;
            (own, misses) =
                misses.split_at(misses.partition_point(|miss| miss.index / BATCH == number));
            batch.take_misses(kind, packets, own);
        } else {
            packets.iter().take(HEADERS_AHEAD).for_each(Packet::prefetch);
            batch.waiting.extend(packets);
        }
        batch.finish();
        *left = batch.left;
    }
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
    fn take_misses(&mut self, kind: &Kind<'a>, packets: &'p mut [P], misses: &[Miss]) {
        let (mut unsettled, mut packets, mut next) = (List::new(), packets.iter_mut(), 0);
        for &Miss { index, listener, length, seems_new } in misses {
            let packet = packets.nth(index % BATCH - next).expect("misses come in their order");
            next = index % BATCH + 1;
            // Behind a waiting packet it waits too, since they may be of one flow.
            if listener != Listener::NONE && self.waiting.is_empty() {
                unsettled
                    .push(Unsettled { staged: Staged { packet, listener, length }, seems_new });
            } else {
                self.waiting.push(packet);
            }
        }
        by_client!(kind, |shape, H| self.resume::<_, H>(shape, &mut unsettled));
    }

    #[inline(never)]
    fn resume<A: Address, H: Handler<A>>(
        &mut self,
        shape: &Shape<'a, A>,
        unsettled: &mut [Unsettled<'p, P>],
    ) {
        if !unsettled.is_empty() {
            let Scratch { steering, ids, .. } = self.scratch;
            let mut sender = Sender::new(self.cx, steering, ids, shape, H::LANE);
            self.left |= settle::<A, H, P>(&mut sender, unsettled, self.first);
        }
        if !self.waiting.is_empty() {
            self.pass::<A, H>(shape);
        }
    }

    /// Runs passes until no packet is waiting.
    #[inline(always)]
    fn finish(&mut self) {
        while let Some(packet) = self.waiting.first() {
            let waiting = self.waiting.len();
            match Kind::of(self.cx, self.port, packet.head()) {
                Some(Kind::V4(shape, lane)) => self.pass_in(lane, &shape),
                Some(Kind::V6(shape, lane)) => self.pass_in(lane, &shape),
                None => {}
            }
            if self.waiting.len() == waiting {
                let packet = self.waiting.remove(0);
                self.left |= bit(self.first, packet);
            }
        }
    }

    #[inline(always)]
    fn pass_in<A: Address>(&mut self, lane: Option<Lane>, shape: &Shape<'a, A>) {
        match lane {
            Some(Lane::Direct) => self.pass::<A, lanes::Tracked<false>>(shape),
            Some(Lane::Tunnel) => self.pass::<A, lanes::Tracked<true>>(shape),
            Some(Lane::Nat) => self.pass::<A, lanes::Nat>(shape),
            Some(Lane::Sctp) => self.pass::<A, lanes::Sctp>(shape),
            Some(Lane::SctpNat) => self.pass::<A, lanes::SctpNat>(shape),
            Some(Lane::Stateless) => self.pass::<A, lanes::Stateless>(shape),
            None if shape.protocol == Protocol::Sctp => self.pass::<A, lanes::SctpReply>(shape),
            None => self.pass::<A, lanes::NatReply>(shape),
        }
    }

    #[inline(never)]
    fn pass<A: Address, H: Handler<A>>(&mut self, shape: &Shape<'a, A>) {
        let mut staged = List::new();
        stage::<A, H, P>(self.cx, shape, &mut self.waiting, &mut staged);

        let Scratch { steering, ids, .. } = self.scratch;
        let mut sender = Sender::new(self.cx, steering, ids, shape, H::LANE);
        if sender.has_many_backends() {
            staged.iter().skip(BUCKETS_AHEAD).for_each(|(_, probe)| probe.prefetch());
            staged
                .iter()
                .filter_map(|(_, probe)| probe.backend())
                .for_each(|backend| sender.prefetch(backend));
        }
        let mut unsettled = List::new();
        let mut rest = staged.iter_mut();
        while let Some((staged, probe)) = rest.next() {
            rest.as_slice().get(BUCKETS_AHEAD - 1).inspect(|(_, probe)| probe.prefetch());
            if H::forward(&mut sender, staged, probe).is_none() {
                std::hint::cold_path();
                if unsettled.len() < FEW_MISSES {
                    probe.prefetch_overflow();
                }
                let staged = Staged { packet: &mut *staged.packet, ..*staged };
                unsettled.push(Unsettled { staged, seems_new: H::seems_new(probe) });
            }
        }
        if !unsettled.is_empty() {
            self.left |= settle::<A, H, P>(&mut sender, &mut unsettled, self.first);
        }
    }
}

/// The first stage. It takes this pass's packets out of the waiting ones.
#[inline(never)]
fn stage<'a, 'p, A: Address, H: Handler<A>, P: Packet>(
    cx: &Context<'a>,
    shape: &Shape<A>,
    waiting: &mut List<&'p mut P>,
    staged: &mut List<(Staged<'p, P>, H::Probe<'a>)>,
) {
    let listeners = cx.tables.index.listeners().of(shape.network.id, shape.protocol);
    let mut rest = waiting.take().into_iter();
    while let Some(packet) = rest.next() {
        rest.as_slice().get(HEADERS_AHEAD - 1).inspect(|packet| packet.prefetch());
        if let Some((flow, length)) = shape.parse(packet.head())
            && let listener = listeners.get(flow.destination, flow.ports)
            && listener.is_of(H::LANE)
        {
            let probe = H::probe(cx, shape, listener, &flow);
            if staged.len() < BUCKETS_AHEAD {
                probe.prefetch();
            }
            staged.push((Staged { packet, listener, length }, probe));
        } else {
            std::hint::cold_path();
            waiting.push(packet);
        }
    }
}
