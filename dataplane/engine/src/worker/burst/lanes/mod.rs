//! What each lane does in the stages of a pass.
//!
//! The lookup of a client's packet is written once, for all lanes that are [`ByClient`]. Such a lane
//! only names its table, sends a hit, and says what becomes of a miss.

mod nat;
mod passing;
mod plain;
mod sctp;

pub use nat::{Nat, NatReply};
pub use passing::Passing;
pub use plain::{Plain, Stateless};
pub use sctp::{Sctp, SctpNat, SctpReply, plain_tag};

use super::List;
use super::class::PacketClass;
use super::crossing::{AnyArms, Arms};
use super::misses::Miss;
use super::rewrite::{Rewriter, StagedPacket};
use crate::Packet;
use crate::conntrack::Tagged;
use crate::snapshot::{Lane, Listener};
use crate::steer::Context;
use crate::table::{Meta, Probe, Table, Words};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

/// Where a packet's entries would be, if its lane has any.
pub trait Prefetch {
    /// Starts loading the first buckets.
    fn prefetch(&self) {}

    /// Starts loading the further ones.
    fn prefetch_overflow(&self) {}

    /// A guess at the backend, for prefetching.
    fn backend(&self) -> Option<u32> {
        None
    }
}

impl Prefetch for () {}

impl<K: Words, V: Words> Prefetch for Probe<'_, K, V> {
    #[inline(always)]
    fn prefetch(&self) {
        Probe::prefetch(self);
    }

    #[inline(always)]
    fn prefetch_overflow(&self) {
        Probe::prefetch_overflow(self);
    }

    #[inline(always)]
    fn backend(&self) -> Option<u32> {
        Some(self.likeliest().backend())
    }
}

/// A lane, and what it does with its misses.
pub trait LaneHandler {
    /// `None` takes the packets for which no service listens.
    const LANE: Option<Lane>;

    /// What is worked out for a miss before anything is written.
    type Prepared<'a, A: Address>: Prefetch;

    /// Adds an item for each miss, or none at all.
    fn prepare<'a, A: Address>(
        _: &mut Rewriter<'a, A>,
        _: &[Miss<impl Packet>],
        _: &mut List<Option<Self::Prepared<'a, A>>>,
    ) {
    }

    /// Forwards the packet as prepared, and makes a new flow's entries, if nothing is in the way.
    fn commit<A: Address>(
        _: &mut Rewriter<A>,
        _: &mut StagedPacket<impl Packet>,
        _: &Self::Prepared<'_, A>,
    ) -> Option<()> {
        None
    }

    /// Steers and forwards the packet as the general path would.
    fn steer<A: Address>(_: &mut Rewriter<A>, _: &mut StagedPacket<impl Packet>) -> Option<()> {
        None
    }
}

/// How a lane finds its hits.
pub trait FirstLook: LaneHandler {
    type Probe<'a, A: Address>: Prefetch;

    fn probe<'a, A: Address>(
        cx: &Context<'a>,
        class: &PacketClass<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a, A>;

    /// Forwards the packet if a look at one bucket is enough.
    fn forward<A: Address>(
        _: &mut Rewriter<A>,
        _: &mut StagedPacket<impl Packet>,
        _: &Self::Probe<'_, A>,
    ) -> Option<()> {
        None
    }

    /// For [`Miss::seems_new`].
    fn seems_new<A: Address>(_: &Self::Probe<'_, A>) -> bool {
        false
    }
}

/// A lane in which one entry, keyed by the client, decides. Vectors can look those up.
pub trait ByClient: LaneHandler {
    type Value<A: Address>: Words + 'static;

    fn table<'a, A: Address>(cx: &Context<'a>) -> &'a Table<Tagged<A>, Self::Value<A>>;

    /// Forwards a packet whose entry is fresh.
    fn send<A: Address, R: Arms>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        value: Self::Value<A>,
    ) -> Option<()>;

    /// Forwards a packet that has this entry, if that is fresh.
    #[inline(always)]
    fn send_if_fresh<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        (meta, value): (Meta, Self::Value<A>),
    ) -> Option<()> {
        Self::send::<A, AnyArms>(
            rewriter,
            staged,
            rewriter.hit(staged, staged.listener, meta)?,
            value,
        )
    }
}

impl<L: ByClient> FirstLook for L {
    type Probe<'a, A: Address> = Probe<'a, Tagged<A>, L::Value<A>>;

    #[inline(always)]
    fn probe<'a, A: Address>(
        cx: &Context<'a>,
        _: &PacketClass<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a, A> {
        L::table(cx).place_of(listener.frontend(), flow).probe()
    }

    #[inline(always)]
    fn forward<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        probe: &Self::Probe<'_, A>,
    ) -> Option<()> {
        L::send_if_fresh(rewriter, staged, probe.peek()?)
    }

    #[inline(always)]
    fn seems_new<A: Address>(probe: &Self::Probe<'_, A>) -> bool {
        probe.is_absent()
    }
}
