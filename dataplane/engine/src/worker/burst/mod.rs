//! The burst path: packets without options, extension headers or fragments, whose next hop is known.
//!
//! The packets of a burst that are alike (in network, family, protocol and lane) go through a pass
//! of their own, whose loops then have nothing to decide. A pass works in stages, so that the cache
//! misses overlap: parse, hash and prefetch the buckets; forward the hits; settle the flows that
//! need more than a look at one bucket. A packet that no pass can finish is left as it came, for
//! the general path.

mod lanes;
mod send;
mod settle;
mod shape;
mod wide;

use std::net::{Ipv4Addr, Ipv6Addr};

use arrayvec::ArrayVec;
use lanes::{ByClient, Handler, Prefetch};
use send::{Sender, Staged};
use settle::{LEAD, settle};
use shape::Shape;
use sidelane_api::config::Protocol;
pub use wide::{Avx512, Findings};
use wide::{Frames, Search};

use super::{BURST, Scratch, general};
use crate::Packet;
use crate::address::Address;
use crate::snapshot::{Lane, Listener};
use crate::steer::Context;
use crate::table::prefetch;
use crate::wire::ethernet;

/// The packets that go through the stages together: enough to cover a miss to memory, and few
/// enough for their headers and buckets to stay in the first-level cache.
const BATCH: usize = 128;
/// How many packets ahead a pass loads headers, and buckets. Loads that are spread out so go on
/// beside the computing, where a run of them would stall it.
const HEADERS_AHEAD: usize = 12;
const BUCKETS_AHEAD: usize = 24;

/// The packets of a burst that are left for the general path. Any beyond [`BURST`] are.
#[derive(Clone, Copy)]
pub struct Left([u128; BURST / BATCH]);

impl Left {
    pub fn contains(&self, index: usize) -> bool {
        self.0.get(index / BATCH).is_none_or(|batch| batch >> (index % BATCH) & 1 == 1)
    }

    #[inline(always)]
    pub fn count(&self, packets: usize) -> usize {
        let within: u32 = self.0.iter().map(|batch| batch.count_ones()).sum();
        within as usize + packets.saturating_sub(BURST)
    }
}

type List<T> = ArrayVec<T, BATCH>;

#[inline(always)]
pub fn forward<P: Packet>(
    cx: &Context,
    scratch: &mut Scratch,
    port: usize,
    packets: &mut [P],
) -> Left {
    let mut left = Left([0; _]);
    for (packets, left) in packets.chunks_mut(BATCH).zip(&mut left.0) {
        let mut batch = Batch {
            cx,
            scratch,
            port,
            first: packets.as_ptr().addr(),
            waiting: List::new(),
            left: 0,
        };
        batch.start(packets);
        batch.finish();
        *left = batch.left;
    }
    left
}

/// The bit of a packet, in a batch that starts at the address `first`.
fn bit<P>(first: usize, packet: &P) -> u128 {
    1 << ((std::ptr::from_ref(packet).addr() - first) / size_of::<P>())
}

