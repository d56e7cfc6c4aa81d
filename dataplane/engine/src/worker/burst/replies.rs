//! Forwards the replies from a VIP that need no look at a flow table: their client can be only on the
//! other arm, and no backend here has egress. `steer::passing` takes the rest, and would do the same.

use sidelane_api::config::Protocol;

use super::lanes::plain_tag;
use super::rewrite::{Rewriter, StagedPacket};
use super::{HEADERS_AHEAD, List};
use crate::Packet;
use crate::snapshot::{Frontend, Listener, Network};
use crate::steer::{Context, reply};
use crate::wire::address::{Address, is_unicast};
use crate::wire::ethernet::MacWord;

/// Where the last reply went. The next is likely to be of the same service, and to take the same router.
struct Way<'a, A> {
    listener: Listener,
    outer: &'a Frontend,
    network: &'a Network,
    next_hop: Option<(A, MacWord)>,
}

impl<'a, A: Address> Way<'a, A> {
    #[inline(never)]
    fn from(cx: &Context<'a>, listener: Listener) -> Option<Self> {
        let inner = cx.tables.index.frontend(listener.frontend()).filter(|it| it.is_inner())?;
        let outer = cx.tables.index.frontend(inner.outer?)?;
        Some(Self { listener, outer, network: &cx.tables.networks[outer.network], next_hop: None })
    }

    #[inline(always)]
    fn hop(&mut self, cx: &Context, client: A) -> Option<MacWord> {
        let neighbor = self.network.of().next_hop(client)?;
        if self.next_hop.is_none_or(|(last, _)| last != neighbor) {
            std::hint::cold_path();
            self.next_hop = Some((neighbor, cx.client_hop(self.network, client).ok()?));
        }
        self.next_hop.map(|(_, mac)| mac)
    }
}

/// Takes such replies out of the waiting packets, if the first is one.
#[inline(never)]
pub fn forward<A: Address, P: Packet>(rewriter: &mut Rewriter<A>, waiting: &mut List<&mut P>) {
    let (cx, class) = (rewriter.cx, rewriter.class);
    let (transit, listeners) = (cx.tables.index.transit(class.network.id), class.listeners(cx));
    let inside = class.network.of::<A>();
    let mut last: Option<Way<A>> = None;
    let mut send = |packet: &mut P| {
        let (flow, length) = class.template.parse(packet.head())?;
        let (listener, client) =
            (listeners.get(flow.source, flow.ports.reversed()), flow.destination);
        if last.as_ref().is_none_or(|way| way.listener != listener) {
            std::hint::cold_path();
            last = Way::from(cx, listener);
        }
        let (way, mut staged) = (last.as_mut()?, StagedPacket { packet, listener, length });
        let is_plain = match flow.protocol {
            Protocol::Sctp => plain_tag(rewriter, &staged).is_some(),
            _ => rewriter.is_ordinary(&staged),
        };
        if !is_plain
            || transit.may_be_ours(client)
                && cx.tables.index.role(class.network.id, client).is_ours()
            || !is_unicast(client.into())
            || inside.may_reach(client)
            || way.outer.is_guarded && reply::plan(cx, way.outer, &flow).is_err()
        {
            return None;
        }
        rewriter.route(&mut staged, way.outer.network, way.hop(cx, client)?)
    };
    let mut rest = waiting.take().into_iter();
    let mut is_first = true;
    while let Some(packet) = rest.next() {
        rest.as_slice().get(HEADERS_AHEAD - 1).inspect(|packet| packet.prefetch());
        if send(packet).is_none() {
            std::hint::cold_path();
            waiting.push(packet);
            if is_first {
                return waiting.extend(rest);
            }
        }
        is_first = false;
    }
}
