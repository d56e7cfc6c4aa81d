//! Which packets belong to a session with a router.

use sidelane_api::config::Protocol;

use crate::snapshot::Network;
use crate::wire::address::Address;
use crate::wire::ip::Datagram;
use crate::wire::transport::Flow;

const BGP: u16 = 179;
/// Over one hop (RFC 5881), and over several (RFC 5883).
const BFD: [u16; 2] = [3784, 4784];

/// Whether the datagram, which is between `peer` and `own`, belongs to a configured session.
pub fn is_routing<A: Address>(
    network: &Network,
    datagram: &Datagram<A>,
    frame: &[u8],
    peer: A,
    own: A,
) -> bool {
    let is_session = |flow: Flow<A>| match flow.protocol {
        Protocol::Tcp => [flow.ports.source(), flow.ports.destination()].contains(&BGP),
        Protocol::Udp => BFD.contains(&flow.ports.destination()),
        Protocol::Sctp => false,
    };
    network.bgp_peers().any(|address| address == peer.into())
        && network.has_address(own.into())
        && datagram.fragment.is_none()
        && Flow::of(datagram, frame).is_some_and(is_session)
}
