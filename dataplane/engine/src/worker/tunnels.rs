//! Tunnels on the general path, where a packet may be too big for them.

use super::forward::add_pieces;
use super::general::{GeneralPath, Handled, Sent};
use crate::DropReason::{NoBackend, NoRoute};
use crate::snapshot::Network;
use crate::steer::Plan;
use crate::wire::address::{Address, with_family};
use crate::wire::ip::{self, Datagram};
use crate::wire::split::split;
use crate::wire::tunnel::Tunnel;
use crate::{Packet, Pool};

impl<L: Pool> GeneralPath<'_, L> {
    /// Wraps the packet for a tunnel that starts on `network`. Its Ethernet header is left as it is.
    pub fn tunnel<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        plan: &Plan<A>,
        network: &Network,
        entropy: u32,
    ) -> Handled {
        let target = self
            .cx
            .tables
            .backend(plan.backend)
            .and_then(|(_, backend)| backend.targets[A::FAMILY]?.address)
            .ok_or(NoBackend)?;
        let (mode, gue_port) = (plan.frontend.mode, plan.frontend.gue_port);
        let path_mtu = self.cx.neighbors.path_mtus.get(network, target);
        with_family!(target, |destination| {
            let source = network.of().source.ok_or(NoRoute)?;
            self.send_through(
                Tunnel { mode, source, destination, gue_port },
                datagram,
                path_mtu,
                entropy,
            )
        })
    }

    fn send_through<A: Address, O: Address>(
        &mut self,
        tunnel: Tunnel<O>,
        datagram: &Datagram<A>,
        path_mtu: usize,
        entropy: u32,
    ) -> Handled {
        let (link, length) = (datagram.start, datagram.end - datagram.start);
        let mtu = path_mtu - tunnel.overhead();
        // An IPv6 sender never has to go below this size (RFC 2473, section 7.1).
        let may_split = self.may_fragment(datagram) || !A::V4 && length <= ip::V6_MINIMUM_MTU;
        if length > mtu && !may_split {
            return self.too_big(datagram, if A::V4 { mtu } else { mtu.max(ip::V6_MINIMUM_MTU) });
        }

        let (id, ids) = (self.scratch.ids.next(), &mut self.scratch.ids);
        let mut wrap = |packet: &mut L::Packet, length| {
            tunnel.wrap::<A>(packet, link, length, entropy, None, || ids.next()).map(|_| ())
        };
        if length <= mtu {
            wrap(self.packet, length)?;
        } else if A::V4 {
            // Fragmenting first spares the tunnel's far end a reassembly (RFC 2003, section 5.1).
            let pieces = split(&*self.packet, datagram, mtu, id, self.pool).map(|piece| {
                let mut piece = piece?;
                let length = piece.length() - link;
                wrap(&mut piece, length).map(|()| piece)
            });
            *self.packet = add_pieces(self.out, pieces)?;
        } else {
            wrap(self.packet, length)?;
            let outer = Datagram::<O>::parse(self.packet.head(), link)?;
            *self.packet =
                add_pieces(self.out, split(&*self.packet, &outer, path_mtu, id, self.pool))?;
        }
        Ok(Sent::Forwarded)
    }
}
