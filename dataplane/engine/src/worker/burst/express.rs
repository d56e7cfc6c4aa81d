//! Forwards with vectors the hits that are like a burst's first packet.

use std::marker::PhantomData;

use arrayvec::ArrayVec;

use super::kind::{Kind, by_client};
use super::lanes::{self, ByClient};
use super::send::{Sender, Staged};
use super::shape::Shape;
use super::vectors::{Finding, Hits, LEAST_PACKETS, Search, Vectors};
use crate::Packet;
use crate::snapshot::{Lane, Listener};
use crate::steer::Context;
use crate::table::Meta;
use crate::wire::address::Address;
use crate::worker::{BURST, Scratch};

/// A packet that is left for the passes.
pub struct Miss {
    /// In the burst.
    pub index: usize,
    /// None unless the packet is of the first one's kind.
    pub listener: Listener,
    pub length: usize,
    pub seems_new: bool,
}

pub type Misses = ArrayVec<Miss, BURST>;

/// Returns the first packet's kind, or `None` if it has left the whole burst alone.
#[inline(never)]
pub fn forward<'a, P: Packet>(
    cx: &'a Context<'a>,
    scratch: &mut Scratch,
    port: usize,
    packets: &mut [P],
    misses: &mut Misses,
) -> Option<Kind<'a>> {
    let vectors = scratch.vectors.filter(|_| packets.len() >= LEAST_PACKETS)?;
    let kind = Kind::of(cx, port, packets[0].head())?;
    by_client!(&kind, |shape, H| search::<_, H, P>(cx, scratch, vectors, shape, packets, misses))
        .then_some(kind)
}

#[inline(never)]
fn search<A: Address, H: ByClient<A>, P: Packet>(
    cx: &Context,
    scratch: &mut Scratch,
    vectors: Vectors,
    shape: &Shape<A>,
    packets: &mut [P],
    misses: &mut Misses,
) {
    let Scratch { steering, ids, findings, .. } = scratch;
    let listeners = cx.tables.index.listeners().of(shape.network.id, shape.protocol);
    let lane = H::LANE.expect("clients' packets have a lane");
    let sender = Sender::new(cx, steering, ids, shape, H::LANE);
    let search = Search { shape, lane, listeners, table: H::table(cx), second: sender.second };
    search.run(
        vectors,
        packets,
        findings,
        &mut InLane::<A, H> { sender, misses, handler: PhantomData },
    );
}

struct InLane<'a, A, H> {
    sender: Sender<'a, A>,
    misses: &'a mut Misses,
    handler: PhantomData<H>,
}

impl<A: Address, H: ByClient<A>, P: Packet> Hits<P, H::Value> for InLane<'_, A, H> {
    #[inline(always)]
    fn has_many_backends(&self) -> bool {
        self.sender.has_many_backends()
    }

    #[inline(always)]
    fn prefetch(&self, backend: u32) {
        self.sender.prefetch(backend);
    }

    #[inline(always)]
    fn send(&mut self, packet: &mut P, finding: Finding<H::Value>) -> bool {
        let Finding { backend, listener, length, value } = finding;
        let mut staged = Staged { packet, listener, length };
        backend != 0
            && self.sender.is_ordinary(&staged)
            && H::send(&mut self.sender, &mut staged, backend, value).is_some()
    }

    #[inline(always)]
    fn miss(&mut self, index: usize, Finding { listener, length, .. }: Finding<()>, meta: Meta) {
        self.misses.push(Miss { index, listener, length, seems_new: !meta.is_entry() });
    }
}
