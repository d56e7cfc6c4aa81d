//! Forwards with vectors the hits that are like a burst's first packet.

use std::marker::PhantomData;

use arrayvec::ArrayVec;

use super::class::{AnyClass, PacketClass, with_lane};
use super::crossing::{Arms, Only};
use super::lanes::ByClient;
use super::rewrite::{Rewriter, StagedPacket};
use super::vectors::{Hits, LEAST_PACKETS, VectorResult, VectorSearch, Vectors};
use crate::Packet;
use crate::snapshot::Listener;
use crate::steer::Context;
use crate::table::Meta;
use crate::wire::address::Address;
use crate::worker::{BURST, Scratch};

/// A packet that is left for the passes.
pub struct Leftover {
    /// In the burst.
    pub index: usize,
    /// None unless the packet is of the first one's class.
    pub listener: Listener,
    pub length: usize,
    pub seems_new: bool,
}

pub type Leftovers = ArrayVec<Leftover, BURST>;

/// Returns the first packet's class, or `None` if it has left the whole burst alone.
#[inline(never)]
pub fn forward<'a, P: Packet>(
    cx: &'a Context<'a>,
    scratch: &mut Scratch,
    port: usize,
    packets: &mut [P],
    leftovers: &mut Leftovers,
) -> Option<AnyClass<'a>> {
    let vectors = scratch.vectors.filter(|_| packets.len() >= LEAST_PACKETS)?;
    let first = AnyClass::of(cx, port, packets[0].head())?;
    with_lane!(
        &first,
        |class, L| match class.has_two_arms {
            false =>
                search::<_, L, Only<false>, P>(cx, scratch, vectors, class, packets, leftovers),
            true => search::<_, L, Only<true>, P>(cx, scratch, vectors, class, packets, leftovers),
        },
        return None
    );
    Some(first)
}

#[inline(never)]
fn search<A: Address, L: ByClient, R: Arms, P: Packet>(
    cx: &Context,
    scratch: &mut Scratch,
    vectors: Vectors,
    class: &PacketClass<A>,
    packets: &mut [P],
    leftovers: &mut Leftovers,
) {
    let Scratch { steering, ids, notes, columns, .. } = scratch;
    let (template, listeners) = (&class.template, class.listeners(cx));
    let lane = L::LANE.expect("clients' packets have a lane");
    let rewriter = Rewriter::new(cx, steering, ids, notes, class, L::LANE);
    let search =
        VectorSearch { template, lane, listeners, table: L::table(cx), second: rewriter.second };
    search.run(
        vectors,
        packets,
        columns,
        &mut InLane::<A, L, R> { rewriter, leftovers, lane: PhantomData },
    );
}

struct InLane<'a, A, L, R> {
    rewriter: Rewriter<'a, A>,
    leftovers: &'a mut Leftovers,
    lane: PhantomData<(L, R)>,
}

impl<A: Address, L: ByClient, R: Arms, P: Packet> Hits<P, L::Value<A>> for InLane<'_, A, L, R> {
    #[inline(always)]
    fn has_many_backends(&self) -> bool {
        self.rewriter.has_many_backends()
    }

    #[inline(always)]
    fn prefetch(&self, backend: u32) {
        self.rewriter.prefetch(backend);
    }

    #[inline(always)]
    fn send(&mut self, packet: &mut P, result: VectorResult<L::Value<A>>) -> bool {
        let VectorResult { backend, listener, length, value } = result;
        let mut staged = StagedPacket { packet, listener, length };
        backend != 0
            && self.rewriter.is_ordinary(&staged)
            && L::send::<A, R>(&mut self.rewriter, &mut staged, backend, value).is_some()
    }

    #[inline(always)]
    fn miss(
        &mut self,
        index: usize,
        VectorResult { listener, length, .. }: VectorResult<()>,
        meta: Meta,
    ) {
        // A hit of a service with other arms is no miss, and takes a pass.
        let listener = if listener.has_two_arms() == R::TWO { listener } else { Listener::NONE };
        self.leftovers.push(Leftover { index, listener, length, seems_new: !meta.is_entry() });
    }
}
