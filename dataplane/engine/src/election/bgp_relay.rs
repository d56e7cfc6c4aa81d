//! The exception path: BGP and BFD between a network's routers and the kernel, where BIRD runs.
//!
//! The kernel's interface has no ARP and no VLAN, so the link layer is all ours. Nothing else that
//! the kernel sends gets out: it would answer the replies to NAT flows with resets.

use std::net::IpAddr;

use sidelane_api::config::Protocol;

use crate::neighbor_table::{Event, Neighbor, NeighborTable};
use crate::peers::is_routing;
use crate::snapshot::Network;
use crate::wire::address::Address;
use crate::wire::checksum::Sum;
use crate::wire::ip::Datagram;
use crate::wire::parse::{AnyDatagram, with_datagram};
use crate::wire::transport::{Flow, Ports};
use crate::wire::{ethernet, tcp, translate};

/// BFD's source ports, 49152 to 65535 (RFC 5881 section 4), are those with these bits set.
const BFD_SOURCE: u16 = 0xc000;

/// What becomes of the kernel's TCP resets.
#[derive(Clone, Copy, PartialEq)]
pub enum Resets {
    Pass,
    /// On a port that is a kernel interface the kernel sees each segment twice, and would reset
    /// the session for the copy that didn't come through the tap.
    Drop,
}

/// A router's frame, as the kernel is to get it.
pub fn inward(frame: &[u8]) -> Option<Vec<u8>> {
    let link = ethernet::Header::parse(frame).ok()?;
    Some([&ethernet::Header { tag: None, ..link }.frame(), &frame[link.length()..]].concat())
}

/// The kernel's frame, as the port is to send it.
pub fn outward(
    network: &Network,
    neighbors: &NeighborTable,
    frame: &[u8],
    resets: Resets,
) -> Option<Vec<u8>> {
    let link = ethernet::Header::parse(frame).ok()?;
    let frame = &mut frame.to_vec();
    let datagram = AnyDatagram::parse(frame, &link).ok()?;
    let peer = with_datagram!(datagram, |datagram| admit(network, frame, datagram, resets));
    let neighbor = Neighbor { network: network.id, address: network.configured_next_hop(peer?)? };
    let Some(mac) = neighbors.mac(neighbor) else {
        neighbors.report(Event::Wanted(neighbor));
        return None;
    };
    let header = ethernet::Header { ethertype: link.ethertype, ..network.link_to(mac.mac()) };
    Some([&header.frame(), &frame[link.length()..]].concat())
}

/// The peer to which the frame may go. BIRD sends BFD from any port that the kernel gives it, which
/// some routers refuse. Nothing answers to that port, so it is changed here.
fn admit<A: Address>(
    network: &Network,
    frame: &mut [u8],
    datagram: Datagram<A>,
    resets: Resets,
) -> Option<IpAddr> {
    let Flow { protocol, ports, .. } = Flow::of(&datagram, frame)?;
    let is_reset = protocol == Protocol::Tcp && tcp::is_reset(datagram.payload_in(frame));
    let passes = is_routing(network, &datagram, frame, datagram.destination, datagram.source)
        && !(is_reset && resets == Resets::Drop);
    if passes && protocol == Protocol::Udp {
        let ports = Ports::new(ports.source() | BFD_SOURCE, ports.destination());
        let length = datagram.payload_in(frame).len();
        translate::ports(&mut frame[datagram.payload..], protocol, ports, Sum::default(), length);
    }
    passes.then(|| datagram.destination.into())
}
