//! Which pass takes a packet.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::snapshot::{Lane, Network, ScopedListeners};
use crate::steer::Context;
use crate::wire::address::Address;
use crate::wire::ethernet;
use crate::wire::template::HeaderTemplate;
use crate::worker::general;

/// What all packets of a pass have in common.
pub struct PacketClass<'a, A> {
    pub network: &'a Network,
    pub template: HeaderTemplate<A>,
    /// Replies and egress have none.
    pub lane: Option<Lane>,
    /// Whether it has no lane, and may be of replies under NAT.
    pub has_nat: bool,
    /// Whether the first packet's service has two arms. The others' may have one.
    pub has_two_arms: bool,
}

pub enum AnyClass<'a> {
    V4(PacketClass<'a, Ipv4Addr>),
    V6(PacketClass<'a, Ipv6Addr>),
}

impl<'a> AnyClass<'a> {
    /// The class of this frame, if a pass takes it.
    #[inline(never)]
    pub fn of(cx: &Context<'a>, port: usize, frame: &[u8]) -> Option<Self> {
        let (network, link) = general::admit(cx, port, frame).ok()?;
        match link.ethertype {
            ethernet::IPV4 => PacketClass::of(cx, network, &link, frame).map(Self::V4),
            ethernet::IPV6 => PacketClass::of(cx, network, &link, frame).map(Self::V6),
            _ => None,
        }
    }
}

impl<'a, A: Address> PacketClass<'a, A> {
    #[inline(always)]
    fn of(
        cx: &Context,
        network: &'a Network,
        link: &ethernet::Header,
        frame: &[u8],
    ) -> Option<Self> {
        let template = HeaderTemplate::of(frame, link, network.mac, network.mac_filter)?;
        let ((flow, _), index) = (template.parse(frame)?, &cx.tables.index);
        let listeners = index.listeners().of(network.id, flow.protocol);
        let listener = listeners.get(flow.destination, flow.ports);
        let (lane, has_two_arms) = (listener.lane(), listener.has_two_arms());
        let transit = || index.transit(network.id);
        let has_pass = lane.is_some() || transit().from_backends || transit().to_clients;
        let has_nat = lane.is_none() && index.nat(network.id).any;
        has_pass.then_some(Self { network, template, lane, has_nat, has_two_arms })
    }

    #[inline(always)]
    pub fn listeners(&self, cx: &Context<'a>) -> ScopedListeners<'a> {
        cx.tables.index.listeners().of(self.network.id, self.template.protocol)
    }
}

/// Runs `$body` with `$class` bound to the class inside an [`AnyClass`], and `$lane` to the type that
/// handles its packets. Lanes that are not [`ByClient`](super::lanes::ByClient) run `$other`, if
/// that is given.
macro_rules! with_lane {
    ($any:expr, |$class:ident, $lane:ident| $body:expr) => {
        with_lane!($any, |$class, $lane| $body, $body)
    };
    ($any:expr, |$class:ident, $lane:ident| $body:expr, $other:expr) => {
        match $any {
            AnyClass::V4($class) => with_lane!(@lanes $class, $lane, $body, $other),
            AnyClass::V6($class) => with_lane!(@lanes $class, $lane, $body, $other),
        }
    };
    (@lanes $class:ident, $lane:ident, $body:expr, $other:expr) => {{
        use sidelane_api::config::Protocol::Sctp;
        use $crate::snapshot::Lane;
        match $class.lane {
            Some(Lane::Direct) => with_lane!(@as $lane = Plain<false>, $body),
            Some(Lane::Tunnel) => with_lane!(@as $lane = Plain<true>, $body),
            Some(Lane::Nat) => with_lane!(@as $lane = Nat, $body),
            Some(Lane::Sctp) => with_lane!(@as $lane = Sctp, $body),
            Some(Lane::SctpNat) => with_lane!(@as $lane = SctpNat, $other),
            Some(Lane::Stateless) => with_lane!(@as $lane = Stateless, $other),
            None if !$class.has_nat => with_lane!(@as $lane = Passing, $other),
            None if $class.template.protocol == Sctp => with_lane!(@as $lane = SctpReply, $other),
            None => with_lane!(@as $lane = NatReply, $other),
        }
    }};
    (@as $lane:ident = $type:ident $(<$tunnel:literal>)?, $body:expr) => {{
        #[allow(dead_code)]
        type $lane = $crate::worker::burst::lanes::$type $(<$tunnel>)?;
        $body
    }};
}
pub(super) use with_lane;
