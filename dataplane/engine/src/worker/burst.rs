//! The burst path: packets without options, extension headers or fragments, whose next hop is known.
//!
//! It works in stages, so that a burst's cache misses overlap: prefetch the headers; parse, hash and
//! prefetch the buckets; forward the hits; settle the flows that need more than a look at one
//! bucket. A packet that it can't finish is left as it came, for the general path.

use std::marker::PhantomData;
use std::net::{Ipv4Addr, Ipv6Addr};

use arrayvec::ArrayVec;
use sidelane_api::config::{Mode, Protocol};

use super::general::client_hop;
use super::{BURST, Scratch};
use crate::Packet;
use crate::address::Address;
use crate::records::Tagged;
use crate::snapshot::{Lane, Listener, Network, NetworkId, PortNetworks};
use crate::steer::{self, Context, Course, flow, nat};
use crate::table::{Meta, Place, State};
use crate::wire::ethernet::{self, MacWord, TAGGED, UNTAGGED};
use crate::wire::ip::{self, Layout};
use crate::wire::translate::{self, Passage};
use crate::wire::transport::{self, Flow, Ports};
use crate::wire::tunnel::{Tunnel, entropy};
use crate::wire::{array, be16, be32, sctp, tcp};

/// The packets that go through the stages together.
const BATCH: usize = 64;

/// The packets of a burst that are left for the general path. Any beyond [`BURST`] are.
#[derive(Clone, Copy)]
pub struct Left([u64; BURST / BATCH]);

impl Left {
    pub fn contains(&self, index: usize) -> bool {
        self.0.get(index / BATCH).is_none_or(|batch| batch >> (index % BATCH) & 1 == 1)
    }

    #[inline(always)]
    pub fn count(&self, packets: usize) -> usize {
        self.0.iter().map(|batch| batch.count_ones() as usize).sum::<usize>()
            + packets.saturating_sub(BURST)
    }
}

#[inline(always)]
pub fn forward<P: Packet>(
    cx: &Context,
    scratch: &mut Scratch,
    port: usize,
    packets: &mut [P],
) -> Left {
    let networks = cx.tables.networks.port(port);
    let mut left = Left([0; _]);
    for (batch, left) in packets.chunks_mut(BATCH).zip(&mut left.0) {
        batch.iter().for_each(P::prefetch);
        *left = u64::MAX >> (BATCH - batch.len());
        if networks.id(0) != NetworkId::NONE {
            *left = Pass::<Ipv4Addr, UNTAGGED>::run(cx, scratch, networks, batch, 0..batch.len());
        }
        if *left != 0 {
            *left = Pass::<Ipv6Addr, UNTAGGED>::run(cx, scratch, networks, batch, Bits(*left));
        }
        if *left != 0 {
            *left = Pass::<Ipv4Addr, TAGGED>::run(cx, scratch, networks, batch, Bits(*left));
        }
        if *left != 0 {
            *left = Pass::<Ipv6Addr, TAGGED>::run(cx, scratch, networks, batch, Bits(*left));
        }
    }
    left
}

/// The positions of a word's set bits.
struct Bits(u64);

impl Iterator for Bits {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let position = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(position)
    }
}

/// What the first stage learned of a packet.
#[derive(Clone, Copy)]
struct Staged<'a, A> {
    index: usize,
    network: &'a Network,
    flow: Flow<A>,
    /// Of the IP datagram.
    length: usize,
    /// Whether it leaves its flow's state alone.
    is_ordinary: bool,
    /// `None` for what may be a reply under NAT.
    listener: Option<Listener>,
}

/// The stages for one family, behind `LINK` bytes of Ethernet header.
struct Pass<'a, A, const LINK: usize> {
    cx: &'a Context<'a>,
    networks: &'a PortNetworks,
    untagged: Option<&'a Network>,
    family: PhantomData<A>,
}

impl<'a, A: Address, const LINK: usize> Pass<'a, A, LINK> {
    const TRANSPORT: usize = LINK + Layout::<A>::LEN;

