//! What steering decides for a packet: its backend, its rewrite, its network and its next hop.

use super::{Context, Stop};
use crate::DropReason;
use crate::neighbor_table::Neighbor;
use crate::snapshot::{Frontend, Network, NetworkId, NextHop};
use crate::wire::address::Address;
use crate::wire::ethernet::MacWord;
use crate::wire::transport::Flow;

#[derive(Clone, Copy)]
pub struct Plan<'a, A> {
    pub frontend: &'a Frontend,
    /// 0 for a reply from a VIP, which any backend may have sent.
    pub backend: u32,
    pub rewrite: Rewrite<A>,
}

/// What changes in a packet besides its MACs.
#[derive(Clone, Copy)]
pub enum Rewrite<A> {
    Nothing,
    /// It is wrapped as the frontend's mode has it.
    Tunnel,
    /// A client's packet under NAT becomes one of this flow.
    Nat(Flow<A>),
    /// A backend's packet does, and goes to the client.
    NatReply(Flow<A>),
    /// A backend's packet from a VIP goes to its destination.
    Reply,
}

impl<'a, A: Address> Plan<'a, A> {
    /// For a frontend without NAT.
    #[inline(always)]
    pub fn untranslated(frontend: &'a Frontend, backend: u32) -> Self {
        let rewrite = if frontend.mode.is_tunnel() { Rewrite::Tunnel } else { Rewrite::Nothing };
        Self { frontend, backend, rewrite }
    }

    /// Under NAT, the flow that the packet becomes.
    #[inline(always)]
    pub fn translation(&self) -> Option<Flow<A>> {
        match self.rewrite {
            Rewrite::Nat(to) | Rewrite::NatReply(to) => Some(to),
            Rewrite::Nothing | Rewrite::Tunnel | Rewrite::Reply => None,
        }
    }

    /// Whether it is a backend's packet.
    pub fn is_reply(&self) -> bool {
        matches!(self.rewrite, Rewrite::NatReply(_) | Rewrite::Reply)
    }

    /// The network by which the packet leaves.
    pub fn exit(&self) -> NetworkId {
        if self.is_reply() { self.frontend.network } else { self.frontend.backend_network }
    }
}

impl Context<'_> {
    /// The MAC to which a packet with this plan goes, that came addressed to `destination`.
    pub fn next_hop<A: Address>(&self, plan: &Plan<A>, destination: A) -> Result<MacWord, Stop> {
        let network = &self.tables.networks[plan.exit()];
        match plan.rewrite {
            Rewrite::NatReply(to) => self.client_hop(network, to.destination),
            Rewrite::Reply => self.client_hop(network, destination),
            _ => self.backend_hop(network.id, plan.backend, A::FAMILY),
        }
    }

    /// The MAC to which the network's routes send a packet for this address.
    #[inline(always)]
    pub fn client_hop<A: Address>(&self, network: &Network, client: A) -> Result<MacWord, Stop> {
        let address = network.of().next_hop(client).ok_or(DropReason::NoRoute)?.into();
        self.neighbor_hop(Neighbor { network: network.id, address })
    }

    #[inline(always)]
    fn neighbor_hop(&self, neighbor: Neighbor) -> Result<MacWord, Stop> {
        self.neighbors.mac(neighbor).ok_or(Stop::Neighbor(neighbor))
    }

    /// The MAC to which a backend's flows of one family go.
    pub fn backend_hop(
        &self,
        network: NetworkId,
        backend: u32,
        family: usize,
    ) -> Result<MacWord, Stop> {
        if let Some((mac, _)) = self.tables.backends.hops(family).with_network(backend) {
            return Ok(mac);
        }
        let target = self.tables.backend(backend).and_then(|(_, backend)| backend.targets[family]);
        match target.ok_or(DropReason::NoBackend)?.next_hop {
            NextHop::Fixed(mac) => Ok(mac.into()),
            // Only the newest snapshot's copy is kept current, and not for a backend that is down.
            NextHop::Neighbor(address) => self.neighbor_hop(Neighbor { network, address }),
        }
    }
}
