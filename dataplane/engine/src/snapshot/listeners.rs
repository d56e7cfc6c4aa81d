//! From a packet's network, destination, protocol and port to its frontend.

use std::collections::BTreeMap;

use sidelane_api::config::{Mode, PortRange, Protocol};

use xxhash_rust::xxh3::xxh3_64;

use super::{Frontend, NetworkId, Tracking};
use crate::table::{Meta, State};
use crate::wire::address::Address;
use crate::wire::transport::Ports;

/// The entries that wide services may have together, since those are found fastest.
const WIDE_ALLOWANCE: usize = 1 << 16;

/// How the burst path treats a frontend's packets: its [`Tracking`], with `dsr` apart from tunnels.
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
/// from the low byte up, the lane, the refresh period, the mode, whether its service has two
/// arms, and the frontend's id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listener(pub u64);

impl Listener {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(frontend: &Frontend) -> Self {
        let lane = match frontend.tracking {
            Tracking::Stateless => Lane::Stateless,
            Tracking::Plain if frontend.mode.is_tunnel() => Lane::Tunnel,
            Tracking::Plain => Lane::Direct,
            // Nobody listens on an egress frontend.
            Tracking::Nat | Tracking::Egress => Lane::Nat,
            Tracking::Sctp => Lane::Sctp,
            Tracking::SctpNat => Lane::SctpNat,
        };
        let has_two_arms = u8::from(frontend.backend_network != frontend.vip_network);
        let low = u32::from_le_bytes([
            lane as u8,
            frontend.fresh_seconds,
            frontend.mode as u8,
            has_two_arms,
        ]);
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
    pub fn has_two_arms(self) -> bool {
        (self.0 >> 24) as u8 != 0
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

/// One protocol of a service: each of the frontends listens on each of the ports.
pub struct Listening<'a> {
    pub frontends: Vec<&'a Frontend>,
    pub ports: Vec<PortRange>,
}

impl Listening<'_> {
    /// The most memory that building the listeners takes for services with so many VIPs and ports.
    pub fn memory(sizes: impl Iterator<Item = (usize, usize)>) -> usize {
        let (mut entries, mut wide) = (0, 0);
        for (vips, ports) in sizes {
            if Self::is_wide(vips, ports) {
                (entries, wide) = (entries + 3 * vips + ports, wide + vips * ports);
            } else {
                entries += vips * ports;
            }
        }
        // Two maps at a time, each a quarter full, and the list that they are made from.
        256 * (entries + wide.min(WIDE_ALLOWANCE))
    }

    /// Whether an entry for each port of each VIP would be out of proportion to the configuration.
    fn is_wide(vips: usize, ports: usize) -> bool {
        vips.min(ports) > 32
    }
}

/// The start and end of a part of an array, as a value of a [`Map`].
fn bounds(start: usize, length: usize) -> u64 {
    (start as u64) << 32 | (start + length) as u64
}

fn part<T>(all: &[T], bounds: u64) -> &[T] {
    &all[(bounds >> 32) as usize..bounds as u32 as usize]
}

/// A sorted list for each VIP, under the key of its port 0.
struct Lists<T, const WORDS: usize> {
    bounds: Map<WORDS>,
    items: Vec<T>,
}

impl<T: Copy + Ord, const WORDS: usize> Lists<(T, Listener), WORDS> {
    fn new(by_vip: BTreeMap<Key, Vec<(T, Listener)>>) -> Self {
        let (mut entries, mut items) = (Vec::new(), Vec::new());
        for (key, mut list) in by_vip {
            list.sort_by_key(|&(item, _)| item);
            entries.push((key, bounds(items.len(), list.len())));
            items.extend(list);
        }
        Self { bounds: Map::new(&entries), items }
    }

    fn get(&self, vip: Key) -> Option<&[(T, Listener)]> {
        Some(part(&self.items, self.bounds.get(vip)?))
    }

