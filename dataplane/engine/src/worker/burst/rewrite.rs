//! Rewrites the packets whose backend the burst path has found. Whatever returns `None` here has
//! left its packet as it was.

use sidelane_api::config::{Mode, Protocol};

use super::class::PacketClass;
use crate::Packet;
use crate::conntrack::Signal;
use crate::counters::Traffic;
use crate::snapshot::{BackendPool, Frontend, Hops, Lane, Listener};
use crate::steer::{Context, SteerState};
use crate::table::Meta;
use crate::wire::address::{Address, MaybeAddress};
use crate::wire::ethernet::{self, MacWord};
use crate::wire::ip::Layout;
use crate::wire::tcp;
use crate::wire::template::EthernetLength;
use crate::wire::translate::{self, Passage};
use crate::wire::transport::{self, Flow};
use crate::wire::tunnel::{Tunnel, entropy, sum_by_checksum};
use crate::worker::DatagramIds;

/// A packet between the stages.
pub struct StagedPacket<'p, P> {
    pub packet: &'p mut P,
    pub listener: Listener,
    /// Of the IP datagram.
    pub length: usize,
}

/// What the later stages need for every packet, looked up once.
pub struct Rewriter<'a, A> {
    pub cx: &'a Context<'a>,
    pub steering: &'a mut SteerState,
    ids: &'a mut DatagramIds,
    pub class: &'a PacketClass<'a, A>,
    own: MacWord,
    hops: Hops<'a>,
    addresses: &'a [MaybeAddress<A>],
    tunnel_source: MaybeAddress<A>,
    /// That of the narrowest tunnel. The general path knows each one's.
    mtu: usize,
    traffic: Traffic<'a>,
    /// At which a hit has to be fresh.
    pub second: u64,
    link: EthernetLength,
    pub protocol: Protocol,
}

impl<'a, A: Address> Rewriter<'a, A> {
    #[inline(always)]
    pub fn new(
        cx: &'a Context<'a>,
        steering: &'a mut SteerState,
        ids: &'a mut DatagramIds,
        class: &'a PacketClass<'a, A>,
        lane: Option<Lane>,
    ) -> Self {
        // For a while after translations have changed, entries are judged as if it were later. Those
        // from before then miss, and their next datagram is translated anew.
        let may_be_outdated = lane == Some(Lane::Nat) && class.template.protocol == Protocol::Udp;
        let earliest = if may_be_outdated { cx.tables.recheck_nat_until } else { 0 };
        Self {
            cx,
            steering,
            ids,
            class,
            own: class.network.mac,
            hops: cx.tables.backends.hops(A::FAMILY),
            addresses: cx.tables.backends.addresses(),
            tunnel_source: class.network.of::<A>().source.into(),
            mtu: cx.neighbors.path_mtus.narrowest(class.network),
            traffic: cx.counters.traffic(),
            second: cx.second.max(earliest),
            link: class.template.link,
            protocol: class.template.protocol,
        }
    }

    #[inline(always)]
    fn link(&self) -> usize {
        self.link as usize
    }

    /// Whether the backends' MACs and counters are too many to stay in the core's caches.
    #[inline(always)]
    pub fn has_many_backends(&self) -> bool {
        self.addresses.len() > 4096
    }

    #[inline(always)]
    pub fn prefetch(&self, backend: u32) {
        self.hops.prefetch(backend);
        self.traffic.prefetch(backend);
    }

    /// The entry's backend, if the entry is the listener's and the packet changes nothing about it.
    #[inline(always)]
    pub fn hit(
        &self,
        staged: &StagedPacket<impl Packet>,
        listener: Listener,
        meta: Meta,
    ) -> Option<u32> {
        (listener.is_fresh(meta, self.second) && self.is_ordinary(staged)).then_some(meta.backend())
    }

    /// Whether the packet is anything but a TCP segment that opens or closes.
    #[inline(always)]
    pub fn is_ordinary(&self, staged: &StagedPacket<impl Packet>) -> bool {
        self.protocol != Protocol::Tcp || tcp::is_ordinary(self.transport(staged))
    }

