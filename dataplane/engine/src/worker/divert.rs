//! Frames that end at the balancer itself: other replicas' heartbeats, and BGP and BFD.

use crossbeam_queue::ArrayQueue;

use super::general::{GeneralPath, Handled};
use crate::DropReason::{self, ControlFull, Heartbeat, RoutingMessage};
use crate::packet::copy_from;
use crate::peers::{Diverted, LONGEST_FRAME, is_routing};
use crate::wire::address::Address;
use crate::wire::ip::Datagram;
use crate::{Packet, Pool};

impl<L: Pool> GeneralPath<'_, L> {
    pub fn heartbeat(&self) -> Handled {
        self.divert(&self.cx.neighbors.exchange.heartbeats, Heartbeat)
    }

    pub fn is_from_router<A: Address>(&self, datagram: &Datagram<A>) -> bool {
        self.network.config.bgp.is_some()
            && is_routing(
                self.network,
                datagram,
                self.packet.head(),
                datagram.source,
                datagram.destination,
            )
    }

    pub fn routing_message(&self) -> Handled {
        self.divert(&self.cx.neighbors.exchange.routing, RoutingMessage)
    }

    /// The copy goes on, and the packet is counted under `reason`.
    #[cold]
    fn divert(&self, queue: &ArrayQueue<Diverted>, reason: DropReason) -> Handled {
        let mut diverted = Diverted { network: self.network.id, frame: [0; LONGEST_FRAME].into() };
        diverted.frame.truncate(self.packet.length());
        copy_from(&*self.packet, 0, &mut diverted.frame);
        Err(if queue.push(diverted).is_ok() { reason } else { ControlFull }.into())
    }
}
