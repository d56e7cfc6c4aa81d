//! Sorts what a generator receives on a link that has other traffic too.

use std::net::IpAddr;

use etherparse::{IpNumber, NetSlice, SlicedPacket};

use crate::neighbor::NeighborMessage;
use crate::stamp::Stamp;
use crate::traffic::Traffic;

/// Where a balancer sent a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    /// None in DSR, where the packet is still addressed to the VIP.
    pub address: Option<IpAddr>,
    pub mac: [u8; 6],
}

#[derive(Debug, PartialEq)]
pub enum Arrival {
    /// A stamped frame on its way to a backend.
    Forwarded(Stamp, Destination),
    /// A packet from the VIP: a refusal, an ICMP error or a backend's reply.
    Answer,
    Neighbor(NeighborMessage),
}

impl Arrival {
    /// None for a frame that has nothing to do with this run.
    pub fn of(frame: &[u8], traffic: &Traffic, run: u16) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let (&mac, rest) = frame.split_first_chunk()?;
        if let Some(message) = NeighborMessage::read(&packet, *rest.first_chunk()?) {
            return Some(Self::Neighbor(message));
        }
        let (source, destination): (IpAddr, IpAddr) = match packet.net.as_ref()? {
            NetSlice::Ipv4(ip) => (ip.header().source().into(), ip.header().destination().into()),
            NetSlice::Ipv6(ip) => (ip.header().source().into(), ip.header().destination().into()),
            NetSlice::Arp(_) => return None,
        };
        if source == traffic.vip {
            return Some(Self::Answer);
        }
        // An ICMP error may quote a whole frame, and a link may send back what it was given.
        let is_icmp =
            matches!(packet.ip_payload()?.ip_number, IpNumber::ICMP | IpNumber::IPV6_ICMP);
        let stamp =
            Stamp::read(frame).filter(|it| it.run == run && !is_icmp && mac != traffic.mac)?;
        let address = (destination != traffic.vip).then_some(destination);
        Some(Self::Forwarded(stamp, Destination { address, mac }))
    }
}
