//! The general path: any frame, one at a time. This file sorts frames and sends them on; its
//! siblings each handle one kind.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::Scratch;
use super::hold::Hold;
use crate::DropReason::{self, NoRoute, NotIp, OtherMac, Truncated, UnknownNetwork, UnknownVip};
use crate::neighbor_table::Neighbor;
use crate::snapshot::{AddressRole, Network};
use crate::steer::{Context, Plan, Stop};
use crate::wire::address::Address;
use crate::wire::ethernet::{self, MacWord};
use crate::wire::ip::{Datagram, Layout};
use crate::wire::transport;
use crate::{Packet, Pool, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Forwarded,
    Answered,
}

pub type Handled = Result<Sent, Stop>;

/// One packet on its way. Unless it is sent or dropped it stays as it came, to be run again.
pub struct GeneralPath<'a, L: Pool> {
    pub cx: &'a Context<'a>,
    pub network: &'a Network,
    pub link: ethernet::Header,
    pub packet: &'a mut L::Packet,
    pub scratch: &'a mut Scratch,
    pub hold: &'a Hold<L::Packet>,
    pub held_since: Option<Time>,
    /// Takes the frames that go before `packet`.
    pub out: &'a mut Vec<L::Packet>,
    pub pool: &'a mut L,
}

/// Finds a frame's network.
pub fn admit<'a>(
    cx: &Context<'a>,
    port: usize,
    frame: &[u8],
) -> Result<(&'a Network, ethernet::Header), DropReason> {
    let link = ethernet::Header::parse(frame)?;
    let networks = &cx.tables.networks;
    Ok((networks.get(networks.port(port).id(link.vlan())).ok_or(UnknownNetwork)?, link))
}

/// The MAC to which a reply under NAT goes.
#[inline(always)]
pub fn client_hop<A: Address>(cx: &Context, network: &Network, client: A) -> Result<MacWord, Stop> {
    let address = network.of().next_hop(client).ok_or(NoRoute)?.into();
    cx.neighbors.mac(Neighbor { network: network.id, address }).ok_or(Stop::Neighbor(address))
}

impl<L: Pool> GeneralPath<'_, L> {
    pub fn run(&mut self) -> Handled {
        let is_group = self.link.destination.0[0] & 1 == 1;
        if !is_group && !self.is_to_us() {
            return Err(OtherMac.into());
        }
        match self.link.ethertype {
            ethernet::IPV4 => self.datagram::<Ipv4Addr>(),
            ethernet::IPV6 => self.datagram::<Ipv6Addr>(),
            ethernet::ARP => self.arp(),
            ethernet::HEARTBEAT => self.heartbeat(),
            _ => Err(NotIp.into()),
        }
    }

    fn is_to_us(&self) -> bool {
        self.network.accepts(self.link.destination.into())
    }

    fn datagram<A: Address>(&mut self) -> Handled {
        let datagram = Datagram::<A>::parse(self.packet.head(), self.link.length())?;
        if datagram.end > self.packet.length() {
            return Err(Truncated.into());
        }
        if self.is_neighbor_message(&datagram) {
            return self.ndp();
        }
        if !self.is_to_us() {
            return Err(OtherMac.into());
        }
        if self.is_from_router(&datagram) {
            return self.routing_message();
        }
        match (datagram.fragment, transport::protocol(datagram.protocol)) {
            (Some(fragment), _) if fragment.offset > 0 => self.later_fragment(&datagram, fragment),
            (_, Some(protocol)) => self.transport(&datagram, protocol),
            _ if datagram.protocol == Layout::<A>::ICMP => self.icmp(&datagram),
            _ => Err(self.if_ours(datagram.destination, DropReason::UnsupportedProtocol)),
        }
    }

    pub fn role<A: Address>(&self, address: A) -> AddressRole {
        self.cx.tables.index.role(self.network.id, address)
    }

    /// Drops for `reason` if the destination is one of our addresses, and else because it isn't.
    pub fn if_ours<A: Address>(&self, destination: A, reason: DropReason) -> Stop {
        Stop::Drop(if self.role(destination).is_ours() { reason } else { UnknownVip })
    }

    pub fn next_hop<A: Address>(&self, plan: &Plan<A>) -> Result<MacWord, Stop> {
        if let (true, Some(reply)) = (plan.is_reply, plan.translation) {
            return client_hop(self.cx, self.network, reply.destination);
        }
        self.cx.backend_hop(self.network.id, plan.backend, A::FAMILY)
    }

    /// Sends the packet, which is already translated if it has to be, to `hop`.
    pub fn send<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        plan: &Plan<A>,
        hop: MacWord,
        entropy: u32,
    ) -> Handled {
        if plan.frontend.mode.is_tunnel() && plan.translation.is_none() {
            if self.tunnel(datagram, plan, hop, entropy)? == Sent::Answered {
                return Ok(Sent::Answered);
            }
        } else {
            ethernet::readdress(self.packet.head_mut(), hop, self.network.mac);
        }
        if !plan.is_reply {
            self.cx.counters.traffic().count(plan.backend, datagram.end - datagram.start);
        }
        Ok(Sent::Forwarded)
    }
}
