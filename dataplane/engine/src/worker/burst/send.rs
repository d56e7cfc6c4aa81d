//! Rewrites the packets whose backend the burst path has found. Whatever returns `None` here has
//! left its packet as it was.

use sidelane_api::config::{Mode, Protocol};

use super::parse::{Parsed, Parser};
use crate::Packet;
use crate::address::Address;
use crate::counters::Traffic;
use crate::lifetime::Signal;
use crate::snapshot::{Frontend, Hops, Listener, Network};
use crate::steer::Context;
use crate::table::{Meta, State};
use crate::wire::ethernet::{self, MacWord};
use crate::wire::ip::Layout;
use crate::wire::translate::{self, Passage};
use crate::wire::transport::{self, Flow};
use crate::wire::tunnel::{Tunnel, entropy};
use crate::worker::Scratch;
use crate::worker::general::client_hop;

/// A packet between the stages.
pub struct Staged<'p, P> {
    packet: &'p mut P,
    /// Its `refresh` is 0 for a packet that changes its flow's state, so that no entry is fresh.
    pub listener: Listener,
    length: u32,
    pub protocol: Protocol,
    pub index: u8,
}

impl<'p, P: Packet> Staged<'p, P> {
    #[inline(always)]
    pub fn new<A>(
        packet: &'p mut P,
        index: usize,
        parsed: &Parsed<A>,
        mut listener: Listener,
    ) -> Self {
        if !parsed.is_ordinary {
            listener.refresh = 0;
        }
        Self {
            packet,
            listener,
            length: parsed.length as u32,
            protocol: parsed.flow.protocol,
            index: index as u8,
        }
    }
}

/// What the later stages need for every packet, looked up once.
pub struct Sender<'a, A, const LINK: usize> {
    pub cx: &'a Context<'a>,
    pub scratch: &'a mut Scratch,
    parser: Parser<'a, A, LINK>,
    hops: Hops<'a>,
    addresses: &'a [Option<A>],
    traffic: Traffic<'a>,
    second: u64,
}

impl<'a, A: Address, const LINK: usize> Sender<'a, A, LINK> {
    #[inline(always)]
    pub fn new(cx: &'a Context<'a>, scratch: &'a mut Scratch, parser: Parser<'a, A, LINK>) -> Self {
        let backends = &cx.tables.backends;
        let (hops, addresses) = (backends.hops(A::FAMILY), backends.addresses());
        Self {
            cx,
            scratch,
            parser,
            hops,
            addresses,
            traffic: cx.counters.traffic(),
            second: cx.second,
        }
    }

    /// The entry's backend, if the entry is of this frontend and the packet changes nothing about it.
    #[inline(always)]
    pub fn hit(&self, Listener { frontend, refresh, .. }: Listener, meta: Meta) -> Option<u32> {
        meta.is_like(Meta::new(frontend, 0, State::Confirmed, self.second), refresh)
            .then_some(meta.backend())
    }

    #[inline(always)]
    pub fn frontend(&self, staged: &Staged<impl Packet>) -> Option<&'a Frontend> {
        self.cx.tables.index.frontend(staged.listener.frontend)
    }

    #[inline(always)]
    pub fn network(&self, staged: &Staged<impl Packet>) -> Option<&'a Network> {
        self.parser.network(staged.packet.head())
    }

    #[inline(always)]
    pub fn flow(&self, staged: &Staged<impl Packet>) -> Flow<A> {
        Parser::<A, LINK>::flow(staged.packet.head(), staged.protocol)
    }

    #[inline(always)]
    pub fn transport<'p>(&self, staged: &'p Staged<impl Packet>) -> &'p [u8] {
        &staged.packet.head()[Parser::<A, LINK>::TRANSPORT..]
    }

    #[inline(always)]
    pub fn signal(&self, staged: &Staged<impl Packet>) -> Signal {
        transport::signal(staged.protocol, self.transport(staged))
    }

    #[inline(always)]
    pub fn address(&self, backend: u32) -> Option<A> {
        *self.addresses.get(backend as usize)?
    }

    /// Whether NAT may forward the packet.
    #[inline(always)]
    pub fn has_hops_left(&self, staged: &Staged<impl Packet>) -> bool {
        staged.packet.head()[LINK + Layout::<A>::HOPS] > 1
    }

    /// Sends the packet in its listener's mode, which is not NAT.
    #[inline(always)]
    pub fn untranslated(&mut self, staged: &mut Staged<impl Packet>, backend: u32) -> Option<()> {
        if staged.listener.mode == Mode::Dsr {
            self.direct(staged, backend)
        } else {
            self.tunnelled(staged, backend)
        }
    }

    #[inline(always)]
    pub fn direct(&self, staged: &mut Staged<impl Packet>, backend: u32) -> Option<()> {
        self.finish(staged, self.network(staged)?, self.hops.get(backend)?, backend)
    }

    #[inline(always)]
    pub fn tunnelled(&mut self, staged: &mut Staged<impl Packet>, backend: u32) -> Option<()> {
        let (network, hop, mode) =
            (self.network(staged)?, self.hops.get(backend)?, staged.listener.mode);
        let gue_port = if mode == Mode::Gue { self.frontend(staged)?.gue_port } else { 0 };
        let tunnel = Tunnel {
            mode,
            source: network.of::<A>().source?,
            destination: self.address(backend)?,
            gue_port,
        };
        let length = staged.length as usize;
        if length + tunnel.overhead() > network.mtu {
            return None;
        }
        let entropy = if tunnel.uses_entropy() { entropy(&self.flow(staged)) } else { 0 };
        tunnel.wrap::<A>(staged.packet, LINK, length, entropy, || self.scratch.ids.next()).ok()?;
        self.finish(staged, network, hop, backend)
    }

    #[inline(always)]
    pub fn translated(
        &self,
        staged: &mut Staged<impl Packet>,
        backend: u32,
        to: &Flow<A>,
    ) -> Option<()> {
        let (network, hop) = (self.network(staged)?, self.hops.get(backend)?);
        self.translate(staged, to)?;
        self.finish(staged, network, hop, backend)
    }

    #[inline(always)]
    pub fn reply(&self, staged: &mut Staged<impl Packet>, to: &Flow<A>) -> Option<()> {
        let network = self.network(staged)?;
        let hop = client_hop(self.cx, network, to.destination).ok()?;
        self.translate(staged, to)?;
        ethernet::readdress(staged.packet.head_mut(), hop, network.mac);
        Some(())
    }

    #[inline(always)]
    fn translate(&self, staged: &mut Staged<impl Packet>, to: &Flow<A>) -> Option<()> {
        self.has_hops_left(staged).then(|| {
            let (datagram, payload) = (&mut staged.packet.head_mut()[LINK..], Layout::<A>::LEN);
            translate::flow(
                datagram,
                payload,
                to,
                Passage::Routed,
                staged.length as usize - payload,
            );
        })
    }

    #[inline(always)]
    fn finish(
        &self,
        staged: &mut Staged<impl Packet>,
        network: &Network,
        hop: MacWord,
        backend: u32,
    ) -> Option<()> {
        ethernet::readdress(staged.packet.head_mut(), hop, network.mac);
        self.traffic.count(backend, staged.length as usize);
        Some(())
    }
}
