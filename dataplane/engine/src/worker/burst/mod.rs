//! The burst path: packets without options, extension headers or fragments, whose next hop is known.
//!
//! The packets of a burst that are alike (in network, family, protocol and lane) go through a pass
//! of their own, whose loops then have nothing to decide. A pass works in stages, so that the cache
//! misses overlap: parse, hash and prefetch the buckets; forward the hits; settle the flows that
//! need more than a look at one bucket. A packet that no pass can finish is left as it came, for
//! the general path.

mod lanes;
mod send;
mod shape;

use std::net::{Ipv4Addr, Ipv6Addr};

use arrayvec::ArrayVec;
use lanes::{Handler, Prefetch};
use send::{Sender, Staged};
use shape::Shape;

use super::{BURST, Scratch, general};
use crate::Packet;
use crate::address::Address;
use crate::snapshot::{Lane, Network};
use crate::steer::Context;
use crate::wire::ethernet;

/// The packets of a burst that are left for the general path. Any beyond [`BURST`] are.
#[derive(Clone, Copy)]
pub struct Left(u128);

const _: () = assert!(BURST <= u128::BITS as usize);

impl Left {
    pub fn contains(&self, index: usize) -> bool {
        index >= BURST || self.0 >> index & 1 == 1
    }

    #[inline(always)]
    pub fn count(&self, packets: usize) -> usize {
        self.0.count_ones() as usize + packets.saturating_sub(BURST)
    }
}

type List<T> = ArrayVec<T, BURST>;

#[inline(always)]
pub fn forward<P: Packet>(
    cx: &Context,
    scratch: &mut Scratch,
    port: usize,
    packets: &mut [P],
) -> Left {
    let mut burst =
        Burst { cx, scratch, first: packets.as_ptr().addr(), waiting: List::new(), left: Left(0) };
    burst.waiting.extend(packets.iter_mut().take(BURST).inspect(|packet| packet.prefetch()));
    while let Some(packet) = burst.waiting.first() {
        let has_pass = match general::admit(cx, port, packet.head()) {
            Ok((network, link)) if link.ethertype == ethernet::IPV4 => {
                burst.pass_like_first::<Ipv4Addr>(network, link)
            }
            Ok((network, link)) if link.ethertype == ethernet::IPV6 => {
                burst.pass_like_first::<Ipv6Addr>(network, link)
            }
            _ => None,
        };
        if has_pass.is_none() {
            let packet = burst.waiting.remove(0);
            burst.left.0 |= bit(burst.first, packet);
        }
    }
    burst.left
}

/// The bit of a packet, in a burst that starts at the address `first`.
fn bit<P>(first: usize, packet: &P) -> u128 {
    1 << ((std::ptr::from_ref(packet).addr() - first) / size_of::<P>())
}

struct Burst<'a, 'p, P> {
    cx: &'a Context<'a>,
    scratch: &'a mut Scratch,
    first: usize,
    /// The packets that no pass has taken yet.
    waiting: List<&'p mut P>,
    left: Left,
}

impl<'a, 'p, P: Packet> Burst<'a, 'p, P> {
    /// Runs the pass that takes the first waiting packet, if there is one.
    #[inline(always)]
    fn pass_like_first<A: Address>(
        &mut self,
        network: &'a Network,
        link: ethernet::Header,
    ) -> Option<()> {
        let frame = self.waiting.first()?.head();
        let shape = Shape::<A>::of(frame, network, link)?;
        let (flow, _) = shape.parse(frame)?;
        let listeners = self.cx.tables.index.listeners();
        let listener =
            listeners.get(network.id, flow.destination, flow.protocol, flow.ports.destination());
        let waiting = self.waiting.len();
        match listener.and_then(|listener| listener.lane()) {
            Some(Lane::Direct) => self.pass::<A, lanes::Tracked<false>>(&shape),
            Some(Lane::Tunnel) => self.pass::<A, lanes::Tracked<true>>(&shape),
            Some(Lane::Nat) => self.pass::<A, lanes::Nat>(&shape),
            Some(Lane::Sctp) => self.pass::<A, lanes::Sctp>(&shape),
            Some(Lane::SctpNat) => self.pass::<A, lanes::SctpNat>(&shape),
            Some(Lane::Stateless) => self.pass::<A, lanes::Stateless>(&shape),
            None if lanes::may_be_reply(self.cx, &shape) => self.pass::<A, lanes::NatReply>(&shape),
            None => {}
        }
        // A peer that shares the frame's memory could have changed it since it was looked at.
        (self.waiting.len() < waiting).then_some(())
    }

    #[inline(never)]
    fn pass<A: Address, H: Handler<A>>(&mut self, shape: &Shape<'a, A>) {
        let (mut staged, mut others) = (List::new(), List::new());
        stage::<A, H, P>(self.cx, shape, &mut self.waiting, &mut staged, &mut others);
        self.waiting.extend(others.drain(..));

        let mut sender = Sender::new(self.cx, self.scratch, shape);
        if sender.has_many_backends() {
            staged
                .iter()
                .filter_map(|(_, probe)| probe.backend())
                .for_each(|backend| sender.prefetch(backend));
        }
        let mut unsettled = List::new();
        for (staged, probe) in &mut staged {
            if H::forward(&mut sender, staged, probe).is_none() {
                std::hint::cold_path();
                probe.prefetch_overflow();
                unsettled.push(staged);
            }
        }
        unsettled.iter().for_each(|staged| H::anticipate(&sender, staged));
        for staged in &mut unsettled {
            if H::settle(&mut sender, staged).is_none() {
                self.left.0 |= bit(self.first, staged.packet);
            }
        }
    }
}

/// The first stage. It sorts the waiting packets into those of this pass and the others.
#[inline(never)]
fn stage<'a, 'p, A: Address, H: Handler<A>, P: Packet>(
    cx: &Context<'a>,
    shape: &Shape<A>,
    waiting: &mut List<&'p mut P>,
    staged: &mut List<(Staged<'p, P>, H::Probe<'a>)>,
    others: &mut List<&'p mut P>,
) {
    let listeners = cx.tables.index.listeners().of(shape.network.id, shape.protocol);
    for packet in waiting.drain(..) {
        if let Some((flow, length)) = shape.parse(packet.head())
            && let listener = listeners.get(flow.destination, flow.ports)
            && listener.is_of(H::LANE)
        {
            let probe = H::probe(cx, shape, listener, &flow);
            probe.prefetch();
            staged.push((Staged { packet, listener, length }, probe));
        } else {
            std::hint::cold_path();
            others.push(packet);
        }
    }
}
