//! The general path: any frame, one at a time. This file sorts frames, its siblings each steer
//! or answer one kind, and `forward` carries out what was steered.

use super::Scratch;
use super::hold::Hold;
use crate::DropReason::{self, OtherMac, Truncated, UnknownNetwork, UnknownVip};
use crate::snapshot::{AddressRole, Network};
use crate::steer::{Context, Stop, access};
use crate::wire::address::Address;
use crate::wire::ethernet;
use crate::wire::icmp::IcmpType;
use crate::wire::ip::{Datagram, Layout};
use crate::wire::parse::{AnyDatagram, with_datagram};
use crate::wire::transport;
use crate::{Packet, Pool, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Forwarded,
    Answered,
}

pub type Handled = Result<Sent, Stop>;

/// What has happened to a packet before.
#[derive(Clone, Copy)]
pub struct History {
    pub held_since: Option<Time>,
    /// Its flow's entries have followed it already.
    pub is_steered: bool,
}

/// One packet on its way. Unless it is sent or dropped it stays as it came, to be run again.
pub struct GeneralPath<'a, L: Pool> {
    pub cx: &'a Context<'a>,
    pub network: &'a Network,
    pub link: ethernet::Header,
    pub packet: &'a mut L::Packet,
    pub scratch: &'a mut Scratch,
    pub hold: &'a Hold<L::Packet>,
    pub history: History,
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

impl<L: Pool> GeneralPath<'_, L> {
    pub fn run(&mut self) -> Handled {
        let is_group = self.link.destination.0[0] & 1 == 1;
        if !is_group && !self.is_to_us() {
            return Err(OtherMac.into());
        }
        match self.link.ethertype {
            ethernet::ARP => self.arp(),
            ethernet::HEARTBEAT => self.heartbeat(),
            _ => self.ip(),
        }
    }

    fn is_to_us(&self) -> bool {
        self.network.accepts(self.link.destination.into())
    }

    fn ip(&mut self) -> Handled {
        let frame = self.packet.head();
        let any = AnyDatagram::parse(frame, &self.link)?;
        if with_datagram!(&any, |datagram| datagram.end) > self.packet.length() {
            return Err(Truncated.into());
        }
        match &any {
            AnyDatagram::V6(it) if IcmpType::of(it, frame) == Some(IcmpType::Neighbor) => {
                self.ndp(it)
            }
            _ => with_datagram!(&any, |datagram| self.datagram(datagram)),
        }
    }

    fn datagram<A: Address>(&mut self, datagram: &Datagram<A>) -> Handled {
        if !self.is_to_us() {
            return Err(OtherMac.into());
        }
        if self.is_from_router(datagram) {
            return self.routing_message();
        }
        match (datagram.fragment, transport::protocol(datagram.protocol)) {
            (Some(fragment), _) if fragment.offset > 0 => self.later_fragment(datagram, fragment),
            (_, Some(_)) => self.transport(datagram),
            _ if datagram.protocol == Layout::<A>::ICMP => self.icmp(datagram),
            _ => Err(self.if_ours(datagram.destination, DropReason::UnsupportedProtocol)),
        }
    }

    pub fn role<A: Address>(&self, address: A) -> AddressRole {
        self.cx.tables.index.role(self.network.id, address)
    }

    /// Drops a packet that has no ports, if no service on its VIP lets its sender in.
    pub fn check_sender<A: Address>(&self, datagram: &Datagram<A>) -> Result<(), Stop> {
        match access::is_shut_out(self.cx, self.network.id, datagram.source, datagram.destination) {
            true => Err(DropReason::NotAllowed.into()),
            false => Ok(()),
        }
    }

    /// Drops for `reason` if the destination is one of our addresses, and else because it isn't.
    pub fn if_ours<A: Address>(&self, destination: A, reason: DropReason) -> Stop {
        Stop::Drop(if self.role(destination).is_ours() { reason } else { UnknownVip })
    }
}