    /// Returns a bit for each of the `chosen` packets that it did not forward.
    #[inline(never)]
    fn run<P: Packet>(
        cx: &'a Context<'a>,
        scratch: &mut Scratch,
        networks: &'a PortNetworks,
        packets: &mut [P],
        chosen: impl Iterator<Item = usize>,
    ) -> u64 {
        let pass = Self {
            cx,
            networks,
            untagged: cx.tables.networks.get(networks.id(0)),
            family: PhantomData,
        };
        let mut left = 0;
        let mut direct = ArrayVec::<(Staged<A>, Place<Tagged<A>, ()>), BATCH>::new();
        let mut others = ArrayVec::<Staged<A>, BATCH>::new();
        for index in chosen {
            match pass.parse(index, packets[index].head()) {
                Some(
                    staged @ Staged {
                        listener: Some(listener @ Listener { lane: Lane::Direct, .. }),
                        ..
                    },
                ) => {
                    let place = flow::place(cx, listener.frontend, &staged.flow);
                    place.prefetch();
                    direct.push((staged, place));
                }
                Some(staged) => {
                    pass.prefetch(&staged, false);
                    others.push(staged);
                }
                None => left |= 1 << index,
            }
        }

        let mut unsettled = ArrayVec::<&Staged<A>, BATCH>::new();
        for (staged, place) in &direct {
            let sent = staged.listener.zip(place.peek()).and_then(|(listener, (meta, ()))| {
                pass.is_hit(staged, listener, meta).then_some(())?;
                pass.send_direct(&mut packets[staged.index], staged, meta.backend())
            });
            if sent.is_none() {
                place.prefetch_overflow();
                unsettled.push(staged);
            }
        }
        for staged in &others {
            if pass.forward_hit(scratch, &mut packets[staged.index], staged).is_none() {
                pass.prefetch(staged, true);
                unsettled.push(staged);
            }
        }
        for staged in unsettled {
            if pass.settle(scratch, &mut packets[staged.index], staged).is_none() {
                left |= 1 << staged.index;
            }
        }
        left
    }

