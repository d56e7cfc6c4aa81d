//! The lanes of tracked SCTP. They take only hits: anything else may depend on a handshake earlier
//! in the burst, which is still waiting for the general path.

use super::super::List;
use super::super::settle::{FAR, Outlook, Outlooks, Unsettled, push_in_place};
use super::{ByClient, Handler, Sender, Shape, Staged, forward_hit};
use crate::Packet;
use crate::conntrack::{AnyTagged, Association, Tagged};
use crate::snapshot::{Lane, Listener};
use crate::steer::sctp_nat::{self, Legs};
use crate::steer::{self, Context};
use crate::table::{Meta, Place, Probe, Table};
use crate::wire::address::Address;
use crate::wire::be32;
use crate::wire::ip::Layout;
use crate::wire::sctp::{self, Chunk, Summary};
use crate::wire::transport::Flow;

/// Tracked SCTP without NAT.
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
        let is_expected = sctp::is_ordinary(header, staged.length - Layout::<A>::LEN)
            && association.server_tag == be32(header, sctp::TAG);
        sender.untranslated(staged, is_expected.then_some(backend)?)
    }
}

impl<A: Address> Handler<A> for Sctp {
    const LANE: Option<Lane> = Some(Lane::Sctp);

    type Probe<'a> = Probe<'a, Tagged<A>, Association>;
    type Outlook<'a> = ();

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
        let entry = path_of(sender, staged).find()?;
        forward_hit::<A, Self>(sender, staged, (entry.meta, entry.value))
    }
}

/// SCTP from clients under NAT. Each of a packet's three records is the key to the next, so a whole
/// batch loads one before any looks at it. Of two paths that are active in one burst, replies may
/// take either.
pub struct SctpNat;

/// A backend, and the flow that it sees.
pub struct Translation<A>(u32, Flow<A>);

impl<A> Outlook for Translation<A> {}

impl SctpNat {
    /// The association of a packet that changes nothing about its path, and the path's meta word.
    #[inline(always)]
    fn legs<'a, A: Address>(
        sender: &Sender<'a, A>,
        staged: &Staged<impl Packet>,
    ) -> Option<(Legs<'a>, Meta)> {
        let path = path_of(sender, staged).find()?;
        let backend = sender.hit(staged, staged.listener, path.meta)?;
        plain_tag(sender, staged).filter(|&tag| tag == path.value.server_tag)?;
        let flow = sender.flow(staged);
        let legs = Legs::new(sender.cx, sender.frontend(staged)?, backend, path.value.id, &flow);
        Some((legs.ok()?, path.meta))
    }
}

impl<A: Address> Handler<A> for SctpNat {
    const LANE: Option<Lane> = Some(Lane::SctpNat);

    type Probe<'a> = Probe<'a, Tagged<A>, Association>;
    type Outlook<'a> = Translation<A>;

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
    fn forward(_: &mut Sender<A>, _: &mut Staged<impl Packet>, _: &Self::Probe<'_>) -> Option<()> {
        None
    }

    #[inline(always)]
    fn anticipate<'a>(
        sender: &mut Sender<'a, A>,
        unsettled: &[Unsettled<impl Packet>],
        translations: &mut Outlooks<Translation<A>>,
    ) {
        let (mut paths, mut replies) = (List::new(), List::new());
        for Unsettled { staged, .. } in unsettled {
            push_in_place(&mut paths, || {
                let (legs, path) = Self::legs(sender, staged)?;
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
                Some(Translation(path.backend(), legs.settled(replies[index].as_ref()?, *path)?))
            });
        }
    }

    #[inline(always)]
    fn conclude(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        Translation(backend, to): &Translation<A>,
    ) -> Option<()> {
        sender.translated(staged, *backend, to)
    }
}

/// SCTP from backends under NAT.
pub struct SctpReply;

impl<A: Address> Handler<A> for SctpReply {
    const LANE: Option<Lane> = None;

    type Probe<'a> = Probe<'a, (AnyTagged, AnyTagged), (AnyTagged, u64)>;
    type Outlook<'a> = ();

    #[inline(always)]
    fn probe<'a>(
        cx: &Context<'a>,
        shape: &Shape<A>,
        _: Listener,
        flow: &Flow<A>,
    ) -> Self::Probe<'a> {
        sctp_nat::place_of_reply(cx, shape.network.id, flow).probe()
    }

    #[inline(always)]
    fn forward(
        sender: &mut Sender<A>,
        staged: &mut Staged<impl Packet>,
        _: &Self::Probe<'_>,
    ) -> Option<()> {
        plain_tag(sender, staged)?;
        let (network, flow) = (sender.shape.network.id, sender.flow(staged));
        let (plan, _) = sctp_nat::existing_reply(sender.cx, network, &flow).ok()??;
        sender.reply(staged, &plan.translation()?)
    }
}

#[inline(always)]
fn path_of<'a, A: Address>(
    sender: &Sender<'a, A>,
    staged: &Staged<impl Packet>,
) -> Place<'a, Tagged<A>, Association> {
    steer::sctp::place(sender.cx, staged.listener.frontend(), &sender.flow(staged))
}

/// The packet's tag, if none of its chunks opens or closes the association or names an address.
#[inline(always)]
fn plain_tag<A: Address>(sender: &Sender<A>, staged: &Staged<impl Packet>) -> Option<u32> {
    let summary = Summary::of(&sender.transport(staged)[..staged.length - Layout::<A>::LEN]);
    (summary.chunk == Chunk::Other).then_some(summary.tag)
}
