//! The lanes of TCP and UDP under NAT.

use super::{ByClient, Handler, Sender, Shape, Staged, forward_hit};
use crate::Packet;
use crate::address::Address;
use crate::records::{FullKey, Tagged};
use crate::snapshot::{Frontend, Lane, Listener};
use crate::steer::Context;
use crate::steer::nat::{self, Outlook};
use crate::table::{Probe, Table};
use crate::wire::transport::Flow;

/// TCP and UDP from clients under NAT.
pub struct Nat;

impl Nat {
    /// The frontend of a packet that missed, unless the general path must refuse or hold it.
    #[inline(always)]
    fn frontend<'a, A: Address>(
        sender: &Sender<'a, A>,
        staged: &Staged<impl Packet>,
    ) -> Option<&'a Frontend> {
        let (frontend, flow) = (sender.frontend(staged)?, sender.flow(staged));
        let may_wait = nat::may_be_a_peers(sender.cx, frontend, &flow, || sender.signal(staged));
        (sender.has_hops_left(staged) && !may_wait).then_some(frontend)
    }
}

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
        let frontend = Self::frontend(sender, staged)?;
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
        let frontend = Self::frontend(sender, staged)?;
        let (flow, signal) = (sender.flow(staged), sender.signal(staged));
        let course = nat::from_client(sender.cx, sender.ports, frontend, &flow, signal).ok()?;
        sender.translated(staged, course.backend, &course.translation?)
    }
}

/// TCP and UDP from backends under NAT.
pub struct NatReply;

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
