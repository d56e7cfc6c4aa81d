//! What each lane does in the stages of a pass.

use sidelane_api::config::Protocol;

use super::send::{Sender, Staged};
use super::shape::Shape;
use crate::Packet;
use crate::address::Address;
use crate::records::{Association, FullKey, Tagged};
use crate::snapshot::{Lane, Listener};
use crate::steer::nat::Outlook;
use crate::steer::sctp_nat::Legs;
use crate::steer::{self, Context, flow, nat};
use crate::table::{Meta, Probe, Table, Words};
use crate::wire::transport::Flow;
use crate::wire::{be32, sctp};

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

pub trait Handler<A: Address> {
    /// `None` takes the packets for which no service listens.
    const LANE: Option<Lane>;

    /// Whether [`Self::anticipate`] does anything.
    const ANTICIPATES: bool = false;

    type Probe<'a>: Prefetch;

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

    /// The backend that the packet gets if its flow is new, where the hash alone decides that.
    fn by_hash(_: &Sender<A>, _: &Staged<impl Packet>) -> Option<u32> {
        None
    }

    /// Returns, or starts loading, the other records that the packet will need.
    fn anticipate<'a>(
        _: &mut Sender<'a, A>,
        _: &Staged<impl Packet>,
        _: Option<u32>,
    ) -> Option<Outlook<'a, A>> {
        None
    }

    /// Makes a new flow's entries and forwards its packet, if nothing is in the way.
    fn open(_: &mut Sender<A>, _: &mut Staged<impl Packet>, _: &Outlook<A>) -> Option<()> {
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
    fn settle(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>) -> Option<()> {
        let backend = flow::track(
            sender.cx,
            sender.frontend(staged)?,
            &sender.flow(staged),
            sender.signal(staged),
        );
        Self::send(sender, staged, backend.ok()?, ())
    }
}

/// TCP and UDP from clients under NAT.
pub struct Nat;

impl<A: Address> ByClient<A> for Nat {
    type Value = Tagged<A>;

    fn table<'a>(cx: &Context<'a>) -> &'a Table<Tagged<A>, Tagged<A>> {
        &cx.records.of().nat
    }

    #[inline(always)]
    fn send(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        backend: u32,
        source: Tagged<A>,
    ) -> Option<()> {
        sender.translated(
            staged,
            backend,
            &source.flow_to(sender.address(backend)?, sender.protocol),
        )
    }
}

impl<A: Address> Handler<A> for Nat {
    const LANE: Option<Lane> = Some(Lane::Nat);
    const ANTICIPATES: bool = true;

    type Probe<'a> = Probe<'a, Tagged<A>, Tagged<A>>;

    #[inline(always)]
    fn probe<'a>(
        cx: &Context<'a>,
        _: &Shape<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a> {
        nat::place(cx, listener.frontend(), flow).probe()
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
    fn by_hash(sender: &Sender<A>, staged: &Staged<impl Packet>) -> Option<u32> {
        let frontend = sender.frontend(staged).filter(|frontend| !frontend.is_particular)?;
        sender.cx.choose(frontend, &sender.flow(staged)).ok()
    }

    #[inline(always)]
    fn anticipate<'a>(
        sender: &mut Sender<'a, A>,
        staged: &Staged<impl Packet>,
        by_hash: Option<u32>,
    ) -> Option<Outlook<'a, A>> {
        let frontend = sender.frontend(staged).filter(|_| sender.has_hops_left(staged))?;
        let flow = sender.flow(staged);
        nat::anticipate(sender.cx, sender.ports, frontend, &flow, by_hash)
    }

    #[inline(always)]
    fn open(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        outlook: &Outlook<A>,
    ) -> Option<()> {
        let (flow, signal) = (sender.flow(staged), sender.signal(staged));
        let backend = nat::open(sender.cx, sender.frontend(staged)?, &flow, signal, outlook)?;
        sender.translated(staged, backend, &outlook.translation)
    }

    #[inline(always)]
    fn settle(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>) -> Option<()> {
        let frontend = sender.frontend(staged).filter(|_| sender.has_hops_left(staged))?;
        let (flow, signal) = (sender.flow(staged), sender.signal(staged));
        let course = nat::from_client(sender.cx, sender.ports, frontend, &flow, signal).ok()?;
        sender.translated(staged, course.backend, &course.translation?)
    }
}

/// TCP and UDP from backends under NAT.
pub struct NatReply;