/// What a pass is for.
enum Kind<'a> {
    V4(Shape<'a, Ipv4Addr>, Option<Lane>),
    V6(Shape<'a, Ipv6Addr>, Option<Lane>),
}

struct Batch<'a, 'p, P> {
    cx: &'a Context<'a>,
    scratch: &'a mut Scratch,
    port: usize,
    first: usize,
    /// The packets that no pass has taken yet.
    waiting: List<&'p mut P>,
    left: u128,
}

impl<'a, 'p, P: Packet> Batch<'a, 'p, P> {
    /// The kind of pass that takes this frame, if any does.
    #[inline(never)]
    fn kind_of(&self, frame: &[u8]) -> Option<Kind<'a>> {
        let (network, link) = general::admit(self.cx, self.port, frame).ok()?;
        match link.ethertype {
            ethernet::IPV4 => Shape::of(frame, network, link)
                .and_then(|shape| Some(Kind::V4(shape, self.lane(&shape, frame)?))),
            ethernet::IPV6 => Shape::of(frame, network, link)
                .and_then(|shape| Some(Kind::V6(shape, self.lane(&shape, frame)?))),
            _ => None,
        }
    }

    #[inline(always)]
    fn lane<A: Address>(&self, shape: &Shape<A>, frame: &[u8]) -> Option<Option<Lane>> {
        let (flow, _) = shape.parse(frame)?;
        let listeners = self.cx.tables.index.listeners().of(shape.network.id, shape.protocol);
        let lane = listeners.get(flow.destination, flow.ports).lane();
        (lane.is_some() || lanes::may_be_reply(self.cx, shape)).then_some(lane)
    }

    /// Starts loading the headers. With vectors it also forwards the hits that are like the first
    /// packet. The rest become waiting.
    #[inline(never)]
    fn start(&mut self, packets: &'p mut [P]) {
        if self.scratch.vectors.is_none() || packets.len() < wide::WIDTH {
            packets.iter().take(HEADERS_AHEAD).for_each(Packet::prefetch);
            return self.waiting.extend(packets);
        }
        let mut frames = Frames::EMPTY;
        frames.fill(packets);
        let kind = self.kind_of(packets[0].head());
        if let Some(Kind::V6(shape, _)) = &kind
            && shape.protocol != Protocol::Udp
        {
            // TCP's flags and SCTP's first chunk lie beyond the first cache line.
            packets.iter().filter_map(|packet| packet.head().get(64)).for_each(prefetch);
        }
        macro_rules! express {
            ($shape:expr, $lane:expr, $($variant:ident => $handler:ty),*) => {
                match $lane {
                    $(Some(Lane::$variant) => {
                        self.search::<_, $handler>(&$shape, Lane::$variant, &frames);
                        self.send_found::<_, $handler>(&$shape, packets);
                    })*
                    _ => self.waiting.extend(packets),
                }
            };
            ($shape:expr, $lane:expr) => {
                express!($shape, $lane, Direct => lanes::Tracked<false>, Tunnel => lanes::Tracked<true>, Nat => lanes::Nat, Sctp => lanes::Sctp)
            };
        }
        match kind {
            Some(Kind::V4(shape, lane)) => express!(shape, lane),
            Some(Kind::V6(shape, lane)) => express!(shape, lane),
            None => self.waiting.extend(packets),
        }
    }

    #[inline(always)]
    fn search<A: Address, H: ByClient<A>>(
        &mut self,
        shape: &Shape<A>,
        lane: Lane,
        frames: &Frames,
    ) {
        let listeners = self.cx.tables.index.listeners().of(shape.network.id, shape.protocol);
        let search =
            Search { shape, lane, listeners, table: H::table(self.cx), second: self.cx.second };
        search.run(
            self.scratch.vectors.expect("it was checked"),
            frames,
            &mut self.scratch.findings,
        );
    }

    #[inline(never)]
    fn send_found<A: Address, H: ByClient<A>>(
        &mut self,
        shape: &Shape<'a, A>,
        packets: &'p mut [P],
    ) {
        let Scratch { ports, ids, findings, .. } = self.scratch;
        let (mut sender, findings) = (Sender::new(self.cx, ports, ids, shape), &**findings);
        let count = packets.len().min(BATCH);
        if sender.has_many_backends() {
            (0..count).for_each(|index| sender.prefetch(findings.get::<()>(index).0));
        }
        let mut unsettled = List::new();
        for (index, packet) in packets[..count].iter_mut().enumerate() {
            let (backend, listener, length, value) = findings.get(index);
            let mut staged = Staged { packet, listener, length };
            if backend == 0
                || !sender.is_ordinary(&staged)
                || H::send(&mut sender, &mut staged, backend, value).is_none()
            {
                std::hint::cold_path();
                // Behind a waiting packet it waits too, since they may be of one flow.
                if listener != Listener::NONE && self.waiting.is_empty() {
                    unsettled.push(staged);
                } else {
                    self.waiting.push(staged.packet);
                }
            }
        }
        if !unsettled.is_empty() {
            self.left |= settle::<A, H, P>(&mut sender, &mut unsettled, &[], self.first);
        }
        if !self.waiting.is_empty() {
            self.pass::<A, H>(shape);
        }
    }

    /// Runs passes until no packet is waiting.
    #[inline(always)]
    fn finish(&mut self) {
        while let Some(packet) = self.waiting.first() {
            let waiting = self.waiting.len();
            match self.kind_of(packet.head()) {
                Some(Kind::V4(shape, lane)) => self.pass_in(lane, &shape),
                Some(Kind::V6(shape, lane)) => self.pass_in(lane, &shape),
                None => {}
            }
            if self.waiting.len() == waiting {
                let packet = self.waiting.remove(0);
                self.left |= bit(self.first, packet);
            }
        }
    }

    #[inline(always)]
    fn pass_in<A: Address>(&mut self, lane: Option<Lane>, shape: &Shape<'a, A>) {
        match lane {
            Some(Lane::Direct) => self.pass::<A, lanes::Tracked<false>>(shape),
            Some(Lane::Tunnel) => self.pass::<A, lanes::Tracked<true>>(shape),
            Some(Lane::Nat) => self.pass::<A, lanes::Nat>(shape),
            Some(Lane::Sctp) => self.pass::<A, lanes::Sctp>(shape),
            Some(Lane::SctpNat) => self.pass::<A, lanes::SctpNat>(shape),
            Some(Lane::Stateless) => self.pass::<A, lanes::Stateless>(shape),
            None => self.pass::<A, lanes::NatReply>(shape),
        }
    }

    #[inline(never)]
    fn pass<A: Address, H: Handler<A>>(&mut self, shape: &Shape<'a, A>) {
        let mut staged = List::new();
        stage::<A, H, P>(self.cx, shape, &mut self.waiting, &mut staged);

        let mut sender =
            Sender::new(self.cx, &mut self.scratch.ports, &mut self.scratch.ids, shape);
        if sender.has_many_backends() {
            staged.iter().skip(BUCKETS_AHEAD).for_each(|(_, probe)| probe.prefetch());
            staged
                .iter()
                .filter_map(|(_, probe)| probe.backend())
                .for_each(|backend| sender.prefetch(backend));
        }
        let (mut unsettled, mut probes) = (List::new(), List::new());
        let mut rest = staged.iter_mut();
        while let Some((staged, probe)) = rest.next() {
            rest.as_slice().get(BUCKETS_AHEAD - 1).inspect(|(_, probe)| probe.prefetch());
            if H::forward(&mut sender, staged, probe).is_none() {
                std::hint::cold_path();
                if unsettled.len() < LEAD {
                    probe.prefetch_overflow();
                }
                unsettled.push(Staged { packet: &mut *staged.packet, ..*staged });
                probes.push(&*probe);
            }
        }
        if !unsettled.is_empty() {
            self.left |= settle::<A, H, P>(&mut sender, &mut unsettled, &probes, self.first);
        }
    }
}

/// The first stage. It takes this pass's packets out of the waiting ones.
#[inline(never)]
fn stage<'a, 'p, A: Address, H: Handler<A>, P: Packet>(
    cx: &Context<'a>,
    shape: &Shape<A>,
    waiting: &mut List<&'p mut P>,
    staged: &mut List<(Staged<'p, P>, H::Probe<'a>)>,
) {
    let listeners = cx.tables.index.listeners().of(shape.network.id, shape.protocol);
    let mut rest = waiting.take().into_iter();
    while let Some(packet) = rest.next() {
        rest.as_slice().get(HEADERS_AHEAD - 1).inspect(|packet| packet.prefetch());
        if let Some((flow, length)) = shape.parse(packet.head())
            && let listener = listeners.get(flow.destination, flow.ports)
            && listener.is_of(H::LANE)
        {
            let probe = H::probe(cx, shape, listener, &flow);
            if staged.len() < BUCKETS_AHEAD {
                probe.prefetch();
            }
            staged.push((Staged { packet, listener, length }, probe));
        } else {
            std::hint::cold_path();
            waiting.push(packet);
        }
    }
}
