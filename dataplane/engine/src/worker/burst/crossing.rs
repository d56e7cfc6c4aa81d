//! Puts a packet of the burst path on the network by which it leaves.

use super::notes::Notes;
use crate::Packet;
use crate::snapshot::{Network, NetworkId};
use crate::steer::Context;
use crate::wire::address::{Address, MaybeAddress};
use crate::wire::ethernet::{self, MacWord};
use crate::wire::ip::Layout;
use crate::wire::translate;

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

    /// Gives a frame its new VLAN and port. Returns it with the length of its Ethernet header, which was
    /// `link`. With `HOP`, it lowers the TTL too. `None`, with nothing changed, if a router would have
    /// to do more than pass the packet on.
    #[inline(always)]
    pub fn enter<'p, const HOP: bool>(
        &self,
        notes: &mut Notes,
        packet: &'p mut impl Packet,
        link: usize,
        length: usize,
    ) -> Option<(&'p mut [u8], usize)> {
        if !self.is_other {
            return Some((packet.head_mut(), link));
        }
        if length > self.mtu || *packet.head().get(link + Layout::<A>::HOPS)? <= 1 {
            return None;
        }
        // Each arm gets code for a header of fixed size.
        let pass = |frame: &'p mut [u8], link: usize| {
            if HOP {
                translate::pass_hop::<A>(&mut frame[link..]);
            }
            Some((frame, link))
        };
        let Some(vlan) = self.vlan else {
            self.note_exit(notes, packet);
            return pass(ethernet::untag(packet, link), ethernet::UNTAGGED);
        };
        let priority = ethernet::room_for_tag(packet, link)?;
        self.note_exit(notes, packet);
        let frame = packet.head_mut();
        ethernet::set_tag(frame, priority | vlan);
        pass(frame, ethernet::TAGGED)
    }

    #[inline(always)]
    fn note_exit(&self, notes: &mut Notes, packet: &impl Packet) {
        if let Some(port) = self.port {
            notes.set_exit(packet, port);
        }
    }
}
