//! Tunnels on the general path, where a packet may be too big for them.

use super::ROOM;
use super::general::{GeneralPath, Handled, Sent};
use super::limits::AnswerClass;
use crate::DropReason::{self, NoBackend, NoBuffer, TooBig};
use crate::steer::Plan;
use crate::wire::address::{Address, with_family};
use crate::wire::ethernet::{self, MacWord};
use crate::wire::icmp;
use crate::wire::ip::{self, Datagram, Layout};
use crate::wire::split::split;
use crate::wire::tunnel::Tunnel;
use crate::{Packet, Pool};

impl<L: Pool> GeneralPath<'_, L> {
    pub fn tunnel<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        plan: &Plan<A>,
        hop: MacWord,
        entropy: u32,
    ) -> Handled {
        let target = self
            .cx
            .tables
            .backend(plan.backend)
            .and_then(|(_, backend)| backend.targets[A::FAMILY]?.address);
        let (mode, gue_port) = (plan.frontend.mode, plan.frontend.gue_port);
        with_family!(target.ok_or(NoBackend)?, |destination| {
            let source = self.network.of().source.ok_or(DropReason::NoRoute)?;
            self.send_through(
                Tunnel { mode, source, destination, gue_port },
                datagram,
                hop,
                entropy,
            )
        })
    }

    fn send_through<A: Address, O: Address>(
        &mut self,
        tunnel: Tunnel<O>,
        datagram: &Datagram<A>,
        hop: MacWord,
        entropy: u32,
    ) -> Handled {
        let (link, length) = (datagram.start, datagram.end - datagram.start);
        let path_mtu = self.cx.neighbors.path_mtus.get(self.network, tunnel.destination.into());
        let own = self.network.mac;
        let mtu = path_mtu - tunnel.overhead();
        let may_split = match A::V4 {
            true => !Layout::<A>::has_flags(&self.packet.head()[link..], ip::DONT_FRAGMENT),
            // An IPv6 sender never has to go below this size (RFC 2473, section 7.1).
            false => length <= ip::V6_MINIMUM_MTU,
        };
        if length > mtu && !may_split {
            let mtu = if A::V4 { mtu } else { mtu.max(ip::V6_MINIMUM_MTU) };
            return self.complain(
                datagram,
                icmp::Error::TooBig { mtu },
                AnswerClass::TooBig,
                TooBig,
            );
        }

        let (id, ids) = (self.scratch.ids.next(), &mut self.scratch.ids);
        let mut wrap = |packet: &mut L::Packet, length| {
            let headers = tunnel.wrap::<A>(packet, link, length, entropy, None, || ids.next())?;
            ethernet::readdress(headers, hop, own);
            Ok::<_, DropReason>(())
        };
        if length <= mtu {
            wrap(self.packet, length)?;
            return Ok(Sent::Forwarded);
        }

        let before = self.out.len();
        let mut emit =
            |piece| (self.out.len() <= ROOM).then(|| self.out.push(piece)).ok_or(NoBuffer);
        let outcome = if A::V4 {
            // Fragmenting first spares the tunnel's far end a reassembly (RFC 2003, section 5.1).
            split(&*self.packet, datagram, mtu, id, self.pool).try_for_each(|piece| {
                let mut piece = piece?;
                let length = piece.length() - link;
                wrap(&mut piece, length).and_then(|()| emit(piece))
            })
        } else {
            wrap(self.packet, length)?;
            let outer = Datagram::<O>::parse(self.packet.head(), link)?;
            split(&*self.packet, &outer, path_mtu, id, self.pool).try_for_each(|piece| emit(piece?))
        };
        outcome.inspect_err(|_| self.out.truncate(before))?;
        // The last piece stands for the packet.
        *self.packet = self.out.pop().ok_or(NoBuffer)?;
        self.cx.counters.generated.add((self.out.len() - before) as u64);
        Ok(Sent::Forwarded)
    }
}
