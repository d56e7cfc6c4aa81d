//! The burst path: packets without options, extension headers or fragments, whose next hop is known.
//!
//! The packets of a burst that are alike (family, VLAN tag or none, and lane) go through a pass
//! that is compiled for just that kind. A pass works in stages, so that the cache misses overlap:
//! parse, hash and prefetch the buckets; forward the hits; settle the flows that need more than a
//! look at one bucket. A packet that no pass can finish is left as it came, for the general path.

mod lanes;
mod parse;
mod send;

use std::net::{Ipv4Addr, Ipv6Addr};

use arrayvec::ArrayVec;
use lanes::{Handler, Prefetch};
use parse::Parser;
use send::{Sender, Staged};

use super::{BURST, Scratch};
use crate::Packet;
use crate::address::Address;
use crate::snapshot::Lane;
use crate::steer::Context;
use crate::wire::ethernet::{self, TAGGED, UNTAGGED};

/// The packets that go through the stages together: one for each bit of a word.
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
        let within: u32 = self.0.iter().map(|batch| batch.count_ones()).sum();
        within as usize + packets.saturating_sub(BURST)
    }
}

#[inline(always)]
pub fn forward<P: Packet>(
    cx: &Context,
    scratch: &mut Scratch,
    port: usize,
    packets: &mut [P],
) -> Left {
    let mut left = Left([0; _]);
    packets.iter().for_each(P::prefetch);
    for (packets, left) in packets.chunks_mut(BATCH).zip(&mut left.0) {
        let waiting = u64::MAX >> (BATCH - packets.len());
        let mut batch = Batch { cx, scratch, port, packets, waiting, left: 0 };
        while batch.waiting != 0 {
            batch.pass_for_first();
        }
        *left = batch.left;
    }
    left
}

struct Batch<'a, P> {
    cx: &'a Context<'a>,
    scratch: &'a mut Scratch,
    port: usize,
    packets: &'a mut [P],
    /// A bit for each packet that no pass has taken yet.
    waiting: u64,
    /// A bit for each packet that is left for the general path.
    left: u64,
}

impl<P: Packet> Batch<'_, P> {
    /// Runs the pass that suits the first waiting packet.
    #[inline(always)]
    fn pass_for_first(&mut self) {
        let first = self.waiting.trailing_zeros() as usize;
        let link = ethernet::Header::parse(self.packets[first].head());
        match link.map(|link| (link.ethertype, link.length())) {
            Ok((ethernet::IPV4, UNTAGGED)) => self.pass_by_lane::<Ipv4Addr, UNTAGGED>(first),
            Ok((ethernet::IPV6, UNTAGGED)) => self.pass_by_lane::<Ipv6Addr, UNTAGGED>(first),
            Ok((ethernet::IPV4, _)) => self.pass_by_lane::<Ipv4Addr, TAGGED>(first),
            Ok((ethernet::IPV6, _)) => self.pass_by_lane::<Ipv6Addr, TAGGED>(first),
            _ => {}
        }
        self.left |= self.waiting & 1 << first;
        self.waiting &= !(1 << first);
    }

    #[inline(always)]
    fn pass_by_lane<A: Address, const LINK: usize>(&mut self, first: usize) {
        let Some(parser) = Parser::<A, LINK>::new(self.cx, self.port) else { return };
        let Some(parsed) = parser.parse(self.packets[first].head()) else { return };
        match parsed.listener.map(|listener| listener.lane) {
            Some(Lane::Direct) => self.pass::<A, LINK, lanes::Tracked<false>>(parser),
            Some(Lane::Tunnel) => self.pass::<A, LINK, lanes::Tracked<true>>(parser),
            Some(Lane::Nat) => self.pass::<A, LINK, lanes::Nat>(parser),
            Some(Lane::Sctp) => self.pass::<A, LINK, lanes::Sctp>(parser),
            Some(Lane::SctpNat) => self.pass::<A, LINK, lanes::SctpNat>(parser),
            Some(Lane::Stateless) => self.pass::<A, LINK, lanes::Stateless>(parser),
            None if lanes::may_be_reply(self.cx, &parsed) => {
                self.pass::<A, LINK, lanes::NatReply>(parser)
            }
            None => {}
        }
    }

    #[inline(never)]
    fn pass<A: Address, const LINK: usize, H: Handler<A>>(&mut self, parser: Parser<A, LINK>) {
        let cx = self.cx;
        let (waiting, mut others) = (self.waiting, 0);
        let mut staged = ArrayVec::<(Staged<P>, H::Probe<'_>), BATCH>::new();
        for (index, packet) in self.packets.iter_mut().enumerate().take(BATCH) {
            if waiting >> index & 1 == 0 {
                continue;
            }
            let parsed = parser.parse(packet.head());
            match parsed.and_then(|parsed| Some((parsed, H::prepare(cx, &parsed)?))) {
                Some((parsed, (listener, probe))) => {
                    staged.push((Staged::new(packet, index, &parsed, listener), probe))
                }
                None => others |= 1 << index,
            }
        }
        self.waiting = others;

        let mut sender = Sender::new(cx, self.scratch, parser);
        let mut unsettled = ArrayVec::<_, BATCH>::new();
        for (staged, probe) in &mut staged {
            if H::forward(&mut sender, staged, probe).is_none() {
                probe.prefetch_overflow();
                unsettled.push(staged);
            }
        }
        for staged in unsettled {
            if H::settle(&mut sender, staged).is_none() {
                self.left |= 1 << staged.index;
            }
        }
    }
}
