//! Answers to health probes, which go on to housekeeping.

use super::general::{GeneralPath, Handled, Sent};
use crate::DropReason::ProbeAnswer;
use crate::neighbor_table::Echo;
use crate::wire::address::Address;
use crate::wire::ethernet;
use crate::wire::ip::Datagram;
use crate::wire::probe::ProbeReply;
use crate::wire::translate::{self, Passage};
use crate::wire::transport::Flow;
use crate::{Packet, Pool};

impl<L: Pool> GeneralPath<'_, L> {
    /// Takes an ICMP message, if it answers one of our pings.
    pub fn answer_to_ping<A: Address>(&self, datagram: &Datagram<A>) -> Option<Handled> {
        let answer = ProbeReply::to_ping::<A>(datagram.payload_in(self.packet.head()))?;
        self.role(datagram.destination).is_own.then(|| self.hand_over(answer))
    }

    /// Takes a packet that is of no service and no NAT flow, if it answers a probe.
    pub fn answer_to_opening<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        flow: &Flow<A>,
    ) -> Option<Handled> {
        let answer = ProbeReply::to_opening(flow, datagram.payload_in(self.packet.head()))?;
        let role = self.role(flow.destination);
        if role.is_own {
            return Some(self.hand_over(answer));
        }
        // A backend may send all that its port says through one replica, even what it has to say to
        // another's probe.
        let is_neighbor = |address| self.network.of().next_hop(address) == Some(address);
        let may_be_a_replicas = self.cx.tables.index.transit(self.network.id).from_backends
            && !role.is_vip
            && datagram.hops > 1
            && (is_neighbor(flow.source) || self.role(flow.source).is_vip)
            && is_neighbor(flow.destination);
        may_be_a_replicas.then(|| self.pass_on(datagram))
    }

    fn hand_over(&self, answer: ProbeReply) -> Handled {
        self.cx.neighbors.echo(Echo::Probe(answer));
        Err(ProbeAnswer.into())
    }

    fn pass_on<A: Address>(&mut self, datagram: &Datagram<A>) -> Handled {
        let hop = self.cx.client_hop(self.network, datagram.destination)?;
        let (frame, Datagram { source, destination, .. }) = (self.packet.head_mut(), *datagram);
        translate::addresses(&mut frame[datagram.start..], source, destination, Passage::Routed);
        ethernet::readdress(frame, hop, self.network.mac);
        Ok(Sent::Forwarded)
    }
}
