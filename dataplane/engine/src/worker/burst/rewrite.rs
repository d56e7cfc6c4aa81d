//! Rewrites the packets whose backend the burst path has found. Whatever returns `None` here has
//! left its packet as it was.

use sidelane_api::config::{Mode, Protocol};

use super::class::PacketClass;
use super::crossing::{AnyArms, Arms, Crossing};
use super::notes::Notes;
use crate::Packet;
use crate::conntrack::Signal;
use crate::counters::Traffic;
use crate::snapshot::{BackendPool, Frontend, Hops, Lane, Listener, NetworkId};
use crate::steer::{Context, Plan, Rewrite, SteerState};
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
    notes: &'a mut Notes,
    pub class: &'a PacketClass<'a, A>,
    own: MacWord,
    hops: Hops<'a>,
    addresses: &'a [MaybeAddress<A>],
    tunnel_source: MaybeAddress<A>,
    /// That of the narrowest tunnel. The general path knows each one's.
    mtu: usize,
    /// Of the last reply, or packet of a service with two arms.
    crossing: Crossing<A>,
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
        notes: &'a mut Notes,
        class: &'a PacketClass<'a, A>,
        lane: Option<Lane>,
    ) -> Self {
        // For a while after translations have changed, entries are judged as if it were later. Those
        // from before then miss, and their next datagram is translated anew.
        let may_be_outdated = lane == Some(Lane::Nat) && class.template.protocol == Protocol::Udp;
        let earliest = if may_be_outdated { cx.tables.recheck_nat_until } else { 0 };
        let crossing = Crossing::new(cx, class.network, class.network);
        Self {
            cx,
            steering,
            ids,
            notes,
            class,
            own: crossing.own,
            hops: cx.tables.backends.hops(A::FAMILY),
            addresses: cx.tables.backends.addresses(),
            tunnel_source: crossing.tunnel_source,
            mtu: crossing.tunnel_mtu,
            crossing,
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
            self.frontend(staged).filter(|it| !(it.has_locality_or_affinity | it.is_guarded))?;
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

    /// Leaves a packet that has been steered, and can't be sent from here, to the general path.
    #[inline(always)]
    pub fn leave_steered(&mut self, staged: &StagedPacket<impl Packet>) -> Option<()> {
        std::hint::cold_path();
        self.notes.set_steered(staged.packet);
        Some(())
    }

    #[inline(always)]
    pub fn carry_out(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        plan: &Plan<A>,
    ) -> Option<()> {
        match &plan.rewrite {
            Rewrite::Nothing | Rewrite::Tunnel => {
                staged.listener = Listener::new(plan.frontend);
                self.untranslated::<AnyArms>(staged, plan.backend)
            }
            Rewrite::Nat(to) => self.translated::<AnyArms>(staged, plan.backend, to),
            Rewrite::NatReply(to) => self.reply(staged, plan.exit(), to),
            Rewrite::Reply => self.reply_from_vip(staged, plan.exit()),
        }
    }

    /// Sends the packet in its listener's mode, which is not NAT.
    #[inline(always)]
    pub fn untranslated<R: Arms>(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
    ) -> Option<()> {
        if staged.listener.has_mode(Mode::Dsr) {
            self.direct::<R>(staged, backend)
        } else {
            self.tunnelled::<R>(staged, backend)
        }
    }

    #[inline(always)]
    fn head_for(&mut self, network: NetworkId) -> Option<()> {
        if self.crossing.network != network {
            std::hint::cold_path();
            let to = self.cx.tables.networks.get(network)?;
            self.crossing = Crossing::new(self.cx, self.class.network, to);
        }
        Some(())
    }

    /// The next hop of a backend whose service has one arm.
    #[inline(always)]
    fn hop<R: Arms>(&self, backend: u32) -> Option<MacWord> {
        if R::ONE { self.hops.get(backend) } else { None }
    }

    /// The next hop of a backend whose service has two.
    #[inline(always)]
    fn hop_across<R: Arms>(&mut self, backend: u32) -> Option<MacWord> {
        if !R::TWO {
            return None;
        } else if R::ONE {
            std::hint::cold_path();
        }
        let (hop, network) = self.hops.with_network(backend)?;
        self.head_for(network).map(|()| hop)
    }

    #[inline(always)]
    fn cross<'p, const HOP: bool>(
        &mut self,
        staged: &'p mut StagedPacket<impl Packet>,
    ) -> Option<(&'p mut [u8], usize)> {
        self.crossing.enter::<HOP>(self.notes, staged.packet, self.link as usize, staged.length)
    }

    #[inline(always)]
    pub fn direct<R: Arms>(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
    ) -> Option<()> {
        if let Some(hop) = self.hop::<R>(backend) {
            return self.finish(staged.packet.head_mut(), staged.length, [hop, self.own], backend);
        }
        let (hop, length) = (self.hop_across::<R>(backend)?, staged.length);
        let (frame, _) = self.cross::<true>(staged)?;
        self.finish(frame, length, [hop, self.crossing.own], backend)
    }

    #[inline(always)]
    pub fn tunnelled<R: Arms>(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
    ) -> Option<()> {
        // Each arm gets code for headers of fixed sizes.
        if staged.listener.has_mode(Mode::Gre) {
            self.wrap::<R>(staged, backend, Mode::Gre, 0)
        } else if staged.listener.has_mode(Mode::Gue) {
            self.wrap::<R>(staged, backend, Mode::Gue, self.frontend(staged)?.gue_port)
        } else {
            self.wrap::<R>(staged, backend, Mode::Ipip, 0)
        }
    }

    #[inline(always)]
    fn wrap<R: Arms>(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        mode: Mode,
        gue_port: u16,
    ) -> Option<()> {
        let Some(hop) = self.hop::<R>(backend) else {
            let hop = self.hop_across::<R>(backend)?;
            return self.wrap_across(staged, (backend, hop), mode, gue_port);
        };
        let (source, destination) = (self.tunnel_source.get()?, self.address(backend)?);
        let tunnel = Tunnel { mode, source, destination, gue_port };
        if staged.length + tunnel.overhead() > self.mtu {
            return None;
        }
        let entropy = if tunnel.uses_entropy() { entropy(&self.flow(staged)) } else { 0 };
        self.send_through(staged, tunnel, (self.link(), entropy), [hop, self.own], backend)
    }

    #[inline(always)]
    fn wrap_across(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        (backend, hop): (u32, MacWord),
        mode: Mode,
        gue_port: u16,
    ) -> Option<()> {
        let (source, destination) = (self.crossing.tunnel_source.get()?, self.address(backend)?);
        let tunnel = Tunnel { mode, source, destination, gue_port };
        // Once the frame has another tag, nothing may fail.
        let room = tunnel.overhead() + ethernet::TAGGED - ethernet::UNTAGGED;
        if staged.length + tunnel.overhead() > self.crossing.tunnel_mtu
            || !staged.packet.prepend(room)
        {
            return None;
        }
        staged.packet.trim_front(room);
        let entropy = if tunnel.uses_entropy() { entropy(&self.flow(staged)) } else { 0 };
        let (_, link) = self.cross::<true>(staged)?;
        self.send_through(staged, tunnel, (link, entropy), [hop, self.crossing.own], backend)
    }

    #[inline(always)]
    fn send_through(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        tunnel: Tunnel<A>,
        (link, entropy): (usize, u32),
        macs: [MacWord; 2],
        backend: u32,
    ) -> Option<()> {
        let datagram = staged.packet.head().get(link..).filter(|_| tunnel.has_checksum());
        let sum = datagram.and_then(|datagram| sum_by_checksum(datagram, self.protocol));
        let next_id = || self.ids.next();
        let headers = tunnel.wrap::<A>(staged.packet, link, staged.length, entropy, sum, next_id);
        self.finish(headers.ok()?, staged.length, macs, backend)
    }

    #[inline(always)]
    pub fn translated<R: Arms>(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        backend: u32,
        to: &Flow<A>,
    ) -> Option<()> {
        if let Some(hop) = self.hop::<R>(backend) {
            let frame = staged.packet.head_mut();
            translate(frame, self.link(), staged.length, to)?;
            return self.finish(frame, staged.length, [hop, self.own], backend);
        }
        let (hop, length) = (self.hop_across::<R>(backend)?, staged.length);
        let (frame, link) = self.cross::<false>(staged)?;
        translate(frame, link, length, to)?;
        self.finish(frame, length, [hop, self.crossing.own], backend)
    }

    /// Sends a backend's packet under NAT to a client on `network`.
    #[inline(always)]
    pub fn reply(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        network: NetworkId,
        to: &Flow<A>,
    ) -> Option<()> {
        let (hop, link) = self.enter_network(staged, network, to.destination)?;
        let frame = staged.packet.head_mut();
        translate(frame, link, staged.length, to)?;
        ethernet::readdress(frame, hop, self.crossing.own);
        Some(())
    }

    #[inline(always)]
    fn reply_from_vip(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        network: NetworkId,
    ) -> Option<()> {
        let client = self.has_hops_left(staged).then(|| self.flow(staged).destination)?;
        let (hop, link) = self.enter_network(staged, network, client)?;
        let frame = staged.packet.head_mut();
        translate::pass_hop::<A>(&mut frame[link..]);
        ethernet::readdress(frame, hop, self.crossing.own);
        Some(())
    }

    /// Passes a packet on to a neighbour on another network, as a router does.
    #[inline(always)]
    pub fn route(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        network: NetworkId,
        hop: MacWord,
    ) -> Option<()> {
        self.head_for(network)?;
        let (frame, _) = self.cross::<true>(staged)?;
        ethernet::readdress(frame, hop, self.crossing.own);
        Some(())
    }

    /// The next hop towards a client, and the length of the frame's Ethernet header on its network.
    #[inline(always)]
    fn enter_network(
        &mut self,
        staged: &mut StagedPacket<impl Packet>,
        network: NetworkId,
        client: A,
    ) -> Option<(MacWord, usize)> {
        self.head_for(network)?;
        let network = if self.crossing.is_other {
            &self.cx.tables.networks[network]
        } else {
            self.class.network
        };
        Some((self.cx.client_hop(network, client).ok()?, self.cross::<false>(staged)?.1))
    }

    /// `macs` are the destination and the source.
    #[inline(always)]
    fn finish(
        &self,
        frame: &mut [u8],
        length: usize,
        macs: [MacWord; 2],
        backend: u32,
    ) -> Option<()> {
        ethernet::readdress(frame, macs[0], macs[1]);
        self.traffic.count(backend, length);
        Some(())
    }
}

#[inline(always)]
fn translate<A: Address>(frame: &mut [u8], link: usize, length: usize, to: &Flow<A>) -> Option<()> {
    let (datagram, payload) = (frame.get_mut(link..)?, Layout::<A>::LEN);
    // One check of the length here stands for all that follow.
    if datagram.get(..payload + transport::UDP_HEADER)?[Layout::<A>::HOPS] <= 1 {
        return None;
    }
    translate::flow(datagram, payload, to, Passage::Routed, length - payload);
    Some(())
}