    #[inline(always)]
    fn parse(&self, index: usize, frame: &[u8]) -> Option<Staged<'a, A>> {
        let headers = frame.get(..Self::TRANSPORT + transport::UDP_HEADER)?;
        let network = match LINK {
            UNTAGGED => self.untagged?,
            _ if be16(headers, 12) != ethernet::VLAN => return None,
            _ => self
                .cx
                .tables
                .networks
                .get(self.networks.id(ethernet::vlan_of(be16(headers, 14))))?,
        };
        let header = &headers[LINK..];
        let length = Layout::<A>::total_length(header);
        if be16(headers, LINK - 2) != Layout::<A>::ETHERTYPE
            || !network.accepts(MacWord(u64::from_le_bytes(array(headers, 0))))
            || !Layout::<A>::is_plain(header)
        {
            return None;
        }
        let payload = frame.get(Self::TRANSPORT..LINK + length)?;
        let has_header = |protocol| payload.len() >= transport::least_length(protocol);
        let (protocol, is_ordinary) = match header[Layout::<A>::PROTOCOL] {
            ip::UDP if has_header(Protocol::Udp) => (Protocol::Udp, true),
            ip::TCP if has_header(Protocol::Tcp) => (Protocol::Tcp, tcp::is_ordinary(payload)),
            ip::SCTP if has_header(Protocol::Sctp) && sctp::is_ordinary(payload) => {
                (Protocol::Sctp, true)
            }
            _ => return None,
        };
        let (source, destination) =
            (A::read(&header[Layout::<A>::SOURCE..]), A::read(&header[Layout::<A>::DESTINATION..]));
        let flow =
            Flow { source, destination, ports: Ports::read(&headers[Self::TRANSPORT..]), protocol };
        let listener = self.cx.tables.index.listeners().get(
            network.id,
            destination,
            protocol,
            flow.ports.destination(),
        );
        if listener.is_none()
            && (protocol == Protocol::Sctp || !self.cx.tables.index.nat(network.id).any)
        {
            return None;
        }
        Some(Staged { index, network, flow, length, is_ordinary, listener })
    }

    /// Prefetches the packet's first bucket, or those behind it.
    #[inline(always)]
    fn prefetch(&self, staged: &Staged<A>, overflow: bool) {
        let (cx, flow) = (self.cx, &staged.flow);
        macro_rules! prefetch {
            ($place:expr) => {
                if overflow { $place.prefetch_overflow() } else { $place.prefetch() }
            };
        }
        match staged.listener.map(|listener| (listener.lane, listener.frontend)) {
            Some((Lane::Direct | Lane::Tunnel, frontend)) => {
                prefetch!(flow::place(cx, frontend, flow))
            }
            Some((Lane::Nat, frontend)) => prefetch!(nat::place(cx, frontend, flow)),
            Some((Lane::Sctp | Lane::SctpNat, frontend)) => {
                prefetch!(steer::sctp::place(cx, frontend, flow))
            }
            Some((Lane::Stateless, _)) => {}
            None => prefetch!(nat::reply_place(cx, staged.network.id, &flow.reversed())),
        }
    }

    /// Whether the entry is the flow's, and the packet changes nothing about it.
    #[inline(always)]
    fn is_hit(&self, staged: &Staged<A>, listener: Listener, meta: Meta) -> bool {
        staged.is_ordinary
            & meta.is_like(
                Meta::new(listener.frontend, 0, State::Confirmed, self.cx.second),
                listener.refresh,
            )
    }

    #[inline(always)]
    fn forward_hit(
        &self,
        scratch: &mut Scratch,
        packet: &mut impl Packet,
        staged: &Staged<A>,
    ) -> Option<()> {
        let (cx, flow) = (self.cx, &staged.flow);
        let Some(listener) = staged.listener else {
            let (meta, client) =
                nat::reply_place(cx, staged.network.id, &flow.reversed()).peek()?;
            let frontend = cx.tables.index.frontend(meta.owner())?;
            cx.tables
                .backends
                .place(meta.backend())
                .filter(|_| self.is_hit(staged, Listener::new(frontend, true), meta))?;
            return self.send_translated(
                packet,
                staged,
                &nat::reply_course(frontend, meta.backend(), client),
            );
        };
        let hit = |meta| self.is_hit(staged, listener, meta).then_some(meta.backend());
        let backend = match listener.lane {
            Lane::Direct | Lane::Tunnel => hit(flow::place(cx, listener.frontend, flow).peek()?.0)?,
            Lane::Nat => {
                let (meta, source) = nat::place(cx, listener.frontend, flow).peek()?;
                hit(meta)?;
                let course =
                    nat::course(cx, cx.tables.index.frontend(listener.frontend)?, meta, source)
                        .ok()?;
                return self.send_translated(packet, staged, &course);
            }
            Lane::Sctp => {
                let (meta, association) = steer::sctp::place(cx, listener.frontend, flow).peek()?;
                hit(meta).filter(|_| {
                    association.server_tag == be32(packet.head(), Self::TRANSPORT + sctp::TAG)
                })?
            }
            Lane::SctpNat => return None,
            Lane::Stateless => {
                cx.choose(cx.tables.index.frontend(listener.frontend)?, flow).ok()?
            }
        };
        self.send(scratch, packet, staged, listener, backend)
    }

    /// Steers a packet as the general path would.
    #[inline(always)]
    fn settle(
        &self,
        scratch: &mut Scratch,
        packet: &mut impl Packet,
        staged: &Staged<A>,
    ) -> Option<()> {
        let (cx, flow) = (self.cx, &staged.flow);
        let signal = transport::signal(flow.protocol, &packet.head()[Self::TRANSPORT..]);
        let Some(listener) = staged.listener else {
            return self.send_translated(
                packet,
                staged,
                &nat::from_backend(cx, staged.network.id, flow, Some(signal)).ok()??,
            );
        };
        let frontend = cx.tables.index.frontend(listener.frontend)?;
        match listener.lane {
            Lane::Direct | Lane::Tunnel => self.send(
                scratch,
                packet,
                staged,
                listener,
                flow::track(cx, frontend, flow, signal).ok()?,
            ),
            Lane::Nat if packet.head()[LINK + Layout::<A>::HOPS] > 1 => self.send_translated(
                packet,
                staged,
                &nat::from_client(cx, &mut scratch.ports, frontend, flow, signal).ok()?,
            ),
            _ => None,
        }
    }

    #[inline(always)]
    fn send(
        &self,
        scratch: &mut Scratch,
        packet: &mut impl Packet,
        staged: &Staged<A>,
        listener: Listener,
        backend: u32,
    ) -> Option<()> {
        if listener.mode == Mode::Dsr {
            return self.send_direct(packet, staged, backend);
        }
        let tables = self.cx.tables;
        let hop = tables.backends.hops(A::FAMILY).get(backend)?;
        let gue_port = if listener.mode == Mode::Gue {
            tables.index.frontend(listener.frontend)?.gue_port
        } else {
            0
        };
        let (source, destination) =
            (staged.network.of::<A>().source?, tables.backends.address(backend)?);
        let tunnel = Tunnel { mode: listener.mode, source, destination, gue_port };
        (staged.length + tunnel.overhead() <= staged.network.mtu).then_some(())?;
        tunnel
            .wrap::<A>(packet, LINK, staged.length, entropy(&staged.flow), || scratch.ids.next())
            .ok()?;
        self.finish(packet, staged, hop, backend);
        Some(())
    }

    #[inline(always)]
    fn send_direct(
        &self,
        packet: &mut impl Packet,
        staged: &Staged<A>,
        backend: u32,
    ) -> Option<()> {
        self.finish(packet, staged, self.cx.tables.backends.hops(A::FAMILY).get(backend)?, backend);
        Some(())
    }

    #[inline(always)]
    fn send_translated(
        &self,
        packet: &mut impl Packet,
        staged: &Staged<A>,
        course: &Course<A>,
    ) -> Option<()> {
        let to = course.translation?;
        let hop = match course.is_reply {
            true => client_hop(self.cx, staged.network, to.destination).ok()?,
            false => self.cx.tables.backends.hops(A::FAMILY).get(course.backend)?,
        };
        let datagram = &mut packet.head_mut()[LINK..];
        (datagram[Layout::<A>::HOPS] > 1).then_some(())?;
        translate::flow(datagram, Layout::<A>::LEN, &to, Passage::Routed, 0);
        if course.is_reply {
            ethernet::readdress(packet.head_mut(), hop, staged.network.mac);
        } else {
            self.finish(packet, staged, hop, course.backend);
        }
        Some(())
    }

    #[inline(always)]
    fn finish(&self, packet: &mut impl Packet, staged: &Staged<A>, hop: MacWord, backend: u32) {
        ethernet::readdress(packet.head_mut(), hop, staged.network.mac);
        self.cx.counters.traffic().count(backend, staged.length);
    }
}
