//! The lane of replies from a VIP and of egress, on a network without NAT. Where there is NAT, they are
//! the misses of its replies' lanes.

use sidelane_api::config::Protocol;

use super::{FirstLook, LaneHandler, PacketClass, Rewriter, StagedPacket, sctp};
use crate::Packet;
use crate::snapshot::{Lane, Listener};
use crate::steer::{self, Arrival, Context, Stop};
use crate::wire::address::Address;
use crate::wire::ethernet;
use crate::wire::ip::Layout;
use crate::wire::transport::Flow;

pub struct Passing;

impl LaneHandler for Passing {
    const LANE: Option<Lane> = None;

    type Prepared<'a, A: Address> = ();
}

impl FirstLook for Passing {
    type Probe<'a, A: Address> = ();

    #[inline(always)]
    fn probe<A: Address>(_: &Context, _: &PacketClass<A>, _: Listener, _: &Flow<A>) {}

    #[inline(always)]
    fn forward<A: Address>(
        rewriter: &mut Rewriter<A>,
        staged: &mut StagedPacket<impl Packet>,
        (): &(),
    ) -> Option<()> {
        pass_on(rewriter, staged)
    }
}

/// Steers and forwards a packet that no service listens for, as the general path would.
#[inline(never)]
pub fn pass_on<A: Address>(
    rewriter: &mut Rewriter<A>,
    staged: &mut StagedPacket<impl Packet>,
) -> Option<()> {
    if rewriter.protocol == Protocol::Sctp {
        sctp::plain_tag(rewriter, staged)?;
    }
    let (network, flow) = (rewriter.class.network.id, rewriter.flow(staged));
    let (header, sender) = (rewriter.transport(staged), ethernet::source(staged.packet.head()));
    let header = &header[..staged.length - Layout::<A>::LEN];
    let arrival = Arrival { header, sender, may_wait: true, is_repeat: false };
    let sent = match steer::passing(rewriter.cx, rewriter.steering, network, &flow, &arrival) {
        Ok(steered) => rewriter.carry_out(staged, &steered?.0),
        Err(Stop::Receipt(_)) => None,
        Err(_) => return None,
    };
    sent.or_else(|| rewriter.leave_steered(staged))
}
