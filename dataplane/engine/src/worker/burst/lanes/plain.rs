//! The lanes of TCP and UDP without NAT, and that of services with `tracking: false`.

use super::super::misses::{choose_by_hash, push_in_place};
use super::{
    AnyArms, Arms, ByClient, FirstLook, LaneHandler, List, Miss, PacketClass, Prefetch, Rewriter,
    StagedPacket,
};
use crate::Packet;
use crate::conntrack::Tagged;
use crate::snapshot::{Lane, Listener};
use crate::steer::flow::{self, Opening};
use crate::steer::{self, Context};
use crate::table::Table;
use crate::wire::address::Address;
use crate::wire::transport::Flow;

pub struct Plain<const TUNNEL: bool>;

impl<const TUNNEL: bool> ByClient for Plain<TUNNEL> {
    type Value<A: Address> = ();

    fn table<'a, A: Address>(cx: &Context<'a>) -> &'a Table<Tagged<A>, ()> {
        &cx.records.of().flows
    }

    #[inline(always)]
    fn send<A: Address, R: Arms>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        (): (),
    ) -> Option<()> {
        if TUNNEL {
            rewriter.tunnelled::<R>(staged, backend)
        } else {
            rewriter.direct::<R>(staged, backend)
        }
    }
}

impl<A: Address> Prefetch for Opening<'_, A> {
    #[inline(always)]
    fn prefetch(&self) {
        self.place.probe().prefetch();
    }

    #[inline(always)]
    fn prefetch_overflow(&self) {
        self.place.probe().prefetch_overflow();
    }
}

impl<const TUNNEL: bool> LaneHandler for Plain<TUNNEL> {
    const LANE: Option<Lane> = Some(if TUNNEL { Lane::Tunnel } else { Lane::Direct });

    type Prepared<'a, A: Address> = Opening<'a, A>;

    #[inline(always)]
    fn prepare<'a, A: Address>(
        rewriter: &mut Rewriter<'a, A>,
        misses: &[Miss<impl Packet>],
        openings: &mut List<Option<Opening<'a, A>>>,
    ) {
        let mut backends = List::new();
        choose_by_hash(rewriter, misses, &mut backends);
        for (Miss { staged, .. }, &backend) in misses.iter().zip(&backends) {
            push_in_place(openings, || {
                let (backend, flow, signal) =
                    (backend?, rewriter.flow(staged), rewriter.signal(staged));
                Some(Opening::new(rewriter.cx, staged.listener.frontend(), &flow, signal, backend))
            });
        }
    }

    #[inline(always)]
    fn commit<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        opening: &Opening<A>,
    ) -> Option<()> {
        Self::send::<A, AnyArms>(rewriter, staged, opening.open(rewriter.cx)?, ())
            .or_else(|| rewriter.leave_steered(staged))
    }

    #[inline(always)]
    fn steer<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
    ) -> Option<()> {
        let (frontend, flow) = (rewriter.frontend(staged)?, rewriter.flow(staged));
        let (cx, header) = (rewriter.cx, rewriter.transport(staged));
        let backend = flow::track(cx, &mut rewriter.steering.reconnects, frontend, &flow, header);
        Self::send::<A, AnyArms>(rewriter, staged, backend.ok()?, ())
            .or_else(|| rewriter.leave_steered(staged))
    }
}

pub struct Stateless;

impl LaneHandler for Stateless {
    const LANE: Option<Lane> = Some(Lane::Stateless);

    type Prepared<'a, A: Address> = ();
}

impl FirstLook for Stateless {
    type Probe<'a, A: Address> = ();

    #[inline(always)]
    fn probe<A: Address>(_: &Context, _: &PacketClass<A>, _: Listener, _: &Flow<A>) {}

    #[inline(always)]
    fn forward<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        (): &(),
    ) -> Option<()> {
        let backend =
            steer::stateless(rewriter.cx, rewriter.frontend(staged)?, &rewriter.flow(staged));
        rewriter.untranslated::<AnyArms>(staged, backend.ok()?)
    }
}
