//! ICMP errors, which follow the flow that they quote and change no entry.

use super::forward::Payload;
use super::general::{GeneralPath, Handled};
use super::limits::AnswerClass;
use crate::DropReason::{PathMtu, TooBig, UnrelatedIcmp, UnsupportedIcmp, Untranslatable};
use crate::neighbor_table::Neighbor;
use crate::steer::{self, Stop, reply};
use crate::wire::address::Address;
use crate::wire::icmp::{self, IcmpType};
use crate::wire::ip::{self, Datagram};
use crate::wire::parse::AnyDatagram;
use crate::wire::transport::Flow;
use crate::wire::{sctp, tunnel};
use crate::{Packet, Pool};

impl<L: Pool> GeneralPath<'_, L> {
    pub fn icmp<A: Address>(&mut self, datagram: &Datagram<A>) -> Handled {
        match IcmpType::of(datagram, self.packet.head()) {
            Some(IcmpType::Ping) => self.ping(datagram),
            Some(IcmpType::Error { mtu }) => self.error(datagram, mtu),
            _ => self
                .answer_to_ping(datagram)
                .unwrap_or_else(|| Err(self.if_ours(datagram.destination, UnsupportedIcmp))),
        }
    }

    /// The frame, without any padding.
    fn bytes_of<A: Address>(&self, datagram: &Datagram<A>) -> &[u8] {
        let head = self.packet.head();
        &head[..datagram.end.min(head.len())]
    }

    fn error<A: Address>(&mut self, error: &Datagram<A>, mtu: Option<usize>) -> Handled {
        let unrelated = self.if_ours(error.destination, UnrelatedIcmp);
        let quoted = Datagram::<A>::parse(self.bytes_of(error), error.payload + icmp::HEADER).ok();
        let quoted = quoted.filter(|quoted| quoted.source == error.destination).ok_or(unrelated)?;
        // An error travels against the packet that it quotes.
        let flow = Flow::of(&quoted, self.bytes_of(error)).map(Flow::reversed);
        let steer = |flow| {
            let client_tag = sctp::tag(quoted.payload_in(self.bytes_of(error)));
            steer::for_error(self.cx, self.network.id, &flow, client_tag, self.link.source.into())
        };
        let plan = flow.map(steer).transpose()?;
        let Some((flow, plan)) = flow.zip(plan.flatten()) else {
            let is_ours = tunnel::is_tunnel(&quoted) && self.role(quoted.source).is_own;
            let mtu = mtu.filter(|_| is_ours).and_then(|mtu| icmp::path_mtu(mtu, &quoted));
            let mtu = mtu.ok_or(unrelated)?;
            let far_end = Neighbor { network: self.network.id, address: quoted.destination.into() };
            // One that finds no room is made up for by the next packet's error.
            let _ = self.cx.neighbors.path_mtus.reports.push((far_end, mtu));
            return self
                .relay_from_tunnel(error, &quoted, mtu.into())
                .unwrap_or(Err(PathMtu.into()));
        };
        self.forward(*error, &plan, Payload::Error { flow: &flow, quoted: &quoted })
    }

    /// Makes an error one that travels with `to`.
    pub fn translate_error<A: Address>(
        &mut self,
        error: &Datagram<A>,
        quoted: &Datagram<A>,
        to: &Flow<A>,
        keeps_sender: bool,
    ) -> Result<(), Stop> {
        if error.sealed {
            return Err(Untranslatable.into());
        }
        // The receiver must be able to route to the sender, and must not learn a hidden address.
        let sender = if keeps_sender { error.source } else { to.source };
        icmp::translate_error(self.packet.head_mut(), error, quoted, &to.reversed(), sender);
        Ok(())
    }

    /// Passes on to the client that one of our tunnel packets was too big (RFC 2003, section 4).
    fn relay_from_tunnel<O: Address>(
        &mut self,
        error: &Datagram<O>,
        outer: &Datagram<O>,
        mtu: usize,
    ) -> Option<Handled> {
        let start = tunnel::inner_start(outer)?;
        let mtu = mtu.checked_sub(start - outer.start)?;
        match AnyDatagram::inside(self.bytes_of(error), start)? {
            AnyDatagram::V4(inner) => self.tell_client(error, inner, mtu),
            AnyDatagram::V6(inner) => self.tell_client(error, inner, mtu.max(ip::V6_MINIMUM_MTU)),
        }
    }

    fn tell_client<O: Address, A: Address>(
        &mut self,
        error: &Datagram<O>,
        inner: Datagram<A>,
        mtu: usize,
    ) -> Option<Handled> {
        let flow = Flow::of(&inner, self.bytes_of(error))?;
        let frontend = self.cx.tables.index.frontend_of(self.network.id, &flow);
        let frontend = reply::of_client(self.cx, frontend.filter(|it| it.mode.is_tunnel())?, &flow);
        if !self.may_answer(&inner, AnswerClass::TooBig) {
            return Some(Err(TooBig.into()));
        }
        let exit = &self.cx.tables.networks[frontend.network];
        let hop = match self.cx.client_hop(exit, inner.source) {
            Ok(hop) => hop,
            // Without a route, the router that sent the error is the best guess.
            Err(Stop::Drop(_)) if exit.id == self.network.id => self.link.source.into(),
            Err(stop) => return Some(Err(stop)),
        };
        let (too_big, quote) = (icmp::Error::TooBig { mtu }, self.bytes_of(error));
        let frame = icmp::error(self.reply_link(), inner.destination, too_big, &inner, quote);
        Some(
            self.answer(&frame)
                .and_then(|sent| self.leave(self.out.len(), exit, hop).map(|()| sent)),
        )
    }
}
