//! Puts a packet of the burst path on the network by which it leaves.

use super::notes::Notes;
use crate::Packet;
use crate::snapshot::{Network, NetworkId};
use crate::steer::Context;
use crate::wire::address::{Address, MaybeAddress};
use crate::wire::ethernet::{self, MacWord};
use crate::wire::ip::Layout;

/// The services for which a piece of code is made. The vector kernels' loops are so tight that a branch
/// for the others would cost a tenth, even if it were never taken.
pub trait Arms {
    const ONE: bool;
    const TWO: bool;
}

pub struct Only<const TWO_ARMS: bool>;
pub struct AnyArms;

impl<const TWO_ARMS: bool> Arms for Only<TWO_ARMS> {
    const ONE: bool = !TWO_ARMS;
    const TWO: bool = TWO_ARMS;
}

impl Arms for AnyArms {
    const ONE: bool = true;
    const TWO: bool = true;
}

/// What a packet needs of that network. A pass keeps the last one at hand.
#[derive(Clone, Copy)]
pub struct Crossing<A> {
    pub network: NetworkId,
    /// False for the network that the packet came from.
    pub is_other: bool,
    pub own: MacWord,
    pub tunnel_source: MaybeAddress<A>,
    /// That of the narrowest tunnel. The general path knows each one's.
    pub tunnel_mtu: usize,
    mtu: usize,
    vlan: Option<u16>,
    /// Unless it is the one that the packet came from.
    port: Option<usize>,
}

impl<A: Address> Crossing<A> {
    #[inline(always)]
    pub fn new(cx: &Context, from: &Network, to: &Network) -> Self {
        Self {
            network: to.id,
            is_other: to.id != from.id,
            own: to.mac,
            tunnel_source: to.of::<A>().source.into(),
            tunnel_mtu: cx.neighbors.path_mtus.narrowest(to),
            mtu: to.mtu,
            vlan: to.config.vlan,
            port: (to.port != from.port).then_some(to.port),
        }
    }

    /// Gives a frame its new VLAN and port, and returns the length of its Ethernet header, which was
    /// `link`. `None`, with nothing changed, if a router would have to do more than pass it on.
    #[inline(always)]
    pub fn enter(
        &self,
        notes: &mut Notes,
        packet: &mut impl Packet,
        link: usize,
        length: usize,
    ) -> Option<usize> {
        if !self.is_other {
            return Some(link);
        }
        if length > self.mtu || *packet.head().get(link + Layout::<A>::HOPS)? <= 1 {
            return None;
        }
        let link = ethernet::retag(packet, link, self.vlan)?;
        if let Some(port) = self.port {
            notes.set_exit(packet, port);
        }
        Some(link)
    }
}
