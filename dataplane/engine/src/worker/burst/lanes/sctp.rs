//! The lanes of tracked SCTP. They take only hits: anything else may depend on a handshake earlier
//! in the burst, which is still waiting for the general path.

use super::super::misses::{FAR, push_in_place};
use super::passing::pass_on;
use super::{
    AnyArms, Arms, ByClient, FirstLook, LaneHandler, List, Miss, PacketClass, Prefetch, Rewriter,
    StagedPacket,
};
use crate::Packet;
use crate::conntrack::{AnyTagged, Association, Tagged};
use crate::snapshot::{Lane, Listener};
use crate::steer::Context;
use crate::steer::sctp_nat::{self, Legs};
use crate::table::{Meta, Place, Probe, Table};
use crate::wire::address::Address;
use crate::wire::be32;
use crate::wire::ip::Layout;
use crate::wire::sctp::{self, Chunk, Summary};
use crate::wire::transport::Flow;

/// Tracked SCTP without NAT.
pub struct Sctp;

impl ByClient for Sctp {
    type Value<A: Address> = Association;

    fn table<'a, A: Address>(cx: &Context<'a>) -> &'a Table<Tagged<A>, Association> {
        &cx.records.of().paths
    }

    /// The packet must also carry data, and have the tag that its path expects.
    #[inline(always)]
    fn send<A: Address, R: Arms>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        association: Association,
    ) -> Option<()> {
        let header = rewriter.transport(staged);
        let is_expected = sctp::is_ordinary(header, staged.length - Layout::<A>::LEN)
            && association.server_tag == be32(header, sctp::TAG);
        rewriter.untranslated::<R>(staged, is_expected.then_some(backend)?)
    }
}

impl LaneHandler for Sctp {
    const LANE: Option<Lane> = Some(Lane::Sctp);

    type Prepared<'a, A: Address> = ();

    #[inline(always)]
    fn steer<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
    ) -> Option<()> {
        let entry = path_of(rewriter, staged).find()?;
        Self::send_if_fresh(rewriter, staged, (entry.meta, entry.value))
    }
}

/// SCTP from clients under NAT. Each of a packet's three records is the key to the next, so a whole
/// batch loads one before any looks at it. Of two paths that are active in one burst, replies may
/// take either.
pub struct SctpNat;

/// A backend, and the flow that it sees.
pub struct Translation<A>(u32, Flow<A>);

impl<A> Prefetch for Translation<A> {}

impl SctpNat {
    /// The association of a packet that changes nothing about its path, and the path's meta word.
    #[inline(always)]
    fn legs<'a, A: Address>(
        rewriter: &Rewriter<'a, A>,
        staged: &StagedPacket<impl Packet>,
    ) -> Option<(Legs<'a>, Meta)> {
        let path = path_of(rewriter, staged).find()?;
        let backend = rewriter.hit(staged, staged.listener, path.meta)?;
        plain_tag(rewriter, staged).filter(|&tag| tag == path.value.server_tag)?;
        let flow = rewriter.flow(staged);
        let legs =
            Legs::new(rewriter.cx, rewriter.frontend(staged)?, backend, path.value.id, &flow);
        Some((legs.ok()?, path.meta))
    }
}

impl LaneHandler for SctpNat {
    const LANE: Option<Lane> = Some(Lane::SctpNat);

    type Prepared<'a, A: Address> = Translation<A>;

    #[inline(always)]
    fn prepare<'a, A: Address>(
        rewriter: &mut Rewriter<'a, A>,
        misses: &[Miss<impl Packet>],
        translations: &mut List<Option<Translation<A>>>,
    ) {
        let (mut paths, mut replies) = (List::new(), List::new());
        for Miss { staged, .. } in misses {
            push_in_place(&mut paths, || {
                let (legs, path) = Self::legs(rewriter, staged)?;
                Some((legs.own_place(), legs, path))
            });
        }
        paths.iter().flatten().for_each(|(own, ..)| own.probe().prefetch_start());
        for (index, each) in paths.iter().enumerate() {
            if let Some(Some((own, ..))) = paths.get(index + FAR) {
                own.probe().prefetch();
            }
            push_in_place(&mut replies, || {
                let (own, legs, path) = each.as_ref()?;
                legs.own_reply_place(own, *path)
            });
        }
        replies.iter().flatten().for_each(|replies| replies.probe().prefetch_start());
        for (index, each) in paths.iter().enumerate() {
            if let Some(Some(replies)) = replies.get(index + FAR) {
                replies.probe().prefetch();
            }
            push_in_place(translations, || {
                let (_, legs, path) = each.as_ref()?;
                Some(Translation(path.backend(), legs.unchanged(replies[index].as_ref()?, *path)?))
            });
        }
    }

    #[inline(always)]
    fn commit<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        Translation(backend, to): &Translation<A>,
    ) -> Option<()> {
        rewriter.translated::<AnyArms>(staged, *backend, to)
    }
}

impl FirstLook for SctpNat {
    type Probe<'a, A: Address> = Probe<'a, Tagged<A>, Association>;

    #[inline(always)]
    fn probe<'a, A: Address>(
        cx: &Context<'a>,
        class: &PacketClass<A>,
        listener: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a, A> {
        Sctp::probe(cx, class, listener, flow)
    }
}

/// SCTP from backends under NAT.
pub struct SctpReply;

impl LaneHandler for SctpReply {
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

impl FirstLook for SctpReply {
    type Probe<'a, A: Address> = Probe<'a, (AnyTagged, AnyTagged), (AnyTagged, u64)>;

    #[inline(always)]
    fn probe<'a, A: Address>(
        cx: &Context<'a>,
        class: &PacketClass<A>,
        _: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a, A> {
        sctp_nat::place_of_reply(cx, class.network.id, flow).probe()
    }

    #[inline(always)]
    fn forward<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        _: &Self::Probe<'_, A>,
    ) -> Option<()> {
        plain_tag(rewriter, staged)?;
        let (network, flow) = (rewriter.class.network.id, rewriter.flow(staged));
        let reply = sctp_nat::existing_reply(rewriter.cx, network, &flow).ok()?;
        // Egress is counted as a miss.
        let (plan, _) = reply.filter(|&(_, id)| !Association::is_egress(id))?;
        rewriter.reply(staged, plan.frontend.network, &plan.translation()?)
    }
}

#[inline(always)]
fn path_of<'a, A: Address>(
    rewriter: &Rewriter<'a, A>,
    staged: &StagedPacket<impl Packet>,
) -> Place<'a, Tagged<A>, Association> {
    Sctp::table(rewriter.cx).place_of(staged.listener.frontend(), &rewriter.flow(staged))
}

/// The packet's tag, if none of its chunks opens or closes the association or names an address.
#[inline(always)]
pub fn plain_tag<A: Address>(
    rewriter: &Rewriter<A>,
    staged: &StagedPacket<impl Packet>,
) -> Option<u32> {
    let summary = Summary::of(&rewriter.transport(staged)[..staged.length - Layout::<A>::LEN]);
    (summary.chunk == Chunk::Other).then_some(summary.tag)
}