    #[inline(always)]
    pub fn frontend(&self, staged: &StagedPacket<impl Packet>) -> Option<&'a Frontend> {
        self.cx.tables.index.frontend(staged.listener.frontend())
    }

    #[inline(always)]
    pub fn flow(&self, staged: &StagedPacket<impl Packet>) -> Flow<A> {
        self.class.template.flow(staged.packet.head())
    }

    /// The backends that the packet's flow may get and its hash, if that alone decides.
    #[inline(always)]
    pub fn hash(&self, staged: &StagedPacket<impl Packet>) -> Option<(&'a BackendPool, u64)> {
        let frontend =
            self.frontend(staged).filter(|frontend| !frontend.has_locality_or_affinity)?;
        let service = self.cx.tables.service(frontend.service);
        Some((&service.pool, service.hash(&self.flow(staged))))
    }

    #[inline(always)]
    pub fn transport<'p>(&self, staged: &'p StagedPacket<impl Packet>) -> &'p [u8] {
        &staged.packet.head()[self.link() + Layout::<A>::LEN..]
    }

    #[inline(always)]
    pub fn signal(&self, staged: &StagedPacket<impl Packet>) -> Signal {
        transport::signal(self.protocol, self.transport(staged))
    }

    #[inline(always)]
    pub fn address(&self, backend: u32) -> Option<A> {
        self.addresses.get(backend as usize)?.get()
    }

    /// Whether NAT may forward the packet.
    #[inline(always)]
    pub fn has_hops_left(&self, staged: &StagedPacket<impl Packet>) -> bool {
        staged.packet.head()[self.link() + Layout::<A>::HOPS] > 1
    }

    /// Whether the packet fits its listener's tunnel on every path.
    #[inline(always)]
    pub fn fits_tunnel(&self, staged: &StagedPacket<impl Packet>) -> bool {
        let mode = [Mode::Gre, Mode::Gue].into_iter().find(|&it| staged.listener.has_mode(it));
        staged.length + Tunnel::<A>::overhead_in(mode.unwrap_or(Mode::Ipip)) <= self.mtu
    }

    /// Sends the packet in its listener's mode, which is not NAT.
    #[inline(always)]
    pub fn untranslated(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
    ) -> Option<()> {
        if staged.listener.has_mode(Mode::Dsr) {
            self.direct(staged, backend)
        } else {
            self.tunnelled(staged, backend)
        }
    }

    #[inline(always)]
    pub fn direct(&self, staged: &mut StagedPacket<impl Packet>, backend: u32) -> Option<()> {
        let hop = self.hops.get(backend)?;
        self.finish(staged.packet.head_mut(), staged.length, hop, backend)
    }

    #[inline(always)]
    pub fn tunnelled(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
    ) -> Option<()> {
        // Each arm gets code for headers of fixed sizes.
        if staged.listener.has_mode(Mode::Gre) {
            self.wrap(staged, backend, Mode::Gre, 0)
        } else if staged.listener.has_mode(Mode::Gue) {
            self.wrap(staged, backend, Mode::Gue, self.frontend(staged)?.gue_port)
        } else {
            self.wrap(staged, backend, Mode::Ipip, 0)
        }
    }

    #[inline(always)]
    fn wrap(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        mode: Mode,
        gue_port: u16,
    ) -> Option<()> {
        let hop = self.hops.get(backend)?;
        let tunnel = Tunnel {
            mode,
            source: self.tunnel_source.get()?,
            destination: self.address(backend)?,
            gue_port,
        };
        if staged.length + tunnel.overhead() > self.mtu {
            return None;
        }
        let entropy = if tunnel.uses_entropy() { entropy(&self.flow(staged)) } else { 0 };
        let (link, protocol) = (self.link(), self.protocol);
        let datagram = staged.packet.head().get(link..).filter(|_| tunnel.has_checksum());
        let sum = datagram.and_then(|datagram| sum_by_checksum(datagram, protocol));
        let next_id = || self.ids.next();
        let headers = tunnel.wrap::<A>(staged.packet, link, staged.length, entropy, sum, next_id);
        self.finish(headers.ok()?, staged.length, hop, backend)
    }

    #[inline(always)]
    pub fn translated(
        &self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        to: &Flow<A>,
    ) -> Option<()> {
        let (hop, frame) = (self.hops.get(backend)?, staged.packet.head_mut());
        self.translate(frame, staged.length, to)?;
        self.finish(frame, staged.length, hop, backend)
    }

    #[inline(always)]
    pub fn reply(&self, staged: &mut StagedPacket<impl Packet>, to: &Flow<A>) -> Option<()> {
        let hop = self.cx.client_hop(self.class.network, to.destination).ok()?;
        let frame = staged.packet.head_mut();
        self.translate(frame, staged.length, to)?;
        ethernet::readdress(frame, hop, self.own);
        Some(())
    }

    #[inline(always)]
    fn translate(&self, frame: &mut [u8], length: usize, to: &Flow<A>) -> Option<()> {
        let (datagram, payload) = (frame.get_mut(self.link()..)?, Layout::<A>::LEN);
        // One check of the length here stands for all that follow.
        if datagram.get(..payload + transport::UDP_HEADER)?[Layout::<A>::HOPS] <= 1 {
            return None;
        }
        translate::flow(datagram, payload, to, Passage::Routed, length - payload);
        Some(())
    }

    #[inline(always)]
    fn finish(&self, frame: &mut [u8], length: usize, hop: MacWord, backend: u32) -> Option<()> {
        ethernet::readdress(frame, hop, self.own);
        self.traffic.count(backend, length);
        Some(())
    }
}
