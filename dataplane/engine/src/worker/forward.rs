//! Carries out a plan on the general path. The burst path's counterpart is `burst/rewrite.rs`.

use super::ROOM;
use super::general::{GeneralPath, Handled, Sent};
use crate::DropReason::{self, NoBuffer, TtlExpired};
use crate::snapshot::Network;
use crate::steer::fragment::FragmentRecord;
use crate::steer::sctp::ListedAddresses;
use crate::steer::{Plan, Rewrite, Stop};
use crate::wire::address::Address;
use crate::wire::ethernet::{self, MacWord};
use crate::wire::ip::{self, Datagram, Layout};
use crate::wire::split::split;
use crate::wire::translate;
use crate::wire::transport::Flow;
use crate::wire::tunnel::entropy;
use crate::{Packet, Pool};

/// What a datagram carries, which decides how it is translated.
pub enum Payload<'a, A> {
    /// TCP, UDP or SCTP, or the first fragment of it.
    Transport { flow: &'a Flow<A>, relisted: Option<&'a ListedAddresses> },
    /// With the mark that its first fragment got.
    LaterFragment { record: &'a FragmentRecord<'a, A>, mark: u32 },
    /// An ICMP error, with the flow that it travels with.
    Error { flow: &'a Flow<A>, quoted: &'a Datagram<A> },
}

impl<L: Pool> GeneralPath<'_, L> {
    /// Rewrites the packet and addresses it to its next hop. If that is unknown, nothing changes.
    ///
    /// Towards another network, and for a reply from a VIP, it does what a router would.
    #[inline]
    pub fn forward<A: Address>(
        &mut self,
        mut datagram: Datagram<A>,
        plan: &Plan<A>,
        payload: Payload<A>,
    ) -> Handled {
        let exit = &self.cx.tables.networks[plan.exit()];
        let crosses = exit.id != self.network.id;
        let is_routed = crosses || matches!(plan.rewrite, Rewrite::Reply);
        if datagram.hops <= 1 && is_routed {
            return self.time_exceeded(&datagram);
        } else if datagram.hops <= 1 && plan.translation().is_some() {
            return Err(TtlExpired.into());
        }
        let is_too_big = crosses
            && datagram.end - datagram.start > exit.mtu
            && !matches!(plan.rewrite, Rewrite::Tunnel);
        if is_too_big && !self.may_fragment(&datagram) {
            return self.too_big(&datagram, exit.mtu);
        }

        let hop = self.cx.next_hop(plan, datagram.destination)?;
        let entropy = match payload {
            Payload::Transport { flow, .. } | Payload::Error { flow, .. } => entropy(flow),
            Payload::LaterFragment { record, mark } => {
                record.pass();
                mark
            }
        };
        if is_routed && plan.translation().is_none() {
            translate::pass_hop::<A>(&mut self.packet.head_mut()[datagram.start..]);
        }
        if let Payload::Transport { relisted: Some(addresses), .. } = payload {
            self.relist(&mut datagram, addresses)?;
        }
        let first = self.out.len();
        match (&plan.rewrite, payload) {
            (Rewrite::Nothing | Rewrite::Reply, _) => {}
            (Rewrite::Tunnel, _) => {
                if self.tunnel(&datagram, plan, exit, entropy)? == Sent::Answered {
                    return Ok(Sent::Answered);
                }
            }
            (Rewrite::Nat(to) | Rewrite::NatReply(to), payload) => match payload {
                Payload::Transport { flow, .. } => {
                    self.translate_transport(&datagram, plan, flow, to)?;
                }
                Payload::LaterFragment { mark, .. } => self.translate_fragment(&datagram, mark, to),
                Payload::Error { flow, quoted } => {
                    let keeps_sender = !plan.is_reply() && to.source == flow.source;
                    self.translate_error(&datagram, quoted, to, keeps_sender)?;
                }
            },
        }
        if is_too_big {
            self.fragment(&datagram, plan, exit.mtu)?;
        }
        self.leave(first, exit, hop)?;
        if !plan.is_reply() {
            self.cx.counters.traffic().count(plan.backend, datagram.end - datagram.start);
        }
        Ok(Sent::Forwarded)
    }

    /// Whether a router may cut the datagram up.
    pub fn may_fragment<A: Address>(&self, datagram: &Datagram<A>) -> bool {
        A::V4 && !Layout::<A>::has_flags(&self.packet.head()[datagram.start..], ip::DONT_FRAGMENT)
    }

    fn fragment<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        plan: &Plan<A>,
        mtu: usize,
    ) -> Result<(), Stop> {
        // Datagrams from many sources may now have one, and their ids must not collide.
        if datagram.fragment.is_none()
            && plan.translation().is_some_and(|to| to.source != datagram.source)
        {
            let header = &mut self.packet.head_mut()[datagram.start..];
            ip::rewrite_v4(header, ip::V4_ID, self.scratch.ids.next() as u16);
        }
        let pieces = split(&*self.packet, datagram, mtu, 0, self.pool);
        *self.packet = add_pieces(self.out, pieces)?;
        Ok(())
    }

    /// Addresses the packet, and its pieces from `first` on, to a next hop on a network.
    pub fn leave(&mut self, first: usize, exit: &Network, hop: MacWord) -> Result<(), Stop> {
        let (link, crosses) = (self.link.length(), exit.id != self.network.id);
        let address = |frame: &mut L::Packet| {
            if crosses {
                ethernet::retag(frame, link, exit.config.vlan)?;
            }
            ethernet::readdress(frame.head_mut(), hop, exit.mac);
            Some(())
        };
        if self.out[first..].iter_mut().chain([&mut *self.packet]).try_for_each(address).is_none() {
            self.out.truncate(first);
            return Err(NoBuffer.into());
        }
        if exit.port != self.network.port {
            self.scratch.notes.exits.set_all(first..self.out.len() + 1, exit.port);
        }
        self.cx.counters.generated.add((self.out.len() - first) as u64);
        Ok(())
    }
}

/// Adds all of a packet's pieces to `out` but the last, which stands for the packet, or none.
pub fn add_pieces<P>(
    out: &mut Vec<P>,
    mut pieces: impl Iterator<Item = Result<P, DropReason>>,
) -> Result<P, DropReason> {
    let before = out.len();
    let added = pieces.try_for_each(|piece| {
        let piece = piece?;
        (out.len() <= ROOM).then(|| out.push(piece)).ok_or(NoBuffer)
    });
    added.inspect_err(|_| out.truncate(before))?;
    out.pop().ok_or(NoBuffer)
}
