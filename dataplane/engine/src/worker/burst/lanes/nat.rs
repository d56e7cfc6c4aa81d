//! The lanes of TCP and UDP under NAT.

use super::super::List;
use super::super::settle::{self, Outlooks, Unsettled, choose_by_hash, push_in_place};
use super::{ByClient, Handler, Sender, Shape, Staged, forward_hit};
use crate::Packet;
use crate::conntrack::{FullKey, Tagged};
use crate::snapshot::{Frontend, Lane, Listener};
use crate::steer::Context;
use crate::steer::nat::{self, NatChoice, Opening, ServicePort};
use crate::table::{Probe, State, Table};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

/// TCP and UDP from clients under NAT.
pub struct Nat;

impl Nat {
    /// False for a packet that missed and that the general path must refuse or hold.
    #[inline(always)]
    fn is_ours<A: Address>(
        sender: &Sender<A>,
        staged: &Staged<impl Packet>,
        frontend: &Frontend,
    ) -> bool {
        let (flow, signal) = (sender.flow(staged), || sender.signal(staged));
        sender.has_hops_left(staged) && !nat::may_be_a_peers(sender.cx, frontend, &flow, signal)
    }
}

impl<A: Address> settle::Outlook for Opening<'_, A> {
    #[inline(always)]
    fn prefetch_far(&self) {
        self.reply.probe().prefetch_overflow();
        self.own.probe().prefetch_overflow();
    }

    #[inline(always)]
    fn prefetch_near(&self) {
        self.reply.probe().prefetch();
        self.own.probe().prefetch();
        self.prefetch_far();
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

    type Probe<'a> = Probe<'a, Tagged<A>, Tagged<A>>;
    type Outlook<'a> = Opening<'a, A>;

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
    fn seems_new(probe: &Self::Probe<'_>) -> bool {
        probe.is_absent()
    }

    #[inline(always)]
    fn anticipate<'a>(
        sender: &mut Sender<'a, A>,
        unsettled: &[Unsettled<impl Packet>],
        outlooks: &mut Outlooks<Opening<'a, A>>,
    ) {
        let (mut backends, mut intents, mut service_port) = (List::new(), List::new(), None);
        choose_by_hash(sender, unsettled, &mut backends);
        for (Unsettled { staged, .. }, &by_hash) in unsettled.iter().zip(&backends) {
            push_in_place(&mut intents, || {
                let (flow, signal) = (sender.flow(staged), sender.signal(staged));
                let is_its = |it: &ServicePort<A>| it.is_of(staged.listener.frontend(), &flow);
                if !service_port.as_ref().is_some_and(is_its) {
                    service_port =
                        Some(ServicePort::new(sender.cx, sender.frontend(staged)?, &flow));
                }
                let service_port = service_port.as_ref()?;
                if !Self::is_ours(sender, staged, service_port.frontend) {
                    return None;
                }
                NatChoice::new(
                    sender.cx,
                    &mut sender.steering.ports,
                    service_port,
                    &flow,
                    signal,
                    by_hash,
                )
            });
        }
        for intent in &intents {
            push_in_place(outlooks, || Some(Opening::new(sender.cx, intent.as_ref()?)));
        }
        // Page walks overlap only in a loop that does nothing else.
        outlooks.iter().flatten().for_each(|outlook| outlook.reply.probe().prefetch());
    }

    #[inline(always)]
    fn conclude(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        outlook: &Opening<A>,
    ) -> Option<()> {
        let (backend, source) = outlook.open(sender.cx)?;
        Self::send(sender, staged, backend, source)
    }

    #[inline(always)]
    fn settle(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>) -> Option<()> {
        let frontend = sender.frontend(staged).filter(|it| Self::is_ours(sender, staged, it))?;
        let (flow, signal) = (sender.flow(staged), sender.signal(staged));
        let plan = nat::from_client(sender.cx, &mut sender.steering.ports, frontend, &flow, signal)
            .ok()?;
        sender.translated(staged, plan.backend, &plan.translation()?)
    }
}

/// TCP and UDP from backends under NAT.
pub struct NatReply;

impl<A: Address> Handler<A> for NatReply {
    const LANE: Option<Lane> = None;

    type Probe<'a> = Probe<'a, FullKey<A>, Tagged<A>>;
    type Outlook<'a> = ();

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
        // An answer is what confirms an adopted connection.
        let (meta, client) = probe.peek().filter(|(meta, _)| meta.state() == State::Confirmed)?;
        let frontend = sender.cx.tables.index.frontend(meta.owner())?;
        let backend = sender.hit(staged, Listener::new(frontend), meta)?;
        sender.cx.tables.backends.position(backend)?;
        sender.reply(staged, &nat::reply_plan(frontend, backend, client).translation()?)
    }

    #[inline(always)]
    fn settle(sender: &mut Sender<A>, staged: &mut Staged<impl Packet>) -> Option<()> {
        let (network, signal) = (sender.shape.network.id, sender.signal(staged));
        let plan = nat::from_backend(sender.cx, network, &sender.flow(staged), Some(signal));
        sender.reply(staged, &plan.ok()??.translation()?)
    }
}
