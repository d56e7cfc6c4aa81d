//! The lanes of TCP and UDP under NAT.

use super::super::misses::{choose_by_hash, push_in_place};
use super::passing::pass_on;
use super::{
    AnyArms, Arms, ByClient, FirstLook, LaneHandler, List, Miss, PacketClass, Prefetch, Rewriter,
    StagedPacket,
};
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
        rewriter: &Rewriter<A>,
        staged: &StagedPacket<impl Packet>,
        frontend: &Frontend,
    ) -> bool {
        let (flow, signal) = (rewriter.flow(staged), || rewriter.signal(staged));
        rewriter.has_hops_left(staged) && !nat::may_be_a_peers(rewriter.cx, frontend, &flow, signal)
    }
}

impl<A: Address> Prefetch for Opening<'_, A> {
    #[inline(always)]
    fn prefetch(&self) {
        self.reply.probe().prefetch();
        self.own.probe().prefetch();
    }

    #[inline(always)]
    fn prefetch_overflow(&self) {
        self.reply.probe().prefetch_overflow();
        self.own.probe().prefetch_overflow();
    }
}

impl ByClient for Nat {
    type Value<A: Address> = Tagged<A>;

    fn table<'a, A: Address>(cx: &Context<'a>) -> &'a Table<Tagged<A>, Tagged<A>> {
        &cx.records.of().nat
    }

    #[inline(always)]
    fn send<A: Address, R: Arms>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        source: Tagged<A>,
    ) -> Option<()> {
        rewriter.translated::<R>(
            staged,
            backend,
            &source.flow_to(rewriter.address(backend)?, rewriter.protocol),
        )
    }
}

impl LaneHandler for Nat {
    const LANE: Option<Lane> = Some(Lane::Nat);

    type Prepared<'a, A: Address> = Opening<'a, A>;

    #[inline(always)]
    fn prepare<'a, A: Address>(
        rewriter: &mut Rewriter<'a, A>,
        misses: &[Miss<impl Packet>],
        openings: &mut List<Option<Opening<'a, A>>>,
    ) {
        let (mut backends, mut choices, mut service_port) = (List::new(), List::new(), None);
        choose_by_hash(rewriter, misses, &mut backends);
        for (Miss { staged, .. }, &by_hash) in misses.iter().zip(&backends) {
            push_in_place(&mut choices, || {
                let (flow, signal) = (rewriter.flow(staged), rewriter.signal(staged));
                let is_its = |it: &ServicePort<A>| it.is_of(staged.listener.frontend(), &flow);
                if !service_port.as_ref().is_some_and(is_its) {
                    service_port =
                        Some(ServicePort::new(rewriter.cx, rewriter.frontend(staged)?, &flow));
                }
                let service_port = service_port.as_ref()?;
                if !Self::is_ours(rewriter, staged, service_port.frontend) {
                    return None;
                }
                NatChoice::new(
                    rewriter.cx,
                    &mut rewriter.steering.ports,
                    service_port,
                    &flow,
                    signal,
                    by_hash,
                )
            });
        }
        for choice in &choices {
            push_in_place(openings, || Some(Opening::new(rewriter.cx, choice.as_ref()?)));
        }
        // Page walks overlap only in a loop that does nothing else.
        openings.iter().flatten().for_each(|opening| opening.reply.probe().prefetch());
    }

    #[inline(always)]
    fn commit<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        opening: &Opening<A>,
    ) -> Option<()> {
        let (backend, source) = opening.open(rewriter.cx)?;
        Self::send::<A, AnyArms>(rewriter, staged, backend, source)
            .or_else(|| rewriter.leave_steered(staged))
    }

    #[inline(always)]
    fn steer<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
    ) -> Option<()> {
        let frontend =
            rewriter.frontend(staged).filter(|it| Self::is_ours(rewriter, staged, it))?;
        let (flow, signal) = (rewriter.flow(staged), rewriter.signal(staged));
        let plan =
            nat::from_client(rewriter.cx, &mut rewriter.steering.ports, frontend, &flow, signal)
                .ok()?;
        let sent = rewriter.translated::<AnyArms>(staged, plan.backend, &plan.translation()?);
        sent.or_else(|| rewriter.leave_steered(staged))
    }
}

/// TCP and UDP from backends under NAT.
pub struct NatReply;

impl LaneHandler for NatReply {
    const LANE: Option<Lane> = None;

    type Prepared<'a, A: Address> = ();

    #[inline(always)]
    fn steer<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
    ) -> Option<()> {
        pass_on(rewriter, staged)
    }
}

impl FirstLook for NatReply {
    type Probe<'a, A: Address> = Probe<'a, FullKey<A>, Tagged<A>>;

    #[inline(always)]
    fn probe<'a, A: Address>(
        cx: &Context<'a>,
        class: &PacketClass<A>,
        _: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a, A> {
        nat::reply_place(cx, class.network.id, &flow.reversed()).probe()
    }

    #[inline(always)]
    fn forward<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        probe: &Self::Probe<'_, A>,
    ) -> Option<()> {
        // An answer is what confirms an adopted connection.
        let (meta, client) = probe.peek().filter(|(meta, _)| meta.state() == State::Confirmed)?;
        let frontend = rewriter.cx.tables.index.frontend(meta.owner())?;
        let backend = rewriter.hit(staged, Listener::new(frontend), meta)?;
        rewriter.cx.tables.backends.position(backend)?;
        let to = nat::reply_plan(frontend, backend, client).translation()?;
        rewriter.reply(staged, frontend.network, &to)
    }
}
