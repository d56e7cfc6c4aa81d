//! What each lane does in the stages of a pass.

mod nat;
mod sctp;

pub use nat::{Nat, NatReply};
pub use sctp::{Sctp, SctpNat, SctpReply};

use super::List;
use super::send::{Sender, Staged};
use super::settle::{Outlook, Outlooks, Unsettled, choose_by_hash, push_in_place};
use super::shape::Shape;
use crate::Packet;
use crate::conntrack::Tagged;
use crate::snapshot::{Lane, Listener};
use crate::steer::{Context, flow};
use crate::table::{Meta, Probe, Table, Words};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

/// Where a packet's entry would be, if its lane has entries.
pub trait Prefetch {
    fn prefetch(&self) {}

    /// Starts loading what settling needs beyond the first bucket.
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

impl<A: Address> Outlook for flow::Opening<'_, A> {
    #[inline(always)]
    fn prefetch_far(&self) {
        self.place.probe().prefetch_overflow();
    }

    #[inline(always)]
    fn prefetch_near(&self) {
        self.place.probe().prefetch();
        self.prefetch_far();
    }
}

pub trait Handler<A: Address> {
    /// `None` takes the packets for which no service listens.
    const LANE: Option<Lane>;

    type Probe<'a>: Prefetch;
    type Outlook<'a>: Outlook;

    fn probe<'a>(
        cx: &Context<'a>,
        shape: &Shape<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a>;

    /// Forwards the packet if a look at one bucket is enough.
    fn forward(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()>;

    /// For [`Unsettled::seems_new`], in a lane that opens flows.
    fn seems_new(_: &Self::Probe<'_>) -> bool {
        false
    }

    /// Works out what it can for the packets that [`Self::forward`] left.
    fn anticipate<'a>(
        _: &mut Sender<'a, A>,
        _: &[Unsettled<impl Packet>],
        _: &mut Outlooks<Self::Outlook<'a>>,
    ) {
    }

    /// Forwards the packet as anticipated, and makes a new flow's entries, if nothing is in the way.
    fn conclude(
        _: &mut Sender<A>,
        _: &mut Staged<impl Packet>,
        _: &Self::Outlook<'_>,
    ) -> Option<()> {
        None
    }

    /// Steers and forwards the packet as the general path would.
    fn settle(_: &mut Sender<A>, _: &mut Staged<impl Packet>) -> Option<()> {
        None
    }
}

/// A lane whose entries are keyed by the client, and so can be looked up with vectors.
pub trait ByClient<A: Address>: Handler<A> {
    type Value: Words;

    fn table<'a>(cx: &Context<'a>) -> &'a Table<Tagged<A>, Self::Value>;

    /// Forwards a packet whose entry is fresh.
    fn send(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        backend: u32,
        value: Self::Value,
    ) -> Option<()>;
}

#[inline(always)]
fn forward_hit<A: Address, H: ByClient<A>>(
    sender: &mut Sender<A>,
    staged: &mut Staged<impl Packet>,
    (meta, value): (Meta, H::Value),
) -> Option<()> {
    H::send(sender, staged, sender.hit(staged, staged.listener, meta)?, value)
}

/// Tracked TCP and UDP without NAT.
pub struct Tracked<const TUNNEL: bool>;

impl<A: Address, const TUNNEL: bool> ByClient<A> for Tracked<TUNNEL> {
    type Value = ();

    fn table<'a>(cx: &Context<'a>) -> &'a Table<Tagged<A>, ()> {
        &cx.records.of().flows
    }

    #[inline(always)]
    fn send(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        backend: u32,
        (): (),
    ) -> Option<()> {
        if TUNNEL { sender.tunnelled(staged, backend) } else { sender.direct(staged, backend) }
    }
}

impl<A: Address, const TUNNEL: bool> Handler<A> for Tracked<TUNNEL> {
    const LANE: Option<Lane> = Some(if TUNNEL { Lane::Tunnel } else { Lane::Direct });

    type Probe<'a> = Probe<'a, Tagged<A>, ()>;
    type Outlook<'a> = flow::Opening<'a, A>;

    #[inline(always)]
    fn probe<'a>(
        cx: &Context<'a>,
        _: &Shape<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a> {
        flow::place(cx, listener.frontend(), flow).probe()
    }

    #[inline(always)]
    fn forward(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()> {
        forward_hit::<A, Self>(sender, staged, probe.peek()?)
    }

    #[inline(always)]
    fn seems_new(probe: &Self::Probe<'_>) -> bool {
        probe.is_absent()
    }

    #[inline(always)]
    fn anticipate<'a>(
        sender: &mut Sender<'a, A>,
        unsettled: &[Unsettled<impl Packet>],
        openings: &mut Outlooks<Self::Outlook<'a>>,
    ) {
        let mut backends = List::new();
        choose_by_hash(sender, unsettled, &mut backends);
        for (Unsettled { staged, .. }, &backend) in unsettled.iter().zip(&backends) {
            push_in_place(openings, || {
                let (backend, flow, signal) =
                    (backend?, sender.flow(staged), sender.signal(staged));
                let frontend = staged.listener.frontend();
                Some(flow::Opening::new(sender.cx, frontend, &flow, signal, backend))
            });
        }
    }

    #[inline(always)]
    fn conclude(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        opening: &Self::Outlook<'_>,
    ) -> Option<()> {
        Self::send(sender, staged, opening.open(sender.cx)?, ())
    }

    #[inline(always)]
    fn settle(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>) -> Option<()> {
        let (frontend, flow) = (sender.frontend(staged)?, sender.flow(staged));
        let header = sender.transport(staged);
        let backend =
            flow::track(sender.cx, &mut sender.steering.reconnects, frontend, &flow, header);
        Self::send(sender, staged, backend.ok()?, ())
    }
}

/// Services with `tracking: false`.
pub struct Stateless;

impl<A: Address> Handler<A> for Stateless {
    const LANE: Option<Lane> = Some(Lane::Stateless);

    type Probe<'a> = ();
    type Outlook<'a> = ();

    #[inline(always)]
    fn probe(_: &Context, _: &Shape<A>, _: Listener, _: &Flow<A>) {}

    #[inline(always)]
    fn forward(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>, (): &()) -> Option<()> {
        sender.untranslated(
            staged,
            sender.cx.choose(sender.frontend(staged)?, &sender.flow(staged)).ok()?,
        )
    }
}
