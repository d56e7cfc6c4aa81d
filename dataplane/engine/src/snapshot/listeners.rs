//! From a packet's network, destination, protocol and port to its frontend.

use std::collections::BTreeMap;

use sidelane_api::config::{Mode, PortRange, Protocol};

use xxhash_rust::xxh3::xxh3_64;

use super::{Frontend, NetworkId};
use crate::address::Address;
use crate::table::{Meta, State};
use crate::wire::transport::Ports;

/// How the burst path treats a frontend's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Tracked TCP or UDP in `dsr`.
    Direct = 1,
    /// Tracked TCP or UDP in a tunnel.
    Tunnel,
    /// TCP or UDP under NAT.
    Nat,
    /// Tracked SCTP without NAT.
    Sctp,
    /// SCTP under NAT.
    SctpNat,
    Stateless,
}

/// As much of a frontend as most packets need, or nothing. As one word it stays in a register:
/// from the low byte up, the lane, the refresh period, the mode, a spare byte and the frontend's id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listener(pub u64);

impl Listener {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(frontend: &Frontend, tracking: bool) -> Self {
        let lane = match (frontend.protocol == Protocol::Sctp, frontend.mode) {
            _ if !tracking => Lane::Stateless,
            (true, mode) if mode.is_nat() => Lane::SctpNat,
            (true, _) => Lane::Sctp,
            (false, Mode::Dsr) => Lane::Direct,
            (false, mode) if mode.is_nat() => Lane::Nat,
            (false, _) => Lane::Tunnel,
        };
        let low =
            u32::from_le_bytes([lane as u8, frontend.lifetime.refresh, frontend.mode as u8, 0]);
        Self(u64::from(frontend.id) << 32 | u64::from(low))
    }

    #[inline(always)]
    pub fn is_of(self, lane: Option<Lane>) -> bool {
        self.0 as u8 == lane.map_or(0, |lane| lane as u8)
    }

    #[inline(always)]
    pub fn lane(self) -> Option<Lane> {
        let lanes =
            [Lane::Direct, Lane::Tunnel, Lane::Nat, Lane::Sctp, Lane::SctpNat, Lane::Stateless];
        lanes.into_iter().find(|&lane| self.is_of(Some(lane)))
    }

    /// Whether the entry is this listener's, confirmed, and not due for a new stamp.
    #[inline(always)]
    pub fn is_fresh(self, meta: Meta, second: u64) -> bool {
        let wanted = Meta(
            u64::from(self.frontend()) << Meta::OWNER_SHIFT
                | Meta::ownerless(State::Confirmed, second),
        );
        meta.is_like(wanted, (self.0 >> 8) as u8)
    }

    #[inline(always)]
    pub fn has_mode(self, mode: Mode) -> bool {
        (self.0 >> 16) as u8 == mode as u8
    }