pub fn may_be_reply<A>(cx: &Context, shape: &Shape<A>) -> bool {
    shape.protocol != Protocol::Sctp && cx.tables.index.nat(shape.network.id).any
}

impl<A: Address> Handler<A> for NatReply {
    const LANE: Option<Lane> = None;

    type Probe<'a> = Probe<'a, FullKey<A>, Tagged<A>>;

    #[inline(always)]
    fn probe<'a>(
        cx: &Context<'a>,
        shape: &Shape<A>,
        _: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a> {
        nat::reply_place(cx, shape.network.id, &flow.reversed()).probe()
    }

    #[inline(always)]
    fn forward(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()> {
        let (meta, client) = probe.peek()?;
        let frontend = sender.cx.tables.index.frontend(meta.owner())?;
        let backend = sender.hit(staged, Listener::new(frontend, true), meta)?;
        sender.cx.tables.backends.place(backend)?;
        sender.reply(staged, &nat::reply_course(frontend, backend, client).translation?)
    }

    #[inline(always)]
    fn settle(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>) -> Option<()> {
        let (network, signal) = (sender.shape.network.id, sender.signal(staged));
        let course = nat::from_backend(sender.cx, network, &sender.flow(staged), Some(signal));
        sender.reply(staged, &course.ok()??.translation?)
    }
}

/// Tracked SCTP without NAT. It takes only hits: anything else may depend on a handshake earlier
/// in the burst, which is still waiting for the general path.
pub struct Sctp;

impl<A: Address> ByClient<A> for Sctp {
    type Value = Association;

    fn table<'a>(cx: &Context<'a>) -> &'a Table<Tagged<A>, Association> {
        &cx.records.of().paths
    }

    /// The packet must also carry data, and have the tag that its path expects.
    #[inline(always)]
    fn send(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        backend: u32,
        association: Association,
    ) -> Option<()> {
        let header = sender.transport(staged);
        let is_expected =
            sctp::is_ordinary(header) && association.server_tag == be32(header, sctp::TAG);
        sender.untranslated(staged, is_expected.then_some(backend)?)
    }
}

impl<A: Address> Handler<A> for Sctp {
    const LANE: Option<Lane> = Some(Lane::Sctp);

    type Probe<'a> = Probe<'a, Tagged<A>, Association>;

    #[inline(always)]
    fn probe<'a>(
        cx: &Context<'a>,
        _: &Shape<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a> {
        steer::sctp::place(cx, listener.frontend(), flow).probe()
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
    fn settle(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>) -> Option<()> {
        let entry = steer::sctp::place(sender.cx, staged.listener.frontend(), &sender.flow(staged))
            .find()?;
        forward_hit::<A, Self>(sender, staged, (entry.meta, entry.value))
    }
}

/// SCTP under NAT, for which the general path finds the records already loaded.
pub struct SctpNat;

impl SctpNat {
    fn legs<'a, A: Address>(
        sender: &Sender<'a, A>,
        staged: &Staged<impl Packet>,
        (meta, association): (Meta, Association),
    ) -> Option<Legs<'a>> {
        let client = Tagged::source_of(&sender.flow(staged)).into();
        Legs::new(sender.cx, sender.frontend(staged)?, meta.backend(), association.id, client).ok()
    }
}

impl<A: Address> Handler<A> for SctpNat {
    const LANE: Option<Lane> = Some(Lane::SctpNat);
    const ANTICIPATES: bool = true;

    type Probe<'a> = Probe<'a, Tagged<A>, Association>;

    #[inline(always)]
    fn probe<'a>(
        cx: &Context<'a>,
        shape: &Shape<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a> {
        Sctp::probe(cx, shape, listener, flow)
    }

    #[inline(always)]
    fn forward(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()> {
        Self::legs(sender, staged, probe.peek()?)?.prefetch();
        None
    }

    #[inline(always)]
    fn anticipate<'a>(
        sender: &mut Sender<'a, A>,
        staged: &Staged<impl Packet>,
        _: Option<u32>,
    ) -> Option<Outlook<'a, A>> {
        let path = steer::sctp::place(sender.cx, staged.listener.frontend(), &sender.flow(staged))
            .probe()
            .peek();
        path.and_then(|path| Self::legs(sender, staged, path)).inspect(Legs::prefetch_replies);
        None
    }
}

/// Services with `tracking: false`.
pub struct Stateless;

impl<A: Address> Handler<A> for Stateless {
    const LANE: Option<Lane> = Some(Lane::Stateless);

    type Probe<'a> = ();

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
