//! From a packet's network, destination, protocol and port to its frontend.

use std::collections::BTreeMap;

use sidelane_api::config::{Mode, PortRange, Protocol};

use super::{Frontend, NetworkId};
use crate::address::Address;

/// How the burst path treats a frontend's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Tracked TCP or UDP in `dsr`.
    Direct,
    /// Tracked TCP or UDP in a tunnel.
    Tunnel,
    /// TCP or UDP under NAT.
    Nat,
    /// Tracked SCTP without NAT.
    Sctp,
    /// SCTP under NAT, which takes the general path.
    SctpNat,
    Stateless,
}

/// As much of a frontend as most packets need.
#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub struct Listener {
    pub frontend: u32,
    pub lane: Lane,
    pub mode: Mode,
    /// See [`Lifetime::refresh`](crate::lifetime::Lifetime::refresh).
    pub refresh: u8,
}

impl Listener {
    pub fn new(frontend: &Frontend, tracking: bool) -> Self {
        let lane = match (frontend.protocol == Protocol::Sctp, frontend.mode) {
            _ if !tracking => Lane::Stateless,
            (true, mode) if mode.is_nat() => Lane::SctpNat,
            (true, _) => Lane::Sctp,
            (false, Mode::Dsr) => Lane::Direct,
            (false, mode) if mode.is_nat() => Lane::Nat,
            (false, _) => Lane::Tunnel,
        };
        Self {
            frontend: frontend.id,
            lane,
            mode: frontend.mode,
            refresh: frontend.lifetime.refresh,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key<A> {
    address: A,
    /// Network, protocol and port. It is never 0, as no network has that id.
    rest: u32,
}

impl<A: Address> Key<A> {
    #[inline(always)]
    fn new(network: NetworkId, address: A, protocol: Protocol, port: u16) -> Self {
        Self {
            address,
            rest: u32::from(port.swap_bytes()) << 16 | u32::from(network.0) << 2 | protocol as u32,
        }
    }
}

/// An open-addressed map, so sparse that nearly every lookup ends at its first slot.
struct Map<A, V> {
    slots: Vec<(Key<A>, V)>,
}

impl<A: Address, V: Copy> Map<A, V> {
    fn new(entries: &[(Key<A>, V)]) -> Self {
        let Some(&(_, filler)) = entries.first() else { return Self { slots: Vec::new() } };
        let spread = if entries.len() > 1 << 15 { 2 } else { 16 };
        let vacant = (Key { address: A::UNSPECIFIED, rest: 0 }, filler);
        let mut slots = vec![vacant; (entries.len() * spread).next_power_of_two()];
        for &(key, value) in entries {
            let mut at = Self::hash(&key) & (slots.len() - 1);
            while slots[at].0.rest != 0 {
                at = (at + 1) & (slots.len() - 1);
            }
            slots[at] = (key, value);
        }
        Self { slots }
    }

    #[inline(always)]
    fn hash(key: &Key<A>) -> usize {
        let [low, high] = key.address.to_words();
        let product = u128::from(low ^ high.rotate_left(32) ^ u64::from(key.rest) << 32)
            * 0x9e37_79b9_7f4a_7c15;
        (product >> 64) as usize
    }

    #[inline(always)]
    fn get(&self, key: Key<A>) -> Option<V> {
        let mut at = Self::hash(&key);
        loop {
            let &(found, value) = self.slots.get(at & self.slots.len().wrapping_sub(1))?;
            if found == key {
                return Some(value);
            }
            if found.rest == 0 {
                return None;
            }
            at = at.wrapping_add(1);
        }
    }
}

pub struct Listeners<A> {
    ports: Map<A, Listener>,
    /// Under port 0: where in `ranges` a VIP's are, in order.
    range_lists: Map<A, (u32, u32)>,
    ranges: Vec<(PortRange, Listener)>,
}

impl<A: Address> Listeners<A> {
    /// Indexes the listeners whose VIP is of family `A`.
    pub fn new(all: &[(&Frontend, PortRange, Listener)]) -> Self {
        let (mut ports, mut by_vip) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for &(frontend, range, listener) in all {
            let Some(vip) = A::from_ip(frontend.vip) else { continue };
            if range.first == range.last {
                ports.push((
                    Key::new(frontend.network, vip, frontend.protocol, range.first),
                    listener,
                ));
            } else {
                by_vip
                    .entry((frontend.network, vip.to_words(), frontend.protocol))
                    .or_default()
                    .push((range, listener));
            }
        }
        let (mut range_lists, mut ranges) = (Vec::new(), Vec::new());
        for ((network, vip, protocol), mut list) in by_vip {
            list.sort_by_key(|&(range, _)| range);
            let bounds = (ranges.len() as u32, (ranges.len() + list.len()) as u32);
            range_lists.push((Key::new(network, A::from_words(vip), protocol, 0), bounds));
            ranges.extend(list);
        }
        Self { ports: Map::new(&ports), range_lists: Map::new(&range_lists), ranges }
    }

    #[inline(always)]
    pub fn get(
        &self,
        network: NetworkId,
        vip: A,
        protocol: Protocol,
        port: u16,
    ) -> Option<Listener> {
        match self.ports.get(Key::new(network, vip, protocol, port)) {
            None if !self.ranges.is_empty() => {
                self.in_range(Key::new(network, vip, protocol, 0), port)
            }
            found => found,
        }
    }

    fn in_range(&self, vip: Key<A>, port: u16) -> Option<Listener> {
        let (start, end) = self.range_lists.get(vip)?;
        let ranges = &self.ranges[start as usize..end as usize];
        let &(range, listener) =
            ranges.get(ranges.partition_point(|(range, _)| range.last < port))?;
        range.contains(port).then_some(listener)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.ports.slots)
            + size_of_val(&*self.range_lists.slots)
            + size_of_val(&*self.ranges)
    }
}
