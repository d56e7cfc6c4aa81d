//! Which pass takes a packet.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::shape::Shape;
use crate::snapshot::Lane;
use crate::steer::Context;
use crate::wire::address::Address;
use crate::wire::ethernet;
use crate::worker::general;

/// What a pass is for. Replies under NAT have no lane.
pub enum Kind<'a> {
    V4(Shape<'a, Ipv4Addr>, Option<Lane>),
    V6(Shape<'a, Ipv6Addr>, Option<Lane>),
}

impl<'a> Kind<'a> {
    /// The kind of pass that takes this frame, if any does.
    #[inline(never)]
    pub fn of(cx: &Context<'a>, port: usize, frame: &[u8]) -> Option<Self> {
        let (network, link) = general::admit(cx, port, frame).ok()?;
        match link.ethertype {
            ethernet::IPV4 => Shape::of(frame, network, link)
                .and_then(|shape| Some(Self::V4(shape, lane(cx, &shape, frame)?))),
            ethernet::IPV6 => Shape::of(frame, network, link)
                .and_then(|shape| Some(Self::V6(shape, lane(cx, &shape, frame)?))),
            _ => None,
        }
    }
}

#[inline(always)]
fn lane<A: Address>(cx: &Context, shape: &Shape<A>, frame: &[u8]) -> Option<Option<Lane>> {
    let (flow, _) = shape.parse(frame)?;
    let listeners = cx.tables.index.listeners().of(shape.network.id, shape.protocol);
    let lane = listeners.get(flow.destination, flow.ports).lane();
    (lane.is_some() || cx.tables.index.nat(shape.network.id).any).then_some(lane)
}

/// Runs `$body` with the kind's shape and handler, if that is [`lanes::ByClient`], and says whether
/// it is.
macro_rules! by_client {
    ($kind:expr, |$shape:ident, $handler:ident| $body:expr) => {
        match $kind {
            Kind::V4($shape, lane) => by_client!(@lanes lane, $handler, $body),
            Kind::V6($shape, lane) => by_client!(@lanes lane, $handler, $body),
        }
    };
    (@lanes $lane:ident, $handler:ident, $body:expr) => {
        by_client!(@each $lane, $handler, $body,
            Direct => lanes::Tracked<false>, Tunnel => lanes::Tracked<true>, Nat => lanes::Nat, Sctp => lanes::Sctp)
    };
    (@each $lane:ident, $handler:ident, $body:expr, $($variant:ident => $type:ty),*) => {
        match $lane {
            $(Some(Lane::$variant) => {
                type $handler = $type;
                $body;
                true
            })*
            _ => false,
        }
    };
}
pub(super) use by_client;