    #[inline(always)]
    pub fn frontend(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// An address with a network, protocol and port. It is never all zeros, as no network has that id.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Key([u64; 3]);

impl Key {
    /// The port is in the upper half of `rest`, as it is in [`Ports`].
    #[inline(always)]
    fn new<A: Address>(address: A, rest: u32) -> Self {
        let [low, high] = address.to_words();
        Self([
            low ^ high.rotate_left(32) ^ u64::from(rest) << 32,
            if A::V4 { 0 } else { low },
            high,
        ])
    }

    fn scope(network: NetworkId, protocol: Protocol) -> u32 {
        u32::from(network.0) << 2 | protocol as u32
    }
}

/// An open-addressed map, so sparse that nearly every lookup ends at its first slot. A slot is a
/// value that isn't 0 and `WORDS - 1` words of its key.
struct Map<const WORDS: usize> {
    slots: Vec<[u64; WORDS]>,
    /// What turns a key into a slot's number.
    multiplier: u64,
    shift: u32,
}

impl<const WORDS: usize> Map<WORDS> {
    /// One multiplication hashes regular keys either very well or very badly, so a few are tried.
    fn new(entries: &[(Key, u64)]) -> Self {
        let multipliers = (0..4_u8).map(|attempt| xxh3_64(&[attempt]) | 1);
        let displaced = |map: &Self| {
            entries.iter().filter(|(key, _)| map.value_at(map.home(*key), *key).is_none()).count()
        };
        let maps = multipliers.map(|multiplier| Self::with(multiplier, entries));
        maps.min_by_key(displaced).expect("there are multipliers")
    }

    fn with(multiplier: u64, entries: &[(Key, u64)]) -> Self {
        let spread = if entries.len() > 1 << 15 { 2 } else { 8 };
        let length = (entries.len().max(1) * spread).next_power_of_two();
        let mut map =
            Self { slots: vec![[0; WORDS]; length], multiplier, shift: 64 - length.ilog2() };
        for &(key, value) in entries {
            let at =
                map.walk(key).find(|&at| map.slots[at][0] == 0).expect("half the slots are free");
            map.slots[at] =
                std::array::from_fn(|word| if word == 0 { value } else { key.0[word - 1] });
        }
        map
    }

    #[inline(always)]
    fn home(&self, key: Key) -> usize {
        (key.0[0].wrapping_mul(self.multiplier) >> self.shift) as usize
    }

    fn walk(&self, key: Key) -> impl Iterator<Item = usize> {
        let home = self.home(key);
        (home..self.slots.len()).chain(0..home)
    }

    /// The value in a slot, if that has the key.
    #[inline(always)]
    fn value_at(&self, at: usize, key: Key) -> Option<u64> {
        let slot = self.slots.get(at)?;
        (1..WORDS).all(|word| slot[word] == key.0[word - 1]).then_some(slot[0])
    }

    fn get(&self, key: Key) -> Option<u64> {
        self.walk(key)
            .take_while(|&at| self.slots[at][0] != 0)
            .find_map(|at| self.value_at(at, key))
    }
}

/// The listeners of one family, whose keys fit slots of `WORDS`.
struct Family<const WORDS: usize> {
    ports: Map<WORDS>,
    /// Under port 0: where in `ranges` a VIP's start and end.
    range_lists: Map<WORDS>,
    ranges: Vec<(PortRange, Listener)>,
}

impl<const WORDS: usize> Family<WORDS> {
    fn new<A: Address>(all: &[(&Frontend, PortRange, Listener)]) -> Self {
        let (mut ports, mut by_vip) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for &(frontend, range, listener) in all {
            let Some(vip) = A::from_ip(frontend.vip) else { continue };
            let scope = Key::scope(frontend.network, frontend.protocol);
            if range.first == range.last {
                ports.push((Key::new(vip, scope | Ports::new(0, range.first).0), listener.0));
            } else {
                by_vip.entry(Key::new(vip, scope)).or_default().push((range, listener));
            }
        }
        let (mut range_lists, mut ranges) = (Vec::new(), Vec::new());
        for (key, mut list) in by_vip {
            list.sort_by_key(|&(range, _)| range);
            range_lists
                .push((key, (ranges.len() as u64) << 32 | (ranges.len() + list.len()) as u64));
            ranges.extend(list);
        }
        Self { ports: Map::new(&ports), range_lists: Map::new(&range_lists), ranges }
    }

    #[inline(always)]
    fn get<A: Address>(&self, vip: A, rest: u32) -> Listener {
        let key = Key::new(vip, rest);
        match self.ports.value_at(self.ports.home(key), key) {
            Some(listener) => Listener(listener),
            None => self.search(vip, rest),
        }
    }

    /// Cold only so that the callers' loops keep their registers: ranges and NAT replies come here.
    #[cold]
    #[inline(never)]
    fn search<A: Address>(&self, vip: A, rest: u32) -> Listener {
        let in_range = || {
            let bounds = self.range_lists.get(Key::new(vip, rest & 0xffff))?;
            let (ranges, port) = (
                &self.ranges[(bounds >> 32) as usize..bounds as u32 as usize],
                Ports(rest).destination(),
            );
            let &(range, listener) =
                ranges.get(ranges.partition_point(|(range, _)| range.last < port))?;
            range.contains(port).then_some(listener)
        };
        self.ports
            .get(Key::new(vip, rest))
            .map(Listener)
            .or_else(in_range)
            .unwrap_or(Listener::NONE)
    }

    fn bytes(&self) -> usize {
        size_of_val(&*self.ports.slots)
            + size_of_val(&*self.range_lists.slots)
            + size_of_val(&*self.ranges)
    }
}

pub struct Listeners {
    v4: Family<2>,
    v6: Family<4>,
}

impl Listeners {
    pub fn new(all: &[(&Frontend, PortRange, Listener)]) -> Self {
        Self {
            v4: Family::new::<std::net::Ipv4Addr>(all),
            v6: Family::new::<std::net::Ipv6Addr>(all),
        }
    }

    /// The listeners of one network and protocol.
    #[inline(always)]
    pub fn of(&self, network: NetworkId, protocol: Protocol) -> Scoped<'_> {
        Scoped { listeners: self, scope: Key::scope(network, protocol) }
    }

    #[inline(always)]
    pub fn get<A: Address>(
        &self,
        network: NetworkId,
        vip: A,
        protocol: Protocol,
        port: u16,
    ) -> Option<Listener> {
        Some(self.of(network, protocol).get(vip, Ports::new(0, port)))
            .filter(|&listener| listener != Listener::NONE)
    }

    pub fn bytes(&self) -> usize {
        self.v4.bytes() + self.v6.bytes()
    }
}

#[derive(Clone, Copy)]
pub struct Scoped<'a> {
    listeners: &'a Listeners,
    scope: u32,
}

/// What it takes to look in a key's first slot, for code that does so with vectors.
pub struct Homes<'a> {
    pub words: &'a [u64],
    pub scope: u32,
    pub multiplier: u64,
    pub shift: u32,
}

impl<'a> Scoped<'a> {
    #[inline(always)]
    pub fn homes<A: Address>(self) -> Homes<'a> {
        let Listeners { v4: Family { ports: v4, .. }, v6: Family { ports: v6, .. } } =
            self.listeners;
        let (words, multiplier, shift) = match A::V4 {
            true => (v4.slots.as_flattened(), v4.multiplier, v4.shift),
            false => (v6.slots.as_flattened(), v6.multiplier, v6.shift),
        };
        Homes { words, scope: self.scope, multiplier, shift }
    }

    /// The listener on the destination port, which is of no lane if there is none.
    #[inline(always)]
    pub fn get<A: Address>(self, vip: A, ports: Ports) -> Listener {
        let rest = self.scope | ports.0 & 0xffff_0000;
        if A::V4 { self.listeners.v4.get(vip, rest) } else { self.listeners.v6.get(vip, rest) }
    }
}