    fn bytes(&self) -> usize {
        size_of_val(&*self.bounds.slots) + size_of_val(&*self.items)
    }
}

/// The listeners of one family, whose keys fit slots of `WORDS`.
struct Family<const WORDS: usize> {
    ports: Map<WORDS>,
    ranges: Lists<(PortRange, Listener), WORDS>,
    /// The wide services on each VIP, each with its part of `wide_ports`, which its VIPs share.
    wide: Lists<(u64, Listener), WORDS>,
    wide_ports: Vec<PortRange>,
}

impl<const WORDS: usize> Family<WORDS> {
    fn new<A: Address>(all: &[Listening]) -> Self {
        let (mut ports, mut wide_ports) = (Vec::new(), Vec::new());
        let (mut ranges, mut wide) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        let mut allowance = WIDE_ALLOWANCE;
        for listening in all {
            let of_family = |frontend: &&Frontend| {
                let scope = Key::scope(frontend.network, frontend.protocol);
                Some((A::from_ip(frontend.vip)?, scope, Listener::new(frontend)))
            };
            let vips: Vec<_> = listening.frontends.iter().filter_map(of_family).collect();
            if Listening::is_wide(vips.len(), listening.ports.len()) {
                let Some(left) = allowance.checked_sub(vips.len() * listening.ports.len()) else {
                    let start = wide_ports.len();
                    wide_ports.extend(&listening.ports);
                    wide_ports[start..].sort_unstable();
                    for (vip, scope, listener) in vips {
                        let ports = bounds(start, listening.ports.len());
                        wide.entry(Key::new(vip, scope)).or_default().push((ports, listener));
                    }
                    continue;
                };
                allowance = left;
            }
            for (vip, scope, listener) in vips {
                for &range in &listening.ports {
                    if range.first == range.last {
                        let key = Key::new(vip, scope | Ports::new(0, range.first).0);
                        ports.push((key, listener.0));
                    } else {
                        ranges.entry(Key::new(vip, scope)).or_default().push((range, listener));
                    }
                }
            }
        }
        let (ranges, wide) = (Lists::new(ranges), Lists::new(wide));
        Self { ports: Map::new(&ports), ranges, wide, wide_ports }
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
        let (whole_vip, port) = (Key::new(vip, rest & 0xffff), Ports(rest).destination());
        let in_range = || {
            let ranges = self.ranges.get(whole_vip)?;
            let &(range, listener) =
                ranges.get(ranges.partition_point(|(range, _)| range.last < port))?;
            range.contains(port).then_some(listener)
        };
        self.ports
            .get(Key::new(vip, rest))
            .map(Listener)
            .or_else(in_range)
            .or_else(|| (!self.wide_ports.is_empty()).then(|| self.search_wide(whole_vip, port))?)
            .unwrap_or(Listener::NONE)
    }

    #[inline(never)]
    fn search_wide(&self, vip: Key, port: u16) -> Option<Listener> {
        self.wide.get(vip)?.iter().find_map(|&(bounds, listener)| {
            let ranges = part(&self.wide_ports, bounds);
            let range = ranges.get(ranges.partition_point(|range| range.last < port))?;
            range.contains(port).then_some(listener)
        })
    }

    fn bytes(&self) -> usize {
        let lists = self.ranges.bytes() + self.wide.bytes();
        size_of_val(&*self.ports.slots) + lists + size_of_val(&*self.wide_ports)
    }
}

pub struct Listeners {
    v4: Family<2>,
    v6: Family<4>,
}

impl Listeners {
    pub fn new(all: &[Listening]) -> Self {
        Self {
            v4: Family::new::<std::net::Ipv4Addr>(all),
            v6: Family::new::<std::net::Ipv6Addr>(all),
        }
    }

    /// The listeners of one network and protocol.
    #[inline(always)]
    pub fn of(&self, network: NetworkId, protocol: Protocol) -> ScopedListeners<'_> {
        ScopedListeners { listeners: self, scope: Key::scope(network, protocol) }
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
pub struct ScopedListeners<'a> {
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

impl<'a> ScopedListeners<'a> {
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
